// The runs that a person would call copies of one block, where no module name says so.
#pragma once

#include "explain/layers.h"
#include "regions/safety.h"

namespace refold::detail {

/// Finds them by their operators alone, outside the `layers`.
std::vector<BlockList> find_operator_blocks(const NodeSequence& nodes, const Safety& safety,
                                            std::span<const BlockList> layers, uint32_t min_nodes);

}  // namespace refold::detail
