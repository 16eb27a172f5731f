// From a plan to the folded program, and to the analysis of that very program.
#include <algorithm>

#include "explain/survey.h"
#include "refold/graph/text_form.h"
#include "refold/logging/channel.h"
#include "refold/logging/metrics.h"
#include "refold/logging/trace.h"
#include "transforms/outline.h"

namespace refold {
namespace detail {

namespace {

Applied build(const Program& program, const Plan& plan) {
  Applied applied{
      {program,
       {.mismatches = plan.mismatches, .refusals = plan.refusals, .designs = plan.designs}}};
  Program& folded = applied.program;
  std::vector<std::optional<GraphId>>& graphs = applied.graphs;
  graphs.resize(plan.graphs.size());
  uint64_t calls_made = 0;
  const GraphOfPlanned graph_of = [&](uint32_t number) {
    const PlannedGraph& planned = plan.graphs[number];
    if (graphs[number]) return *graphs[number];
    const GraphId id =
        is_unchanged(planned) && planned.name == program.graph(planned.source).name()
            ? planned.source
            : folded.add_graph(outline(folded, planned, graph_of, nullptr, calls_made).graph);
    return *(graphs[number] = id);
  };
  folded.set_root(graph_of(static_cast<uint32_t>(plan.graphs.size() - 1)));
  return applied;
}

}  // namespace

Applied apply(const Program& program, const Plan& plan) {
  Applied applied = build(program, plan);
  const Program& folded = applied.program;
  const std::vector<std::optional<GraphId>>& graphs = applied.graphs;
  std::set<GraphId> marked;
  for (size_t number = 0; number < graphs.size(); ++number) {
    if (graphs[number] && plan.graphs[number].is_marked) marked.insert(*graphs[number]);
  }
  for (const GraphId body : survey(program, plan, folded, marked, applied.analysis))
    applied.bodies.push_back(
        static_cast<uint32_t>(std::ranges::find(graphs, body) - graphs.begin()));

  trace_artifact("graph_after_folding", [&] { return print_program(folded, {.stacks = false}); });
  metrics::set("graph_op_count", static_cast<int64_t>(applied.analysis.nodes_left));
  return applied;
}

Applied apply_with_pieces(const Program& program, Plan& plan) {
  Analysis analysis = apply(program, plan).analysis;
  PlannedGraph root = std::move(plan.graphs.back());
  plan.graphs.pop_back();
  for (Piece& piece : std::exchange(plan.pieces, {})) {
    if (piece.runs_in_driver) continue;
    root.calls.push_back({*piece.graph.run, static_cast<uint32_t>(plan.graphs.size())});
    plan.graphs.push_back(std::move(piece.graph));
  }
  std::ranges::sort(root.calls, {}, &Run::begin);
  plan.graphs.push_back(std::move(root));
  Applied applied = build(program, plan);
  applied.analysis = std::move(analysis);
  return applied;
}

}  // namespace detail

Folded fold(const Program& program, const GraphFacts& facts, const FoldOptions& options) {
  detail::Applied applied = detail::apply(
      program, detail::plan_folding(program, facts, detail::Target::to_store(program), options));
  REFOLD_LOG(channels::hierarchical_compile, "{}", detail::summary_line(applied.analysis));
  return {applied.program, std::move(applied.analysis)};
}

Folded fold(const Program& program, const FoldOptions& options) {
  return fold(program, propagate(program), options);
}

Analysis analyze(const Program& program, const FoldOptions& options) {
  return fold(program, options).analysis;
}

}  // namespace refold
