// What a compile adds to the report of its plan.
#include <fmt/format.h>

#include <algorithm>

#include "phrases.h"
#include "refold/graph/plan.h"

namespace refold::tools::detail {
namespace {

constexpr uint64_t smallest_large_graph = 200;
constexpr size_t fewest_repeated_modules = 4;

bool holds(const CompiledPart& part, uint32_t position) {
  return std::ranges::any_of(
      part.runs, [&](const auto& run) { return run.first <= position && position < run.second; });
}

// At the pace of the part that holds the cause, or else of all parts.
template <class Cause>
void rank_by_seconds(std::vector<Cause>& causes, const std::vector<CompiledPart>& parts) {
  CompiledPart all;
  for (const CompiledPart& part : parts) {
    all.nodes += part.nodes;
    all.seconds += part.seconds;
  }
  if (all.nodes == 0) return;
  for (Cause& cause : causes) {
    const auto own = std::ranges::find_if(parts, [&](const CompiledPart& part) {
      return part.nodes > 0 && cause.position && holds(part, *cause.position);
    });
    const CompiledPart& timed = own != parts.end() ? *own : all;
    cause.seconds = std::min(all.seconds, timed.seconds * static_cast<double>(cause.cost) /
                                              static_cast<double>(timed.nodes));
  }
  std::ranges::stable_sort(causes, std::greater(), &Cause::seconds);
}

std::string main_cause(const Report& report) {
  const Analysis& analysis = report.analysis;
  if (!report.history.fallbacks.empty()) return report.history.fallbacks.back();
  const uint64_t refused = analysis.refusals.empty() ? 0 : analysis.refusals[0].cost;
  if (!analysis.mismatches.empty() && analysis.mismatches[0].cost >= refused) {
    const NearMiss& miss = analysis.mismatches[0];
    return fmt::format("{} in {}. {}", miss.summary, both_values(miss.mismatch), miss.advice);
  }
  if (refused > 0)
    return fmt::format("{}. {}", analysis.refusals[0].summary, analysis.refusals[0].advice);
  return analysis.designs.empty() ? "its layers are too small or too few to be worth a call"
                                  : analysis.designs[0].summary;
}

}  // namespace

void add_history(Report& report, History history) {
  Analysis& analysis = report.analysis;
  if (!history.parts.empty()) analysis.nodes_left = 0;
  for (const CompiledPart& part : history.parts) {
    analysis.nodes_left += part.nodes;
    const auto body = std::ranges::find(analysis.bodies, part.name, &Body::id);
    if (body != analysis.bodies.end() && part.nodes > 0) body->nodes = part.nodes;
  }
  // One graph that goes to the compiler whole has its calls among its nodes.
  if (!history.parts.empty() && !history.parts.back().runs.empty()) {
    for (const Body& body : analysis.bodies) analysis.nodes_left += body.calls.size();
  }
  // The nodes of a captured graph are observed, so the dispatch cache has had no part in it.
  if (!history.parts.empty() && report.cache.hits == 0) report.cache = {};
  rank_by_seconds(analysis.mismatches, history.parts);
  rank_by_seconds(analysis.refusals, history.parts);
  report.history = std::move(history);
}

std::string why_little_is_shared(const Report& report) {
  const Analysis& analysis = report.analysis;
  uint64_t in_layers = 0;
  for (const Layer& layer : analysis.layers) in_layers += layer.node_count;
  const bool should_share = report.history.is_folded && analysis.nodes >= smallest_large_graph &&
                            analysis.layers.size() >= fewest_repeated_modules &&
                            2 * in_layers >= analysis.nodes_inlined;
  // A program that came with its bodies has shared them already.
  const uint64_t whole = std::max(analysis.nodes, analysis.nodes_inlined);
  return should_share && 10 * analysis.nodes_left >= 9 * whole ? main_cause(report) : "";
}

std::string summary_line(const Report& report) {
  const History& history = report.history;
  std::string line = report.name + ": ";
  line += is_graph(report) ? refold::detail::summary_line(report.analysis) : headline(report);
  if (!history.phases.empty()) line += ", time: " + duration(total_seconds(history));
  if (!history.fallbacks.empty()) line += ", fallback: " + history.fallbacks.back();
  return line;
}

}  // namespace refold::tools::detail
