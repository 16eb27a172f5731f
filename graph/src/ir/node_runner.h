// Making the call that one node stands for, and noting what it did.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "ir/examples.h"
#include "ir/graph_store.h"
#include "refold/graph/propagate.h"

namespace refold::detail {

/// Runs the nodes of one graph in order, each once, and fills in their facts.
class NodeRunner {
 public:
  /// Throws `ShapeError` if the graph takes another number of inputs.
  NodeRunner(const GraphStore& store, const Graph& graph, std::span<const Argument> inputs);

  /// Notes each failure and goes on.
  GraphFacts run_all() &&;
  /// The graph's outputs. Throws at the first failure, naming the graph and the node.
  std::vector<Argument> run_to_outputs() &&;

 private:
  void run(NodeId id);
  std::span<const Argument> gather_arguments(const Node& node);
  Argument argument(Operand operand) const;
  const CallResult& call_or_assume(const Node& node, std::span<const Argument> arguments,
                                   NodeFacts& facts);
  const CallResult& call_with_examples(const Node& node, std::span<const Argument> arguments,
                                       NodeFacts& facts);
  bool gather_record(const Node& node);
  void keep_results(const Node& node, const CallResult& result, NodeFacts& facts);
  void check_result_count(const Node& node, size_t returned) const;
  void follow_metadata_change(const Node& node, const Argument& changed);
  const Failure* failed_operand(const Node& node) const;
  void fail(NodeId id, FailureKind kind, std::string message);

  const GraphStore& store_;
  const Graph& graph_;
  FakeMode& mode_;
  const Context& context_;
  SettingsId entry_settings_;
  SettingsScope restore_settings_;
  LocationScope location_;
  GraphFacts facts_;
  std::vector<Argument> arguments_;
  std::vector<Argument> record_;
  std::optional<Examples> examples_;
  int open_scopes_ = 0;
  // Values as they were defined, while `facts_` holds what an in-place change has made of them.
  std::vector<std::pair<ValueId, Argument>> changed_values_;
};

}  // namespace refold::detail
