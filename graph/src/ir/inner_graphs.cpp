#include "ir/inner_graphs.h"

#include <algorithm>

namespace refold::detail {

std::vector<Argument> inner_inputs(const Context& context, const KnownGraph& known, NodeId id) {
  const Node& node = known.graph.node(id);
  const std::span<const Operand> operands = known.graph.operands(node);
  const auto last_body =
      std::ranges::find(operands.rbegin(), operands.rend(), Operand::Kind::graph, &Operand::kind);
  const bool takes_lists = node.op->higher_order == HigherOrder::cond ||
                           node.op->higher_order == HigherOrder::while_loop;
  std::vector<Argument> inputs;
  for (const Operand operand : std::span(last_body.base(), operands.end())) {
    if (operand.is_value()) inputs.push_back(known.facts.value(operand.value()));
    if (operand.kind() != Operand::Kind::constant) continue;
    const Argument constant = context.constant(operand.constant());
    const std::span<const Argument> items =
        takes_lists && constant.is_list() ? constant.items() : std::span(&constant, 1);
    inputs.insert(inputs.end(), items.begin(), items.end());
  }
  return inputs;
}

SettingsId inner_settings(Context& context, const KnownGraph& known, NodeId id) {
  const Node& node = known.graph.node(id);
  std::vector<Argument> leading;
  for (const Operand operand : known.graph.operands(node)) {
    if (operand.kind() == Operand::Kind::graph) break;
    leading.push_back(operand.kind() == Operand::Kind::constant
                          ? context.constant(operand.constant())
                      : operand.is_value() ? known.facts.value(operand.value())
                                           : Argument());
  }
  return context.intern(
      settings_in_body(*node.op, leading, context.settings(known.facts.node(id).settings)));
}

bool has_known_inner_inputs(const KnownGraph& known, NodeId id) {
  const Node& node = known.graph.node(id);
  if (node.op->higher_order == HigherOrder::no) return false;
  if (node.op->higher_order != HigherOrder::invoke_subgraph)
    return !known.facts.node(id).failed && !known.facts.node(id).results_given;
  return std::ranges::none_of(known.graph.operands(node), [&](Operand operand) {
    const NodeId producer = operand.is_value() ? known.graph.producer(operand.value()) : no_node;
    return producer != no_node && known.facts.node(producer).failed;
  });
}

}  // namespace refold::detail
