#include "text_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "phrases.h"
#include "refold/graph/labels.h"
#include "refold/logging/printable.h"

namespace refold::tools {
namespace {

using Tone = TextPage::Tone;

std::string beside(std::string_view source) {
  return source.empty() ? "" : fmt::format("   {}", source);
}

void add_bodies(TextPage& page, const Analysis& analysis) {
  if (analysis.bodies.empty()) return;
  page.line();
  size_t id_width = 0;
  size_t size_width = 0;
  const auto size_of = [](const Body& body) {
    return fmt::format("{} x {}", counted(body.nodes, "node"), counted(body.calls.size(), "call"));
  };
  for (const Body& body : analysis.bodies) {
    id_width = std::clamp<size_t>(body.id.size() + 2 * (body.depth - 1), id_width, 40);
    size_width = std::max(size_width, size_of(body).size());
  }
  page.list(analysis.bodies, 20, [&](const Body& body) {
    const std::string modules = page.labels(modules_of(body));
    page.add(fmt::format("  {:{}}", std::string(2 * (body.depth - 1), ' ') + body.id, id_width),
             Tone::good);
    page.line(modules.empty() ? "   " + size_of(body)
                              : fmt::format("   {:{}}   {}", size_of(body), size_width, modules));
  });
}

void add_near_miss(TextPage& page, const NearMiss& miss) {
  const Mismatch& mismatch = miss.mismatch;
  page.add("  " + miss.summary, Tone::warning).line(" (" + price(miss.cost, miss.seconds) + ')');
  if (miss.variants.size() == 2) {
    page.add(fmt::format("    {}: {} here, {} there", mismatch.path,
                         page.shortened(mismatch.right.value),
                         page.shortened(mismatch.left.value)));
    page.line(beside(mismatch.right.source), Tone::faint);
  } else {
    page.add(fmt::format("    {} has {} values", mismatch.path, grouped(miss.variants.size())))
        .line(beside(mismatch.right.source), Tone::faint);
    page.list(miss.variants, 8, [&](const Variant& variant) {
      page.line(fmt::format("      {} in {}", page.shortened(variant.value),
                            page.labels(variant.copies)));
    });
  }
  for (const Mismatch& other : miss.others)
    page.add("    also " + page.shortened(both_values(other)))
        .line(beside(other.right.source), Tone::faint);
  if (!miss.spreads_to.empty())
    page.line("    It spreads to " + page.labels(miss.spreads_to) + '.');
  page.line("    " + miss.advice);
}

void add_refusal(TextPage& page, const Refusal& refusal) {
  page.add("  " + refusal_title(refusal), Tone::warning);
  page.line(" (" + price(refusal.cost, refusal.seconds) + ')');
  page.add("    " + refusal.summary).line(beside(refusal.where.source), Tone::faint);
  page.line("    " + refusal.advice);
}

void add_constraint(TextPage& page, const ConstraintViolation& violation) {
  page.line("  " + constraint_summary(violation), Tone::warning);
  page.add(fmt::format("    added by {}{}", violation.op,
                       violation.module.empty() ? "" : " in " + violation.module));
  page.line(beside(violation.source), Tone::faint);
  page.line("    This declaration would hold: " + violation.declaration);
}

void add_times(TextPage& page, const History& history) {
  if (history.phases.empty()) return;
  std::string phases;
  for (const TimedPhase& phase : history.phases)
    phases +=
        fmt::format("{}{} {}", phases.empty() ? "" : ", ", phase.name, duration(phase.seconds));
  page.line();
  page.line("Time: " + phases);
  std::vector<CompiledPart> parts = history.parts;
  std::ranges::stable_sort(parts, std::greater(), &CompiledPart::seconds);
  page.list(parts, 8, [&](const CompiledPart& part) {
    const bool is_new = part.origin != PartOrigin::earlier_graph;
    page.add(fmt::format("  {:>8} {:>12}   {}", is_new ? duration(part.seconds) : "",
                         is_new ? counted(part.nodes, "node") : "", part.name));
    page.line(part.origin == PartOrigin::compiled
                  ? ""
                  : fmt::format("   from {} {}", is_new ? "the" : "an", to_string(part.origin)),
              Tone::faint);
  });
}

void add_lines(TextPage& page, std::string_view title, const std::vector<std::string>& lines) {
  if (!lines.empty()) page.section(title);
  page.list(lines, 10, [&](const std::string& line) { page.line("  " + line); });
}

}  // namespace

std::string TextPage::labels(const std::vector<std::string>& all) const {
  return style_.lists_all ? summarize_labels(all) : refold::detail::brief_labels(all);
}

TextPage& TextPage::add(std::string_view text, Tone tone) {
  constexpr std::array codes = {"", "1", "2", "32", "33"};
  const bool is_coloured = style_.colour && tone != Tone::plain && !text.empty();
  text_ += is_coloured ? fmt::format("\x1b[{}m{}\x1b[0m", codes.at(static_cast<size_t>(tone)),
                                     printable(text))
                       : printable(text);
  return *this;
}

void TextPage::line(std::string_view text, Tone tone) { add(text, tone).text_ += '\n'; }

void TextPage::section(std::string_view title) {
  line();
  line(title, Tone::strong);
}

std::string TextPage::shortened(const std::string& text) const {
  const std::string_view start = refold::detail::first_characters(text, 160);
  return style_.lists_all || start.size() == text.size() ? text : std::string(start) + "...";
}

void add_failures(TextPage& page, std::span<const FailedNode> failures) {
  if (failures.empty()) return;
  std::vector<FailedNode> causes;
  std::ranges::copy_if(failures, std::back_inserter(causes), [](const FailedNode& failure) {
    return failure.kind != FailureKind::upstream;
  });
  page.section("Failed:");
  page.list(causes, 10, [&](const FailedNode& failure) {
    page.add("  " + failure.node, Tone::warning).line(": " + failure.message);
  });
  if (const size_t followers = failures.size() - causes.size(); followers > 0) {
    page.line(fmt::format("  and {} that {} on them", counted(followers, "node"),
                          followers == 1 ? "depends" : "depend"));
  }
}

void add_cache_summary(TextPage& page, const CacheStats& stats) {
  if (stats.calls() == 0) return;
  page.line();
  page.line("Dispatch cache: " + cache_summary(stats));
  if (stats.bypasses() > 0) page.line("  bypasses: " + bypass_summary(stats));
}

std::string to_text(const Report& report, TextStyle style) {
  const Analysis& analysis = report.analysis;
  TextPage page(style);
  page.line(fmt::format("{}: {}", report.name, headline(report)), Tone::strong);
  add_bodies(page, analysis);
  add_lines(page, "Fell back:", report.history.fallbacks);
  add_lines(page, "Compiled again:", report.history.recompiles);
  add_failures(page, report.failures);
  if (!analysis.mismatches.empty()) page.section("Not shared:");
  page.list(analysis.mismatches, 5, [&](const NearMiss& miss) { add_near_miss(page, miss); });
  if (!analysis.refusals.empty()) page.section("Kept in the caller for safety:");
  page.list(analysis.refusals, 5, [&](const Refusal& refusal) { add_refusal(page, refusal); });
  if (!analysis.designs.empty()) page.section("Different by design, so there is nothing to do:");
  page.list(analysis.designs, 5, [&](const Design& design) { page.line("  " + design.summary); });
  if (!report.constraints.empty()) page.section("Less dynamic than declared:");
  page.list(report.constraints, 5,
            [&](const ConstraintViolation& violation) { add_constraint(page, violation); });
  add_lines(page, "Taken on trust:", assumptions(report));
  add_times(page, report.history);
  add_cache_summary(page, report.cache);
  page.list(report.bypass_sites, 5, [&](const BypassSite& site) {
    page.line(fmt::format("  {} x {} at {}: {}", site.calls, site.op, site.source,
                          to_string(site.reason)));
  });
  if (!report.output.empty()) page.section("Wrote " + report.output);
  return std::move(page).text();
}

std::string detail::to_text(std::span<const Report* const> reports) {
  constexpr size_t most_quiet_graphs = 8;
  if (reports.size() == 1) return tools::to_text(*reports[0]);
  std::string text = headline(reports) + '\n';
  size_t quiet_count = 0;
  bool follows_quiet = false;
  for (const Report* report : reports) {
    TextPage page({});
    const History& history = report->history;
    const Analysis& analysis = report->analysis;
    std::string title = fmt::format("{}: {}", report->name, headline(*report));
    if (is_graph(*report)) title += ", in " + duration(total_seconds(history));
    if (history.fallbacks.empty() && history.recompiles.empty() && analysis.mismatches.empty() &&
        analysis.refusals.empty() && analysis.designs.empty()) {
      if (analysis.nodes > 0 && ++quiet_count <= most_quiet_graphs)
        text += (std::exchange(follows_quiet, true) ? "" : "\n") + printable(title) + '\n';
      continue;
    }
    follows_quiet = false;
    page.section(title);
    for (const std::string& reason : history.fallbacks) page.line("  fell back: " + reason);
    for (const std::string& reason : history.recompiles) page.line("  compiled again: " + reason);
    if (!analysis.mismatches.empty()) add_near_miss(page, analysis.mismatches[0]);
    if (!analysis.refusals.empty()) add_refusal(page, analysis.refusals[0]);
    const size_t others = std::max<size_t>(analysis.mismatches.size(), 1) +
                          std::max<size_t>(analysis.refusals.size(), 1) - 2;
    if (others > 0)
      page.line(fmt::format("  and {} in its own report", counted(others, "smaller cause")));
    for (const Design& design : analysis.designs) page.line("  by design: " + design.summary);
    text += std::move(page).text();
  }
  if (quiet_count > most_quiet_graphs)
    text += fmt::format("\nand {} with nothing to explain\n",
                        counted(quiet_count - most_quiet_graphs, "more graph"));
  return text;
}

}  // namespace refold::tools
