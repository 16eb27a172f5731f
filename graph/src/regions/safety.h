// The conditions under which equal copies may become calls of one body.
#pragma once

#include "refold/graph/analysis.h"
#include "regions/node_sequence.h"

namespace refold::detail {

/// A node that must stay in the caller, by its place in each copy.
struct Objection {
  uint32_t offset;
  RefusalReason reason;
};

/// In order, at most one for each node. The copies must have equal encodings. The pieces between
/// these nodes have boundaries of their own, and must be checked again.
std::vector<Objection> find_objections(const NodeSequence& nodes, const Copies& copies);

/// Removes the copies whose calls a compiler could drop or merge although they have effects, and
/// says why. `operands[i]` are the inputs of copy `i`.
std::optional<Objection> remove_copies_with_lost_effects(
    const NodeSequence& nodes, Copies& copies, std::span<const std::vector<ValueId>> operands);

/// Asks `FoldOptions::find_partial_gradient` about each copy.
std::vector<Objection> find_partial_gradients(const NodeSequence& nodes, const Copies& copies,
                                              std::span<const std::vector<ValueId>> operands,
                                              const FoldOptions& options);

/// Whether the node makes, or asserts on, a size or a scalar that only data decides.
bool is_data_dependent(const NodeSequence& nodes, uint32_t position);

}  // namespace refold::detail
