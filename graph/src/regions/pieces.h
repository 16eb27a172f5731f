// What lies between the calls of a root, for a target that compiles that too.
#pragma once

#include "regions/safety.h"

namespace refold::detail {

/// One piece for each stretch of nodes that `root` leaves outside its calls.
std::vector<Piece> plan_pieces(NodeSequence& nodes, const Safety& safety, const PlannedGraph& root);

}  // namespace refold::detail
