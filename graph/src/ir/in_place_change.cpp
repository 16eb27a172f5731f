#include "ir/in_place_change.h"

namespace refold::detail {
namespace {

// Whether a result that equals the first argument is that very tensor, and not a new view of it.
bool returns_its_argument(const Operator& op) {
  if (!op.schema.parameters.empty() && op.schema.parameters.front().written) return true;
  if (op.schema.returns.empty() || op.schema.returns.front().alias_of < 0) return true;
  return op.name() == "aten.contiguous" || op.name().starts_with("aten.to.");
}

// The value that `value` is another name for, or itself.
ValueId earlier_name(const Graph& graph, std::span<const Argument> values, ValueId value) {
  const NodeId id = graph.producer(value);
  if (id == no_node) return value;
  const Node& producer = graph.node(id);
  if (producer.operand_count == 0 || !returns_its_argument(*producer.op)) return value;
  const Operand first = graph.operands(producer).front();
  return first.is_value() && values[index(first.value())] == values[index(value)] ? first.value()
                                                                                  : value;
}

}  // namespace

std::vector<ValueId> names_of_first_argument(const Graph& graph, std::span<const Argument> values,
                                             const Node& node) {
  if (node.operand_count == 0 || !graph.operands(node).front().is_value()) return {};
  ValueId original = graph.operands(node).front().value();
  while (earlier_name(graph, values, original) != original) {
    original = earlier_name(graph, values, original);
  }
  std::vector<ValueId> names{original};
  std::vector<bool> is_name(values.size());
  is_name[index(original)] = true;
  for (uint32_t at = index(original) + 1; at < node.first_result; ++at) {
    if (values[at] != values[index(original)]) continue;
    is_name[at] = is_name[index(earlier_name(graph, values, ValueId{at}))];
    if (is_name[at]) names.push_back(ValueId{at});
  }
  return names;
}

}  // namespace refold::detail
