// The report as one static page. Everything from the program passes through `escaped`, and the
// page forbids scripts besides. Lists and the picture are bounded, so its size does not grow with
// the graph.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "phrases.h"
#include "refold/logging/printable.h"

namespace refold::tools {
namespace {

constexpr size_t most_rows = 200;
constexpr size_t picture_cells = 1200;
constexpr size_t picture_rows = 3;
constexpr const char* unshared_colour = "#d92d20";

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
svg { width: 100%; display: block; } summary { cursor: pointer; }
.swatch { display: inline-block; width: .8em; height: .8em; margin-right: .4em; border-radius: 2px; }
</style>
)";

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
std::string number_cell(uint64_t number) { return "<td class=number>" + grouped(number); }

const char* body_colour(size_t body) {
  constexpr std::array colours = {"#3b82c4", "#2a9d8f", "#8268c9", "#6a994e",
                                  "#4cb5d6", "#5c6f99", "#9bb068", "#b08bbb"};
  return colours.at(body % colours.size());
}

std::string swatch(const char* colour) {
  return fmt::format("<span class=swatch style='background:{}'></span>", colour);
}

template <class Items, class Show>
std::string each(const Items& items, const Show& show, size_t most = most_rows) {
  std::string html;
  for (size_t at = 0; at < std::min(items.size(), most); ++at) html += show(items[at]);
  return html;
}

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

// Neighbours that would be too narrow to see become one block, which is unshared if most of it is.
std::vector<Segment> visible_segments(const Analysis& analysis) {
  const uint64_t narrowest = analysis.nodes_inlined / picture_cells;
  std::vector<Segment> blocks;
  uint64_t unshared = 0;
  for (const Segment& segment : analysis.segments) {
    if (blocks.empty() || blocks.back().node_count >= narrowest) {
      blocks.push_back(segment);
      unshared = segment.body ? 0 : segment.node_count;
      continue;
    }
    Segment& block = blocks.back();
    block.node_count += segment.node_count;
    unshared += segment.body ? 0 : segment.node_count;
    block.body = 2 * unshared >= block.node_count ? std::nullopt
                 : segment.body                   ? segment.body
                                                  : block.body;
  }
  return blocks;
}

std::string picture(const Analysis& analysis) {
  if (analysis.nodes_inlined == 0) return "";
  constexpr double width = 1000;
  const size_t rows = analysis.segments.size() > 60 ? picture_rows : 1;
  const double scale =
      width * static_cast<double>(rows) / static_cast<double>(analysis.nodes_inlined);
  std::string shapes;
  for (const Segment& segment : visible_segments(analysis)) {
    const std::string title = fmt::format(
        "{}: {} from {}", segment.body ? analysis.bodies[*segment.body].id : "not shared",
        counted(segment.node_count, "node"),
        segment.module.empty() ? segment.first_name : segment.module);
    const double begin = scale * static_cast<double>(segment.first_node);
    const double end = begin + scale * static_cast<double>(segment.node_count);
    for (size_t row = 0; row < rows; ++row) {
      const double left = std::max(begin - width * static_cast<double>(row), 0.0);
      const double right = std::min(end - width * static_cast<double>(row), width);
      if (right <= left) continue;
      // What is not shared is taller, so that it stands out without colour too.
      shapes += fmt::format(
          "<rect x='{:.1f}' y='{}' width='{:.1f}' height='{}' fill='{}'><title>{}</title></rect>",
          left, row * 48 + (segment.body ? 7 : 0), std::max(right - left - 1, 1.0),
          segment.body ? 28 : 42, segment.body ? body_colour(*segment.body) : unshared_colour,
          escaped(title));
    }
  }
  return fmt::format(
      "<h2>The graph in order</h2><svg viewBox='0 0 1000 {}' role=img aria-label='The graph, "
      "coloured by body'>{}</svg>"
      "<p class=faint>Each block is a call, coloured by its body. {}Tall blocks are not "
      "shared.</p>\n",
      rows * 48 - 6, shapes, swatch(unshared_colour));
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
    const std::string modules = summarize_labels(modules_of(body));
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

std::string card(std::string_view title, uint64_t cost, const std::string& contents,
                 std::string_view advice) {
  return fmt::format(
      "<article><h3>{} <span class=faint>costs {}</span></h3>{}<p>{}</p></article>\n",
      escaped(title), counted(cost, "node"), contents, escaped(advice));
}

std::string near_miss_card(const NearMiss& miss) {
  const Mismatch& mismatch = miss.mismatch;
  const auto row = [&](const char* name, std::string MismatchSide::* field) {
    const bool is_unknown = (mismatch.left.*field).empty() && (mismatch.right.*field).empty();
    return is_unknown ? ""
                      : fmt::format("<tr><th>{}<td>{}<td>{}", name, code(mismatch.left.*field),
                                    code(mismatch.right.*field));
  };
  std::string contents =
      fmt::format("<p>{}: {}</p><table class=sides><tr><th>Copies<td>{}<td>{}{}{}{}{}</table>",
                  to_string(mismatch.kind), code(mismatch.path),
                  code(summarize_labels(miss.variants[0].copies)),
                  code(summarize_labels(miss.variants[1].copies)),
                  row("Value", &MismatchSide::value), row("Node", &MismatchSide::node),
                  row("Module", &MismatchSide::module), row("Source", &MismatchSide::source));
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
  return card(miss.summary, miss.cost, contents, miss.advice);
}

std::string refusal_card(const Refusal& refusal) {
  return card(fmt::format("{}: {}", summarize_labels(refusal.copies),
                          refusal.shrunk ? "shared in part" : "not shared"),
              refusal.cost,
              fmt::format("<p>{} {}</p>", escaped(refusal.summary), code(refusal.where.source)),
              refusal.advice);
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
      "<h2>Dispatch cache</h2><p>{}{}</p><table id=cache><tr><th>Operator<th class=number>Hits<th "
      "class=number>Misses"
      "<th class=number>Bypasses<th>Reasons{}</table>{}\n",
      cache_summary(stats), stats.bypasses() == 0 ? "" : ". Bypasses: " + bypass_summary(stats),
      each(stats.by_operator, row), left_out(stats.by_operator.size()));
}

}  // namespace

std::string to_html(const Report& report) {
  const Analysis& analysis = report.analysis;
  std::string page(page_start);
  page += fmt::format(
      "<title>refold: {0}</title></head><body>\n<p class=faint>refold: {0}</p><h1>{1}</h1>\n",
      escaped(report.name), headline(analysis));
  page += picture(analysis) + bodies_table(analysis);
  page += section("Failed", report.failures, [](const FailedNode& failure) {
    return fmt::format("<p>{}: {}</p>", code(failure.node), escaped(failure.message));
  });
  page += section("Not shared", analysis.mismatches, near_miss_card);
  page += section("Kept in the caller for safety", analysis.refusals, refusal_card);
  page += section("Less dynamic than declared", report.constraints, constraint_card);
  page += section("Taken on trust", assumptions(report),
                  [](const std::string& line) { return "<p>" + escaped(line) + "</p>"; });
  return page + cache_table(report.cache) + "</body></html>\n";
}

}  // namespace refold::tools
