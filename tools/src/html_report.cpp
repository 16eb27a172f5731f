// The report as one static page. Everything from the program passes through `escaped`, and the
// page forbids scripts besides. Lists and the picture are bounded, so its size does not grow with
// the graph.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "html.h"
#include "phrases.h"
#include "refold/graph/labels.h"
#include "refold/logging/printable.h"

namespace refold::tools {
namespace html {
namespace {

constexpr size_t most_graphs = 50;

constexpr std::string_view page_start = R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --line: #8884; --soft: #8881; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; margin: 0; } h2 { font-size: 1.1rem; margin: 1.6rem 0 .5rem; }
h3 { font-size: 1rem; margin: 0 0 .4rem; } p { margin: .4rem 0; }
code { font: .9em ui-monospace, monospace; } .faint { opacity: .7; font-weight: normal; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; vertical-align: top; padding: .2rem .8rem .2rem 0; border-bottom: 1px solid var(--line); }
th, .number { white-space: nowrap; } .number { text-align: right; font-variant-numeric: tabular-nums; }
article { background: var(--soft); border-left: 4px solid #d92d20; padding: .7rem 1rem; margin: .7rem 0; }
summary { cursor: pointer; } :focus-visible { outline: 3px solid Highlight; outline-offset: 2px; }
.strip { display: flex; flex-wrap: wrap; gap: 4px; align-items: center; }
.tile { width: 1rem; height: 1.3rem; border-radius: 3px; color: #fff; text-shadow: 0 0 3px #000; font-size: .8rem; text-align: center; text-decoration: none; }
.layer { width: 2.6rem; height: 2rem; line-height: 2rem; } a.tile { box-shadow: 0 0 0 1px Canvas, 0 0 0 3px CanvasText; font-weight: bold; }
.bar { height: .8em; min-width: 1px; margin-top: .35em; border-radius: 2px; } .times td:last-child { width: 35%; }
.copies { table-layout: fixed; } .copies th { white-space: normal; } .copies td { border: 0; padding: .1rem .4rem; }
.differs { background: #f5c51855; font-weight: bold; } .differs code { font-weight: bold; }
article:has(:target) { outline: 2px solid #d92d20; } section + section, nav + section { border-top: 3px solid var(--line); margin-top: 2rem; }
.swatch { display: inline-block; width: .8em; height: .8em; margin-right: .4em; border-radius: 2px; }
</style>
)";

std::string number_cell(uint64_t number) { return "<td class=number>" + grouped(number); }

std::string left_out(size_t count, size_t most = most_rows) {
  return count <= most ? ""
                       : fmt::format("<p class=faint>and {} more; --json lists them</p>",
                                     grouped(count - most));
}

template <class Items, class Show>
std::string section(std::string_view title, const Items& items, const Show& show) {
  return items.empty()
             ? ""
             : fmt::format("<h2>{}</h2>{}{}\n", title, each(items, show), left_out(items.size()));
}

std::string bodies_table(const Analysis& analysis) {
  if (analysis.bodies.empty()) return "";
  const auto row = [&](const Body& body) {
    const std::string calls = each(
        body.calls,
        [&](const BodyCall& call) {
          return fmt::format("<li>node {} of {} {} {}", grouped(call.first_node),
                             call.parent ? code(analysis.bodies[*call.parent].id) : "the graph",
                             code(call.module), code(call.source));
        },
        100);
    const std::string modules = refold::detail::brief_labels(modules_of(body));
    return fmt::format(
        "<tr><th "
        "style='padding-left:{}em'>{}{}{}{}<td><details><summary>{}</summary><ul>{}</ul>{}</"
        "details>\n",
        body.depth - 1, swatch(body_colour(&body - analysis.bodies.data())), code(body.id),
        number_cell(body.nodes), number_cell(body.calls.size()),
        modules.empty() ? "calls" : code(modules), calls, left_out(body.calls.size(), 100));
  };
  return fmt::format(
      "<h2>Bodies</h2><table id=bodies><tr><th>Body<th class=number>Nodes<th "
      "class=number>Calls<th>Called for{}</table>{}\n",
      each(analysis.bodies, row), left_out(analysis.bodies.size()));
}

std::string card(std::string_view title, std::string_view cost, const std::string& contents) {
  return fmt::format("<article><h3>{} <span class=faint>{}</span></h3>{}</article>\n",
                     escaped(title), cost, contents);
}

std::string side_by_side(const NearMiss& miss) {
  const auto at_fault = [](const std::string& line, const MismatchSide& side) {
    return fmt::format("{}<br><mark>{}</mark> <span class=faint>{} {}</span>", code(line),
                       escaped(side.value), code(side.module), code(side.source));
  };
  const Mismatch& mismatch = miss.mismatch;
  const std::vector<ComparedLine> only{{mismatch.left.node, mismatch.right.node, true}};
  return fmt::format("<table class=copies><tr><th>{}<th>{}{}</table>",
                     escaped(refold::detail::brief_labels(miss.variants[0].copies)),
                     escaped(refold::detail::brief_labels(miss.variants[1].copies)),
                     each(miss.lines.empty() ? only : miss.lines, [&](const ComparedLine& line) {
                       return line.differs ? fmt::format("<tr class=differs><td>{}<td>{}",
                                                         at_fault(line.left, mismatch.left),
                                                         at_fault(line.right, mismatch.right))
                                           : fmt::format("<tr><td>{}<td>{}", code(line.left),
                                                         code(line.right));
                     }));
}

// A browser opens the `details` around the target of a link.
std::string near_miss_card(const NearMiss& miss, std::string_view id, bool is_open) {
  std::string contents = fmt::format("<p>{}</p>", code(both_values(miss.mismatch)));
  for (const Mismatch& other : miss.others)
    contents += fmt::format("<p>Also {}</p>", code(both_values(other)));
  if (!miss.spreads_to.empty())
    contents += fmt::format("<p>It spreads to {}.</p>", code(summarize_labels(miss.spreads_to)));
  contents += "<p>" + escaped(miss.advice) + "</p>";
  contents += fmt::format(
      "<details{}><summary>The two copies side by side</summary><div id={}>{}</div></details>",
      is_open ? " open" : "", id, side_by_side(miss));
  if (miss.variants.size() > 2) {
    contents += fmt::format("<details><summary>All {} values</summary><ul>{}</ul>{}</details>",
                            grouped(miss.variants.size()),
                            each(miss.variants,
                                 [](const Variant& variant) {
                                   return fmt::format("<li>{} in {}", code(variant.value),
                                                      code(summarize_labels(variant.copies)));
                                 }),
                            left_out(miss.variants.size()));
  }
  return card(miss.summary, price(miss.cost, miss.seconds), contents);
}

std::string refusal_card(const Refusal& refusal) {
  return card(refusal_title(refusal), price(refusal.cost, refusal.seconds),
              fmt::format("<p>{} {}</p><p>{}</p>", escaped(refusal.summary),
                          code(refusal.where.source), escaped(refusal.advice)));
}

std::string constraint_card(const ConstraintViolation& violation) {
  return fmt::format(
      "<article><h3>{}</h3><p>Added by {} {} {}</p><p>This declaration would hold: "
      "{}</p></article>\n",
      escaped(constraint_summary(violation)), code(violation.op), code(violation.module),
      code(violation.source), code(violation.declaration));
}

std::string cache_table(const CacheStats& stats) {
  if (stats.calls() == 0) return "";
  const auto row = [](const OperatorCounts& counts) {
    return fmt::format("<tr><td>{}{}{}{}<td>{}\n", code(counts.op), number_cell(counts.hits),
                       number_cell(counts.misses), number_cell(counts.bypasses()),
                       bypass_summary(counts));
  };
  return fmt::format(
      "<h2>Dispatch cache</h2><details><summary>{}{}</summary><table id=cache><tr><th>Operator<th "
      "class=number>Hits<th "
      "class=number>Misses"
      "<th class=number>Bypasses<th>Reasons{}</table>{}</details>\n",
      cache_summary(stats), stats.bypasses() == 0 ? "" : ". Bypasses: " + bypass_summary(stats),
      each(stats.by_operator, row), left_out(stats.by_operator.size()));
}

std::string time_table(const Report& report) {
  std::vector<TimedPhase> phases = report.history.phases;
  if (phases.empty()) {
    phases = {{"reading", report.load_seconds},
              {"propagating", report.propagate_seconds},
              {"folding", report.fold_seconds}};
    std::erase_if(phases, [](const TimedPhase& phase) { return phase.seconds == 0; });
  }
  const double total = total_seconds({.phases = phases});
  if (total <= 0) return "";
  const auto row = [&](const std::string& name, const std::string& note, double seconds,
                       const char* colour) {
    return fmt::format(
        "<tr><td>{} <span class=faint>{}</span><td class=number>{}<td><div class=bar "
        "style='width:{:.1f}%;background:{}'></div>\n",
        name, note, duration(seconds), std::min(100 * seconds / total, 100.0), colour);
  };
  std::vector<CompiledPart> parts = report.history.parts;
  std::ranges::stable_sort(parts, std::greater(), &CompiledPart::seconds);
  const std::vector<Body>& bodies = report.analysis.bodies;
  return fmt::format(
      "<h2>Where the time went</h2><table class=times>{}{}</table>{}\n",
      each(phases,
           [&](const TimedPhase& phase) {
             return row(escaped(phase.name), "", phase.seconds, "#888");
           }),
      each(parts,
           [&](const CompiledPart& part) {
             const auto body = std::ranges::find(bodies, part.name, &Body::id);
             return row(
                 "&emsp;" + code(part.name),
                 fmt::format("{}, {}", counted(part.nodes, "node"), to_string(part.origin)),
                 part.seconds,
                 body == bodies.end() ? unshared_colour : body_colour(body - bodies.begin()));
           }),
      left_out(parts.size()));
}

// `anchor` makes its ids unique on the page.
std::string graph_section(const Report& report, const std::string& anchor) {
  const Analysis& analysis = report.analysis;
  const auto paragraph = [](const std::string& line) { return "<p>" + escaped(line) + "</p>"; };
  std::string page = fmt::format("<section id={}><p class=faint>refold: {}</p><h1>{}</h1>\n",
                                 anchor, escaped(report.name), headline(report));
  page += section("Fell back", report.history.fallbacks, paragraph);
  page += section("Compiled again", report.history.recompiles, paragraph);
  if (report.history.is_folded && is_graph(report)) page += strip(analysis, anchor + 'm');
  page += bodies_table(analysis);
  page += section("Failed", report.failures, [](const FailedNode& failure) {
    return fmt::format("<p>{}: {}</p>", code(failure.node), escaped(failure.message));
  });
  page += section("Not shared", analysis.mismatches, [&](const NearMiss& miss) {
    const auto number = &miss - analysis.mismatches.data();
    return near_miss_card(miss, fmt::format("{}m{}", anchor, number), number == 0);
  });
  page += section("Kept in the caller for safety", analysis.refusals, refusal_card);
  page += section("Different by design, so there is nothing to do", analysis.designs,
                  [&](const Design& design) { return paragraph(design.summary); });
  page += section("Less dynamic than declared", report.constraints, constraint_card);
  page += section("Taken on trust", assumptions(report), paragraph);
  return page + time_table(report) + cache_table(report.cache) + "</section>\n";
}

std::string whole_page(std::string_view title, const std::string& contents) {
  return fmt::format("{}<title>refold: {}</title></head><body>\n{}</body></html>\n", page_start,
                     escaped(title), contents);
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string safe;
  const std::string_view start = refold::detail::first_characters(text, 2000);
  for (const char c : printable(start)) {
    const bool is_markup = c == '<' || c == '>' || c == '&' || c == '"' || c == '\'';
    safe += is_markup ? fmt::format("&#{};", int{c}) : std::string(1, c);
  }
  return start.size() < text.size() ? safe + "..." : safe;
}

std::string code(std::string_view text) {
  return text.empty() ? "" : "<code>" + escaped(text) + "</code>";
}

const char* body_colour(size_t body) {
  constexpr std::array colours = {"#3b82c4", "#2a9d8f", "#8268c9", "#6a994e",
                                  "#4cb5d6", "#5c6f99", "#9bb068", "#b08bbb"};
  return colours.at(body % colours.size());
}

std::string swatch(const char* colour) {
  return fmt::format("<span class=swatch style='background:{}'></span>", colour);
}

}  // namespace html

std::string to_html(const Report& report) {
  return html::whole_page(report.name, html::graph_section(report, "g0"));
}

std::string detail::to_html(std::span<const Report* const> reports) {
  if (reports.size() == 1) return tools::to_html(*reports[0]);
  std::vector<const Report*> shown(reports.begin(), reports.end());
  if (shown.size() > html::most_graphs) {
    std::vector<const Report*> slowest = shown;
    std::ranges::stable_sort(slowest, std::greater(),
                             [](const Report* report) { return total_seconds(report->history); });
    slowest.resize(html::most_graphs);
    std::erase_if(shown,
                  [&](const Report* report) { return std::ranges::count(slowest, report) == 0; });
  }
  std::string links;
  std::string sections;
  for (size_t at = 0; at < shown.size(); ++at) {
    links += fmt::format("<tr><td><a href='#g{}'>{}</a><td>{}<td class=number>{}", at,
                         html::escaped(shown[at]->name), headline(*shown[at]),
                         duration(total_seconds(shown[at]->history)));
    sections += html::graph_section(*shown[at], fmt::format("g{}", at));
  }
  const std::string rest =
      shown.size() == reports.size()
          ? ""
          : fmt::format("<p class=faint>and {}</p>",
                        counted(reports.size() - shown.size(), "quicker graph"));
  return html::whole_page(counted(reports.size(), "report"),
                          fmt::format("<nav><h1>{}</h1><table>{}</table>{}</nav>\n{}",
                                      headline(reports), links, rest, sections));
}

}  // namespace refold::tools
