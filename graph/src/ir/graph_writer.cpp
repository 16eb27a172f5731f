#include "refold/graph/graph_writer.h"

namespace refold::detail {
namespace {

ValueId define(GraphWriter& writer, ValueId id, const GraphWriter::NewValue& value) {
  writer.facts.values.push_back(value.fact);
  if (value.record) writer.graph.record(id, *value.record);
  return id;
}

}  // namespace

ValueId GraphWriter::add_input(const NewValue& input) {
  return define(*this, graph.add_input(input.label), input);
}

const Node& GraphWriter::append(const Graph::NewNode& node, std::span<const NewValue> results,
                                NodeFacts known, std::span<const StorageId> written) {
  const NodeId id = graph.add_node(node);
  for (const NewValue& result : results) define(*this, graph.add_result(result.label), result);
  note_effects({{}, written, known.effects, known.changed_metadata},
               facts.nodes.emplace_back(known), facts.writes);
  return graph.node(id);
}

Graph::NewNode same_node(const Graph& graph, NodeId id, std::span<const Operand> operands) {
  const Node& node = graph.node(id);
  return {node.op,       operands,        graph.label(id), node.location,
          node.settings, node.annotation, node.observation};
}

GraphWriter::NewValue same_value(const Graph& graph, ValueId id, const Argument& fact) {
  const Argument* record = graph.recorded(id);
  return {graph.label(id), fact, record != nullptr ? std::optional(*record) : std::nullopt};
}

void note_effects(const CallResult& result, NodeFacts& facts, std::vector<StorageId>& writes) {
  facts.effects = result.effects;
  facts.first_write = static_cast<uint32_t>(writes.size());
  facts.write_count = static_cast<uint32_t>(result.written.size());
  facts.changed_metadata = result.changed_metadata;
  writes.insert(writes.end(), result.written.begin(), result.written.end());
}

}  // namespace refold::detail
