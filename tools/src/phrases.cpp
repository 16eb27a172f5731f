#include "phrases.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include "refold/graph/labels.h"

namespace refold::tools {

std::string grouped(uint64_t number) {
  return number < 1000 ? std::to_string(number)
                       : fmt::format("{},{:03}", grouped(number / 1000), number % 1000);
}

std::string counted(uint64_t number, std::string_view one, std::string_view many) {
  if (number == 1 || !many.empty())
    return fmt::format("{} {}", grouped(number), number == 1 ? one : many);
  return fmt::format("{} {}s", grouped(number), one);
}

std::string duration(double seconds) {
  return seconds < 0.9995 ? fmt::format("{:.{}f} ms", 1000 * seconds, seconds < 0.01 ? 1 : 0)
                          : fmt::format("{:.1f} s", seconds);
}

double total_seconds(const History& history) {
  double total = 0;
  for (const TimedPhase& phase : history.phases) total += phase.seconds;
  return total;
}

bool is_graph(const Report& report) {
  return report.analysis.nodes > 0 || report.history.fallbacks.empty();
}

std::string headline(const Report& report) {
  const Analysis& analysis = report.analysis;
  if (!report.history.is_folded) return counted(analysis.nodes, "node") + ", not folded";
  if (!is_graph(report)) return "code that refold does not compile";
  const std::string start = fmt::format("{}, {} left to compile", counted(analysis.nodes, "node"),
                                        grouped(analysis.nodes_left));
  if (analysis.nodes_left >= analysis.nodes)
    return start + (analysis.bodies.empty() ? " (nothing is shared)" : " (nothing more is shared)");
  if (analysis.nodes_left == 0) return start + " (an earlier graph had the same code)";
  return fmt::format(
      "{} ({:.1f}x fewer)", start,
      static_cast<double>(analysis.nodes) / static_cast<double>(analysis.nodes_left));
}

std::string headline(std::span<const Report* const> reports) {
  const auto graphs = static_cast<uint64_t>(std::ranges::count_if(
      reports, [](const Report* report) { return report->analysis.nodes > 0; }));
  if (graphs == 0) return "refold handled no graph";
  Report all;
  double seconds = 0;
  for (const Report* report : reports) {
    all.analysis.nodes += report->analysis.nodes;
    all.analysis.nodes_left += report->analysis.nodes_left;
    seconds += total_seconds(report->history);
  }
  return fmt::format("{}: {}, in {}", counted(graphs, "graph"), headline(all), duration(seconds));
}

std::string price(uint64_t nodes, double seconds) {
  return "costs " + counted(nodes, "node") +
         (seconds >= 0.001 ? ", about " + duration(seconds) : "");
}

std::string both_values(const Mismatch& mismatch) {
  return fmt::format("{}: {} here, {} there", mismatch.path, mismatch.right.value,
                     mismatch.left.value);
}

std::string refusal_title(const Refusal& refusal) {
  return fmt::format("{}: {}", refold::detail::brief_labels(refusal.copies),
                     refusal.shrunk ? "shared in part" : "not shared");
}

std::string_view to_string(PartOrigin origin) {
  constexpr std::array names = {"compiled", "disk cache", "earlier graph"};
  return names.at(static_cast<size_t>(origin));
}

std::string cache_summary(const CallCounts& counts) {
  std::string text = fmt::format("{}, {}, {}", counted(counts.hits, "hit"),
                                 counted(counts.misses, "miss", "misses"),
                                 counted(counts.bypasses(), "bypass", "bypasses"));
  if (counts.calls() == 0) return text;
  return fmt::format("{} ({:.1f}% hits)", text, 100 * counts.hit_rate());
}

std::string bypass_summary(const CallCounts& counts) {
  std::string text;
  for (size_t reason = 0; reason < bypass_reason_count; ++reason) {
    if (counts.bypasses_by_reason[reason] == 0) continue;
    text +=
        fmt::format("{}{} {}", text.empty() ? "" : ", ", grouped(counts.bypasses_by_reason[reason]),
                    to_string(static_cast<BypassReason>(reason)));
  }
  return text;
}

std::vector<std::string> modules_of(const Body& body) {
  std::vector<std::string> modules;
  std::set<std::string_view> seen;
  for (const BodyCall& call : body.calls) {
    if (!call.module.empty() && seen.insert(call.module).second) modules.push_back(call.module);
  }
  return modules;
}

std::string constraint_summary(const ConstraintViolation& violation) {
  const std::string size = violation.input.empty() ? violation.symbol
                           : violation.dimension < 0
                               ? violation.input
                               : fmt::format("{}.size({})", violation.input, violation.dimension);
  return fmt::format("{} is {} by the guard {}", size, to_string(violation.kind), violation.guard);
}

std::vector<std::string> assumptions(const Report& report) {
  std::vector<std::string> without_rule;
  for (const OperatorCounts& counts : report.cache.by_operator) {
    if (counts.bypasses(BypassReason::no_rule) > 0) without_rule.push_back(counts.op);
  }
  std::vector<std::string> lines;
  const auto add = [&](std::string_view what, const std::vector<std::string>& operators) {
    if (!operators.empty())
      lines.push_back(fmt::format("{}: {}", what, fmt::join(operators, ", ")));
  };
  add("No rule, so recorded results were used", without_rule);
  add("Shared because declared pure", report.analysis.declared_pure);
  add("Shared because their schemas were supplied", report.analysis.trusted_schemas);
  return lines;
}

}  // namespace refold::tools
