#include "transforms/graph_copy.h"

namespace refold::detail {

void GraphCopy::define(ValueId source, ValueId copy, bool keeps_record) {
  renumbered_[index(source)] = copy;
  copy_.facts.values.push_back(source_.facts.value(source));
  const Argument* record = keeps_record ? source_.graph.recorded(source) : nullptr;
  if (record != nullptr) copy_.graph.record(copy, *record);
}

void GraphCopy::add_input(ValueId value, bool keeps_record) {
  define(value, copy_.graph.add_input(source_.graph.label(value)), keeps_record);
}

void GraphCopy::add_node(NodeId id, std::span<const GraphId> bodies) {
  const Node& node = source_.graph.node(id);
  operands_.clear();
  for (const Operand operand : source_.graph.operands(node)) {
    const bool is_replaced = operand.kind() == Operand::Kind::graph && !bodies.empty();
    operands_.push_back(is_replaced ? Operand(bodies.front()) : translated(operand));
    if (is_replaced) bodies = bodies.subspan(1);
  }
  copy_.graph.add_node(
      {node.op, operands_, source_.graph.label(id), node.location, node.settings, node.annotation});
  for (uint32_t at = 0; at < node.result_count; ++at) {
    define(node.result(at), copy_.graph.add_result(source_.graph.label(node.result(at))), true);
  }
  std::vector<StorageId>& writes = copy_.facts.writes;
  copy_.facts.nodes.emplace_back(source_.facts.node(id)).first_write =
      static_cast<uint32_t>(writes.size());
  std::ranges::copy(source_.facts.written(id), std::back_inserter(writes));
}

void GraphCopy::add_call(GraphId body, std::span<const ValueId> operands,
                         std::span<const ValueId> results, const Graph::NewNode& labelled,
                         uint32_t begin, uint32_t end) {
  static const OpId invoke_subgraph = get_operator("higher_order.invoke_subgraph");
  operands_.assign(1, body);
  for (const ValueId operand : operands) operands_.push_back(translated(operand));
  copy_.graph.add_node({invoke_subgraph, operands_, labelled.label, labelled.location});
  for (const ValueId result : results)
    define(result, copy_.graph.add_result(source_.graph.label(result)), false);
  BodyEffects effects;
  for (uint32_t at = begin; at < end; ++at) effects.add(source_.facts.nodes[at].effects);
  copy_.facts.nodes.push_back({.settings = *labelled.settings, .effects = effects.total()});
}

OwnedGraph GraphCopy::finish(std::span<const Operand> outputs) && {
  std::vector<Operand> own(outputs.size());
  std::ranges::transform(outputs, own.begin(),
                         [this](Operand output) { return translated(output); });
  copy_.graph.set_outputs(std::move(own));
  return std::move(copy_);
}

}  // namespace refold::detail
