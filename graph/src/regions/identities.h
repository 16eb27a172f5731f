// Arithmetic that a compiler may remove, such as `x * 1`, so that its result is its operand.
#pragma once

#include "regions/node_sequence.h"

namespace refold::detail {

/// The storage that `value` may have once such nodes are gone from the run that starts at `begin`.
uint32_t storage_without_identities(const NodeSequence& nodes, ValueId value, uint32_t begin);

}  // namespace refold::detail
