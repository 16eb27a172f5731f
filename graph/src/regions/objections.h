// The nodes of a repeat that a target does not let a body hold.
#pragma once

#include "regions/safety.h"

namespace refold::detail {

/// In order, at most one for each node.
std::vector<Objection> find_objections(const NodeSequence& nodes, const Target& target,
                                       const Seals& seals, const Copies& copies);

/// Whether the node makes, or asserts on, a size or a scalar that only data decides.
bool is_data_dependent(const NodeSequence& nodes, uint32_t position);

}  // namespace refold::detail
