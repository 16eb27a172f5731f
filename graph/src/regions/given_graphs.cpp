// Plans the graphs that a program came with. Marked calls are pointed at one body for each set of
// equal ones, and the bodies of calls and scopes are searched like the root.
#include <fmt/format.h>

#include "ir/inner_graphs.h"
#include "regions/planner.h"

namespace refold::detail {

void Planner::plan_inner_graphs(Draft& draft) {
  const KnownGraph known{program_.graph(draft.planned.source), draft.facts};
  const Place& place = draft.place;
  std::optional<GradientPaths> paths;
  for (uint32_t at = 0; at < known.graph.nodes().size(); ++at) {
    const NodeId id{at};
    const Node& node = known.graph.node(id);
    if (node.op->higher_order == HigherOrder::no || !has_known_inner_inputs(known, id)) continue;
    if (is_call(node)) {
      draft.planned.replaced.push_back({{at, 0}, install_marked(draft, id)});
      continue;
    }
    const bool is_scope = node.op->higher_order == HigherOrder::set_grad_enabled ||
                          node.op->higher_order == HigherOrder::autocast;
    std::vector<uint32_t> unreached;
    if (is_scope && target_.may_be_trained) {
      if (!paths) paths.emplace(program_.context(), known, place.settings, place.unreached_outputs);
      for (uint32_t result = 0; result < node.result_count; ++result) {
        if (!paths->is_reached(node.result(result))) unreached.push_back(result);
      }
    }
    const std::span<const Operand> operands = known.graph.operands(node);
    for (uint32_t operand = 0; operand < operands.size(); ++operand) {
      if (operands[operand].kind() != Operand::Kind::graph) continue;
      PlannedGraph inner =
          plan_given(operands[operand].graph(), inner_inputs(program_.context(), known, id),
                     {inner_settings(program_.context(), known, id), place.depth, ++places_,
                      place.is_searched && is_scope, place.is_explained, unreached});
      if (!is_unchanged(inner))
        draft.planned.replaced.push_back({{at, operand}, finish(std::move(inner))});
    }
  }
}

PlannedGraph Planner::plan_given(GraphId id, std::span<const Argument> inputs, const Place& place) {
  const Graph& graph = program_.graph(id);
  PlannedGraph planned{.source = id, .name = std::string(graph.name())};
  const bool may_hold_repeats = place.is_searched && place.depth < max_depth_ &&
                                graph.nodes().size() / 2 >= options_.min_nodes;
  const bool has_bodies = std::ranges::any_of(
      graph.nodes(), [](const Node& node) { return node.op->higher_order != HigherOrder::no; });
  if (!may_hold_repeats && !has_bodies) return planned;

  const SettingsScope settings(program_.mode(), place.settings);
  ShapeEnv& shapes = program_.mode().shapes();
  const ShapeEnv::Checkpoint before = shapes.checkpoint();
  const GraphFacts facts = propagate(program_, id, inputs);
  Draft draft{std::move(planned), facts, place};
  plan_inner_graphs(draft);
  search(draft);
  if (shapes.checkpoint() != before) shapes.forget_asserts_since(before);
  return std::move(draft.planned);
}

uint32_t Planner::install_marked(Draft& draft, NodeId call) {
  const KnownGraph known{program_.graph(draft.planned.source), draft.facts};
  const Node& node = known.graph.node(call);
  const GraphId given = known.graph.operands(node).front().graph();
  const std::vector<Argument> inputs = inner_inputs(program_.context(), known, call);
  const bool has_line = node.location != nullptr && !node.location->source.empty();
  std::string function(program_.graph(given).function());
  if (function.empty())
    function = has_line ? fmt::format("region at {}", node.location->source) : "region";
  const MismatchSide caller = side_of(known.graph, call);
  BodyEntry entry{inputs, known.facts.node(call).settings, group_under(draft.place)};
  entry.copy = caller.module.empty() ? caller.node : caller.module;
  const auto install = [&] {
    return table_.install(function, program_.graph(given), entry, [&](uint32_t) {
      PlannedGraph body = plan_given(
          given, inputs,
          {entry.settings, draft.place.depth + 1, ++places_, draft.place.is_searched, false});
      body.is_marked = true;
      // One graph can be called with different inputs, and two graphs can come with one name.
      if (body.name.empty() || !body_names_.insert(program_.graph(given).name()).second)
        body.name = new_name();
      return previews_[finish(std::move(body))];
    });
  };
  uint32_t number = install();

  // Merging must not give a compiler two equal calls with an effect that it did not have before.
  if (has(known.facts.node(call).effects, Effects::random | Effects::ordered)) {
    std::vector<ValueId> operands;
    for (const Operand operand : known.graph.operands(node)) {
      if (operand.is_value()) operands.push_back(operand.value());
    }
    const auto first_of_its_kind = [&] {
      const uint32_t body = previewed_.at(table_.bodies()[number].id);
      return draft.calls_with_effects.try_emplace({body, operands}, given).first->second;
    };
    for (; first_of_its_kind() != given; number = install()) entry.group.push_back(0);
  }
  marked_calls_[number].push_back(caller);
  return previewed_.at(table_.bodies()[number].id);
}

}  // namespace refold::detail
