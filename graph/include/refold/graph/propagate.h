// Working out every value of a graph from its inputs.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "refold/graph/program.h"

namespace refold {

enum class FailureKind : uint8_t {
  /// The arguments break the operator's rule.
  invalid,
  /// There is no rule, and no recorded result.
  no_rule,
  /// An operand had failed.
  upstream,
};

/// As the enumerator is spelled.
std::string_view to_string(FailureKind kind);

/// A node without results.
struct Failure {
  NodeId node{};
  FailureKind kind = FailureKind::invalid;
  std::string message;
};

/// What one node did.
struct NodeFacts {
  SettingsId settings{};
  /// A run of `GraphFacts::writes`.
  uint32_t first_write = 0;
  uint32_t write_count = 0;
  /// For a higher-order operator, those of its bodies. `unknown` for a node that failed.
  Effects effects = Effects::none;
  /// The results were given, and do not follow from the operator and its arguments by a rule.
  bool results_given = false;
  /// The first argument's metadata changed in place. Later nodes see it as this node's result.
  bool changed_metadata = false;
  bool failed = false;
};

/// The side tables that propagation fills. Sizes are as they were computed: compare or print them
/// through `ShapeEnv::canonical`, since a later guard may have replaced a symbol.
struct GraphFacts {
  /// By `ValueId`; none for the results of a node that failed.
  std::vector<Argument> values;
  /// By `NodeId`.
  std::vector<NodeFacts> nodes;
  std::vector<StorageId> writes;
  /// In node order.
  std::vector<Failure> failures;

  const Argument& value(ValueId id) const { return values[index(id)]; }
  const NodeFacts& node(NodeId id) const { return nodes[index(id)]; }
  /// The storages that the node wrote to.
  std::span<const StorageId> written(NodeId id) const {
    return {writes.data() + node(id).first_write, node(id).write_count};
  }
  /// Null if the node did not fail.
  const Failure* failure(NodeId id) const;
};

/// Propagates through the root from its example inputs. A node that fails does not stop the run.
GraphFacts propagate(const Program& program);

/// Propagates through one graph from `inputs`, under the mode's current settings. Throws
/// `ShapeError` if the graph takes another number of inputs.
GraphFacts propagate(const Program& program, GraphId graph, std::span<const Argument> inputs);

}  // namespace refold
