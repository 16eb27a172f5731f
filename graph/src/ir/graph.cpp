// Appending to a graph.
#include "refold/graph/graph.h"

#include <algorithm>

#include "refold/logging/error.h"

namespace refold {

ValueId Graph::add_value(Label label, NodeId producer) {
  producers_.push_back(producer);
  value_labels_.push_back(label);
  return ValueId{static_cast<uint32_t>(producers_.size() - 1)};
}

ValueId Graph::add_input(Label label) { return inputs_.emplace_back(add_value(label, no_node)); }

NodeId Graph::add_node(const NewNode& node) {
  if (operands_.size() + node.operands.size() >= UINT32_MAX) {
    throw LimitError("a graph may have at most 4294967294 operands");
  }
  nodes_.push_back({.op = node.op,
                    .location = node.location,
                    .settings = node.settings,
                    .first_operand = static_cast<uint32_t>(operands_.size()),
                    .operand_count = static_cast<uint32_t>(node.operands.size()),
                    .first_result = static_cast<uint32_t>(value_count()),
                    .annotation = node.annotation,
                    .observation = node.observation});
  operands_.insert(operands_.end(), node.operands.begin(), node.operands.end());
  node_labels_.push_back(node.label);
  return NodeId{static_cast<uint32_t>(nodes_.size() - 1)};
}

ValueId Graph::add_result(Label label) {
  if (nodes_.empty() || nodes_.back().first_result + nodes_.back().result_count != value_count()) {
    throw UsageError("a result must be added right after its node, or after its other results");
  }
  ++nodes_.back().result_count;
  return add_value(label, NodeId{static_cast<uint32_t>(nodes_.size() - 1)});
}

void Graph::record(ValueId value, const Argument& argument) {
  if (recorded_.size() <= index(value)) recorded_.resize(index(value) + 1);
  recorded_[index(value)] = argument;
}

const Argument* Graph::recorded(ValueId value) const {
  if (index(value) >= recorded_.size() || !recorded_[index(value)]) return nullptr;
  return &*recorded_[index(value)];
}

void Graph::reserve(size_t nodes, size_t values, size_t operands) {
  nodes_.reserve(nodes);
  node_labels_.reserve(nodes);
  producers_.reserve(values);
  value_labels_.reserve(values);
  operands_.reserve(operands);
}

std::string_view Graph::display_name(NodeId id) const {
  if (!label(id).name.empty()) return label(id).name;
  const Node& named = node(id);
  for (uint32_t at = 0; at < named.result_count; ++at) {
    if (!label(named.result(at)).name.empty()) return label(named.result(at)).name;
  }
  return named.op->name();
}

void append_list(std::vector<Operand>& operands, std::span<const Operand> items, Context& context) {
  const auto is_constant = [](Operand item) { return item.kind() == Operand::Kind::constant; };
  if (!std::ranges::all_of(items, is_constant)) {
    operands.push_back(Operand::list(static_cast<uint32_t>(items.size())));
    operands.insert(operands.end(), items.begin(), items.end());
    return;
  }
  std::vector<Argument> constants;
  constants.reserve(items.size());
  for (const Operand item : items) constants.push_back(context.constant(item.constant()));
  operands.emplace_back(context.intern(Argument::list(constants)));
}

}  // namespace refold
