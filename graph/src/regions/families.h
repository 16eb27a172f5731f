// Choosing which runs of one graph's nodes become calls.
#pragma once

#include "regions/confirm.h"

namespace refold::detail {

/// Families that do not overlap, in the order of their first copies.
Confirmed choose_families(NodeSequence& nodes, const Safety& safety, const SearchOptions& options);

/// Moves the copies on by up to their slack, to where the fewest values cross between them.
void align_to_fewest_crossings(const NodeSequence& nodes, const Safety& safety, Repeat& repeat);

}  // namespace refold::detail
