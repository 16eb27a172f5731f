// The numbers that may differ between the copies of a body, as its operands.
#pragma once

#include "refold/graph/plan.h"
#include "regions/node_sequence.h"

namespace refold::detail {

/// Whether the node's second operand is a number that a tensor can stand in for.
bool has_liftable_number(const Context& context, const KnownGraph& known, const Node& node);

/// The position of the operand that a compiled function can take in place of a constant, or 0.
uint8_t liftable_in_a_function(const Context& context, const KnownGraph& known, const Node& node);

/// By node, the position of the operand that the target can lift, or 0.
std::vector<uint8_t> find_liftable(const Context& context, const KnownGraph& known,
                                   const Target& target);

/// The offsets, within a copy, of the nodes whose numbers are not the same in all copies.
std::vector<uint32_t> differing_numbers(const NodeSequence& nodes, const Copies& family);

/// The number of a liftable node: an integer for an index, and otherwise a float.
Argument number_of(const NodeSequence& nodes, uint32_t position);

}  // namespace refold::detail
