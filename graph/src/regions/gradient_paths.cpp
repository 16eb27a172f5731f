// One pass forwards finds the values that would need a gradient, and one backwards those that would
// get one. A write passes it on through the storage, but not to a detached view.
#include "regions/gradient_paths.h"

#include <algorithm>
#include <array>
#include <set>

namespace refold::detail {
namespace {

// They take a floating tensor, and their result has no gradient for it.
bool cuts_history(const Node& node) {
  constexpr std::array<std::string_view, 2> beginnings = {"aten.detach", "aten.new_"};
  std::string_view name = node.op->name();
  name = name.substr(0, name.find('.', name.find('.') + 1));
  return name.ends_with("_like") ||
         std::ranges::any_of(beginnings, [&](auto first) { return name.starts_with(first); });
}

}  // namespace

GradientPaths::GradientPaths(const Context& context, const KnownGraph& known, SettingsId settings,
                             std::span<const uint32_t> unreached_outputs)
    : context_(context),
      known_(known),
      is_grad_enabled_(context.settings(settings).grad_enabled),
      carries_(known.graph.value_count()),
      reached_(known.graph.value_count()) {
  trace_forward();
  trace_back(unreached_outputs);
}

bool GradientPaths::stops_gradients(NodeId id) const {
  const Node& node = known_.graph.node(id);
  if (cuts_history(node)) return true;
  const std::span<const Operand> operands = known_.graph.operands(node);
  if (node.op->higher_order == HigherOrder::set_grad_enabled) {
    return !operands.empty() && operands[0].kind() == Operand::Kind::constant &&
           context_.constant(operands[0].constant()).bits() == 0;
  }
  if (is_grad_enabled_ && !context_.settings(known_.facts.node(id).settings).grad_enabled)
    return true;
  const auto needs_one = [&](ValueId value) {
    const Argument& fake = known_.facts.value(value);
    return fake.is_tensor() && context_.meta(fake.tensor().meta).requires_grad;
  };
  bool gives = !is_grad_enabled_ || !known_.facts.written(id).empty();
  for (uint32_t at = 0; at < node.result_count; ++at) gives = gives || needs_one(node.result(at));
  return !gives && node.op->higher_order == HigherOrder::no &&
         std::ranges::any_of(operands,
                             [&](Operand it) { return it.is_value() && needs_one(it.value()); });
}

void GradientPaths::trace_forward() {
  const Graph& graph = known_.graph;
  const auto is_floating = [&](ValueId value) {
    const Argument& fake = known_.facts.value(value);
    return fake.is_tensor() &&
           category(context_.meta(fake.tensor().meta).dtype) >= DTypeCategory::floating;
  };
  const auto storage = [&](ValueId value) { return known_.facts.value(value).tensor().storage; };
  std::set<StorageId> written;
  std::vector<bool> is_detached(graph.value_count());
  const auto update = [&](Operand operand) {
    if (!operand.is_value() || !is_floating(operand.value())) return false;
    const ValueId value = operand.value();
    if (!is_detached[index(value)] && written.contains(storage(value)))
      carries_[index(value)] = true;
    return static_cast<bool>(carries_[index(value)]);
  };
  for (const ValueId input : graph.inputs()) carries_[index(input)] = is_floating(input);
  for (uint32_t at = 0; at < graph.nodes().size(); ++at) {
    const Node& node = graph.nodes()[at];
    const std::span<const Operand> operands = graph.operands(node);
    const bool stops = stops_gradients(NodeId{at});
    const bool passes = std::ranges::count_if(operands, update) > 0 && !stops;
    for (uint32_t number = 0; number < node.result_count; ++number) {
      const ValueId result = node.result(number);
      if (!is_floating(result)) continue;
      carries_[index(result)] = passes;
      is_detached[index(result)] = !passes && std::ranges::any_of(operands, [&](Operand it) {
        return it.is_value() && is_floating(it.value()) && storage(it.value()) == storage(result) &&
               (stops || is_detached[index(it.value())]);
      });
    }
    for (const StorageId target : known_.facts.written(NodeId{at})) {
      if (passes) written.insert(target);
    }
  }
  std::ranges::for_each(graph.outputs(), update);
}

void GradientPaths::trace_back(std::span<const uint32_t> unreached_outputs) {
  const Graph& graph = known_.graph;
  std::set<StorageId> storages;
  const auto reach = [&](Operand operand) {
    if (!operand.is_value() || !carries_[index(operand.value())]) return;
    reached_[index(operand.value())] = true;
    storages.insert(known_.facts.value(operand.value()).tensor().storage);
  };
  for (uint32_t at = 0; at < graph.outputs().size(); ++at) {
    if (std::ranges::count(unreached_outputs, at) == 0) reach(graph.outputs()[at]);
  }
  // What is written to an input is an output too.
  for (const ValueId input : graph.inputs()) reach(Operand(input));
  for (auto at = static_cast<uint32_t>(graph.nodes().size()); at-- > 0;) {
    const Node& node = graph.nodes()[at];
    bool is_reached = std::ranges::any_of(known_.facts.written(NodeId{at}),
                                          [&](StorageId it) { return storages.contains(it); });
    for (uint32_t number = 0; number < node.result_count; ++number)
      is_reached = is_reached || reached_[index(node.result(number))];
    if (is_reached && !stops_gradients(NodeId{at}))
      std::ranges::for_each(graph.operands(node), reach);
  }
}

}  // namespace refold::detail
