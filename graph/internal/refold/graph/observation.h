// What a source saw when a node ran.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "refold/graph/graph.h"

namespace refold::detail {

/// What a scope changes, from the mildest to the most.
enum class ScopeKind : uint8_t {
  grad_mode,
  /// Autocast, the choice of kernels, and others that can be left and entered again.
  settings,
  /// vmap and its kin, whose tensors mean nothing outside.
  transform,
};

/// A node that has one also has examples as its recorded results: tensors with equal storage ids
/// alias, within one graph. Operands are counted as in `Graph::operands`.
struct Observation {
  /// The operator's rule says what the node does, and the other fields are unused.
  bool follows_rule = false;
  Effects effects = Effects::none;
  /// For a node that opens a scope.
  ScopeKind scope = ScopeKind::settings;
  bool changes_metadata = false;
  /// The examples do not say which results require a gradient, so the operands decide.
  bool infers_requires_grad = false;
  std::vector<uint32_t> written_operands;
  /// Those through which no gradient flows, such as the second of `expand_as`.
  std::vector<uint32_t> constant_operands;
  /// Its backward pass may give an operand a sparse gradient.
  bool has_sparse_gradient = false;

  friend auto operator<=>(const Observation&, const Observation&) = default;
};

/// Whether all that is known of the node comes from its source, and nothing from a rule.
inline bool is_observed(const Node& node) {
  return node.observation != nullptr && !node.observation->follows_rule;
}

}  // namespace refold::detail
