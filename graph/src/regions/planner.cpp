// Plans a program from the root down. In each graph, families are chosen in rounds until no more
// are found, so that a second fold finds what the last round found: nothing. Each new body is
// searched in turn.
//
// A later round looks at a preview, in which the calls so far are single nodes. Whatever it finds
// is put back in the terms of the source, so a plan never refers to a preview.
#include "regions/planner.h"

#include "refold/graph/text_form.h"
#include "refold/logging/metrics.h"
#include "refold/logging/trace.h"
#include "regions/families.h"
#include "regions/lifting.h"
#include "regions/pieces.h"

namespace refold::detail {
namespace {

bool leaves_only_calls(const Graph& graph, const Confirmed& chosen) {
  auto others = std::ssize(graph.nodes()) - std::ranges::count_if(graph.nodes(), is_call);
  for (const Copies& family : chosen.families) {
    const auto own = graph.nodes().subspan(family.starts[0], family.length);
    others -= (family.length - std::ranges::count_if(own, is_call)) * std::ssize(family.starts);
  }
  return others == 0;
}

// The part of `whole` that lies in the run.
PlannedGraph part_of(const PlannedGraph& whole, const Run& run) {
  PlannedGraph part{whole.source, run};
  const auto calls = [&](uint32_t cut) {
    return std::ranges::lower_bound(whole.calls, cut, {}, &Run::begin);
  };
  const auto replaced = [&](uint32_t cut) {
    return std::ranges::lower_bound(whole.replaced, cut, {},
                                    [](const auto& entry) { return entry.first.node; });
  };
  part.calls.assign(calls(run.begin), calls(run.end));
  part.replaced.assign(replaced(run.begin), replaced(run.end));
  return part;
}

// Each new call takes the place of the earlier ones within it.
void merge_calls(std::vector<PlannedCall>& calls, std::vector<PlannedCall> added) {
  std::ranges::move(calls, std::back_inserter(added));
  std::ranges::stable_sort(added, {}, &Run::begin);
  calls.clear();
  for (PlannedCall& call : added) {
    if (calls.empty() || call.begin >= calls.back().end) calls.push_back(std::move(call));
  }
}

}  // namespace

struct Planner::Round {
  uint32_t source_cut(uint32_t cut) const { return preview ? preview->cuts[cut] : cut; }

  Run in_source(Run run) const {
    if (!preview) return run;
    for (ValueId& value : run.operands) value = preview->origins[index(value)];
    for (ValueId& value : run.results) value = preview->origins[index(value)];
    return {source_cut(run.begin), source_cut(run.end), run.operands, run.results};
  }

  const std::optional<Outlined>& preview;
  const NodeSequence& nodes;
  const Safety& safety;
  std::vector<PlannedCall> calls;
};

Planner::Planner(const Program& program, const Target& target, const FoldOptions& options)
    : program_(program),
      target_(target),
      options_(options),
      max_depth_(std::min(options.max_depth, target.max_depth)),
      table_(program) {
  for (const GraphId id : program.graphs()) taken_names_.insert(program.graph(id).name());
}

Plan Planner::run(const GraphFacts& facts) && {
  Draft root{{.source = program_.root_id(), .name = std::string(program_.root().name())},
             facts,
             {.settings = program_.settings(), .is_searched = !options_.marked_only}};
  plan_.obstacle = target_.obstacle;
  if (plan_.obstacle.empty()) {
    report_progress("merging marked regions", 0, root.place);
    plan_inner_graphs(root);
    search(root);
    explain_marked_bodies(table_, marked_calls_, explanations_);
  }
  if (!plan_.layers.contains(program_.root_id()))
    plan_.layers[program_.root_id()] = in_order(find_layers(modules_of(program_.root())));
  plan_.graphs.push_back(std::move(root.planned));
  std::move(explanations_).finish(options_, plan_);
  return std::move(plan_);
}

void Planner::report_progress(std::string_view step, double done, const Place& place) const {
  if (options_.progress && place.identity == 0) options_.progress(step, done);
}

void Planner::search(Draft& draft) {
  if (!draft.place.is_searched || draft.place.depth >= max_depth_) return;
  // Where bodies never nest, nothing is folded again, and one round has seen all that is left.
  for (bool is_first = true; search_once(draft, is_first) && target_.max_depth > 1;)
    is_first = false;
}

bool Planner::search_once(Draft& draft, bool is_first) {
  const Place& place = draft.place;
  const std::optional<Outlined> so_far = is_unchanged(draft.planned)
                                             ? std::nullopt
                                             : std::optional(preview(draft.planned, &draft.facts));
  const KnownGraph known =
      so_far ? so_far->known() : KnownGraph{program_.graph(draft.planned.source), draft.facts};
  const bool is_too_small =
      !target_.holds_inner_graphs && known.graph.nodes().size() / 2 < options_.min_nodes;
  if (is_too_small && !target_.needs_pieces) return false;

  report_progress("finding repeats", is_first ? 0.1 : 0.9, place);
  NodeSequence nodes(table_.shapes(), program_, known, target_, options_.lift_numbers);
  std::optional<GradientPaths> paths;
  if (target_.may_be_trained)
    paths.emplace(program_.context(), known, place.settings, place.unreached_outputs);
  const Safety safety(nodes, target_, std::move(paths));
  if (!safety.obstacle().empty()) {
    plan_.obstacle = safety.obstacle();
    return false;
  }
  Confirmed chosen =
      choose_families(nodes, safety,
                      {options_.min_nodes, [&](GraphId body) { return may_nest(body, place); },
                       place.depth + 1 < max_depth_});
  if (place.depth > 0 && leaves_only_calls(known.graph, chosen)) chosen.families.clear();
  report_progress("explaining", is_first ? 0.6 : 0.9, place);
  if (is_first && place.is_explained) {
    explanations_.enter_graph(place.identity == 0);
    plan_.layers[draft.planned.source] =
        explain_graph(nodes, safety, chosen, options_.min_nodes, explanations_);
  }

  Round round{so_far, nodes, safety};
  for (const Copies& family : chosen.families) add_calls(draft, round, family);
  const bool has_added = !round.calls.empty();
  merge_calls(draft.planned.calls, std::move(round.calls));
  if (target_.needs_pieces) plan_.pieces = plan_pieces(nodes, safety, draft.planned);
  return has_added;
}

void Planner::add_calls(Draft& draft, Round& round, const Copies& family) {
  const NodeSequence& nodes = round.nodes;
  const uint32_t first = family.starts[0];
  const std::vector<ValueId> outputs = nodes.outputs(family);
  std::vector<Run> runs;
  for (const uint32_t start : family.starts) {
    Run& run = runs.emplace_back(
        Run{start, start + family.length, nodes.operands(start, start + family.length), outputs});
    for (ValueId& result : run.results) result = nodes.counterpart(result, first, start);
  }
  PlannedGraph body = part_of(draft.planned, round.in_source(runs[0]));
  round.safety.protect(runs, body);
  const std::vector<uint32_t> numbers = differing_numbers(nodes, family);
  for (const uint32_t offset : numbers) {
    body.lifted.push_back(
        {round.source_cut(first + offset), nodes.encoder.leeway().free_numbers[first + offset]});
  }

  const std::string function = "repeat from " + copy_label(nodes.graph, first, family.length);
  const uint32_t number = install_found(draft, std::move(body), function,
                                        !nodes.scope.empty() && nodes.scope[first] != 0);
  const bool has_effect = round.safety.could_lose_effect(first, first + family.length);
  for (const Run& run : runs) {
    PlannedCall call{round.in_source(run), previewed_.at(table_.bodies()[number].id)};
    // Another family may have called the same body with these operands.
    if (has_effect &&
        !draft.calls_with_effects.try_emplace({call.body, call.operands}, draft.planned.source)
             .second)
      continue;
    for (const uint32_t offset : numbers)
      call.numbers.push_back(number_of(nodes, run.begin + offset));
    if (run.begin != first) {
      count_use(false);
      table_.note_use(function, number, false,
                      [&] { return copy_label(nodes.graph, run.begin, family.length); });
    }
    round.calls.push_back(std::move(call));
  }
}

uint32_t Planner::install_found(const Draft& parent, PlannedGraph body, const std::string& function,
                                bool is_in_scope) {
  const Outlined flat = preview(body, &parent.facts);
  const auto inputs = std::span(flat.facts.values).first(flat.graph.inputs().size());
  BodyEntry entry{inputs, parent.place.settings, group_under(parent.place),
                  std::ranges::any_of(flat.graph.nodes(), is_observed) ? &flat.facts : nullptr,
                  target_.renames_symbols};
  // The encoding does not show these.
  if (is_in_scope || !body.copied_operands.empty() || !body.written_back.empty() ||
      !body.detached_results.empty() || !body.separate_results.empty())
    entry.group.push_back(++places_);
  return table_.install(function, flat.graph, entry, [&](uint32_t) {
    body.name = new_name();
    Draft draft{std::move(body),
                parent.facts,
                {parent.place.settings, parent.place.depth + 1, ++places_, true, false}};
    if (draft.planned.lifted.empty()) search(draft);
    return previews_[finish(std::move(draft.planned))];
  });
}

// A call that passes numbers stays where it is, since a preview does not show them.
bool Planner::may_nest(GraphId body, const Place& place) {
  const auto planned = previewed_.find(body);
  return (planned == previewed_.end() || plan_.graphs[planned->second].lifted.empty()) &&
         place.depth + 2 + height(body) <= max_depth_;
}

// How deep the calls within a graph go.
uint32_t Planner::height(GraphId body) {
  const auto [entry, is_new] = heights_.try_emplace(body, 0);
  const Graph& graph = program_.graph(body);
  for (const Node& node : is_new ? graph.nodes() : std::span<const Node>()) {
    for (const Operand operand : graph.operands(node)) {
      if (operand.kind() == Operand::Kind::graph)
        entry->second = std::max(entry->second, height(operand.graph()) + (is_call(node) ? 1 : 0));
    }
  }
  return entry->second;
}

Outlined Planner::preview(const PlannedGraph& planned, const GraphFacts* facts) {
  uint64_t calls_made = 0;
  return outline(
      table_.program(), planned, [&](uint32_t number) { return previews_[number]; }, facts,
      calls_made);
}

uint32_t Planner::finish(PlannedGraph planned) {
  const auto number = static_cast<uint32_t>(plan_.graphs.size());
  const GraphId id = table_.program().add_graph(preview(planned, nullptr).graph);
  previewed_[previews_.emplace_back(id)] = number;
  plan_.graphs.push_back(std::move(planned));
  return number;
}

Words Planner::group_under(const Place& parent) const {
  return {target_.needs_one_parent ? parent.identity : 0};
}

std::string Planner::new_name() {
  std::string_view name = table_.next_name();
  while (taken_names_.contains(name)) name = table_.next_name();
  return std::string(name);
}

Plan plan_folding(const Program& program, const GraphFacts& facts, const Target& target,
                  const FoldOptions& options) {
  if (options.min_nodes == 0 || options.max_depth == 0)
    throw UsageError("min_nodes and max_depth must be at least 1");
  if (facts.nodes.size() != program.root().nodes().size() ||
      facts.values.size() != program.root().value_count()) {
    throw UsageError("the facts are not those of this program's root");
  }
  trace_artifact("graph_before_folding", [&] { return print_program(program, {.stacks = false}); });
  const Phase phase("fold");
  return Planner(program, target, options).run(facts);
}

}  // namespace refold::detail
