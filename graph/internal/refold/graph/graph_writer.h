// The one way to append a node, with what is known of it.
#pragma once

#include <optional>
#include <span>

#include "refold/graph/propagate.h"

namespace refold::detail {

/// A graph with what propagation found in it.
struct KnownGraph {
  const Graph& graph;
  const GraphFacts& facts;
};

/// Keeps a graph and its facts in step. A writer that knows no facts leaves them at their defaults.
struct GraphWriter {
  /// An input or a result.
  struct NewValue {
    Label label;
    Argument fact;
    /// See `Graph::recorded`.
    std::optional<Argument> record;
  };

  ValueId add_input(const NewValue& input);
  /// `written` replaces the run of writes that `known` names.
  const Node& append(const Graph::NewNode& node, std::span<const NewValue> results,
                     NodeFacts known = {}, std::span<const StorageId> written = {});

  KnownGraph known() const { return {graph, facts}; }

  Graph graph;
  GraphFacts facts;
};

/// What appends a node of `graph` again, with other operands.
Graph::NewNode same_node(const Graph& graph, NodeId id, std::span<const Operand> operands);
/// What defines a value of `graph` again, with its label and its record.
GraphWriter::NewValue same_value(const Graph& graph, ValueId id, const Argument& fact = {});

/// Copies what a call did into its node's facts, and adds its writes to those of the graph.
void note_effects(const CallResult& result, NodeFacts& facts, std::vector<StorageId>& writes);

}  // namespace refold::detail
