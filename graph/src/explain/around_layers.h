// What differs around the layers of a list: in the loop that calls them, and in modules like them.
#pragma once

#include "explain/block_lists.h"

namespace refold::detail {

/// In both, `is_taken` says by node whether it lies in a block of any list.
void explain_loop(const ListContext& context, const BlockList& list,
                  const std::vector<bool>& is_taken, Explanations& out);

void explain_modules_outside(const ListContext& context, std::span<const BlockList> lists,
                             const std::vector<bool>& is_taken, Explanations& out);

}  // namespace refold::detail
