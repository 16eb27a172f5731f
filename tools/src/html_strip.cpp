// The model as a strip: a tile for each layer, and for each call or run of nodes between layers.
// A tile shows the bodies that hold its nodes, in order. Their number is bounded.
#include <fmt/format.h>

#include <map>

#include "html.h"
#include "phrases.h"

namespace refold::tools::html {
namespace {

constexpr size_t most_tiles = 1200;
constexpr uint64_t bands_in_a_tile = 12;

struct Tile {
  uint64_t begin = 0;
  uint64_t end = 0;
  std::string_view label;
  bool is_layer = false;
};

// The first segment that ends after the position.
auto segment_at(const Analysis& analysis, uint64_t position) {
  return std::ranges::partition_point(analysis.segments, [&](const Segment& segment) {
    return segment.first_node + segment.node_count <= position;
  });
}

std::vector<Tile> tiles_of(const Analysis& analysis) {
  std::vector<Tile> tiles;
  uint64_t done = 0;
  const auto fill_until = [&](uint64_t end) {
    for (auto it = segment_at(analysis, done); done < end && it != analysis.segments.end(); ++it) {
      const uint64_t stop = std::min(end, it->first_node + it->node_count);
      tiles.push_back(
          {std::exchange(done, stop), stop, it->module.empty() ? it->first_name : it->module});
    }
  };
  for (const Layer& layer : analysis.layers) {
    // A node or two between layers would only clutter the strip.
    if (layer.first_node > done + layer.node_count / 8) fill_until(layer.first_node);
    tiles.push_back({done, layer.first_node + layer.node_count, layer.module, true});
    done = tiles.back().end;
  }
  fill_until(analysis.nodes_inlined);
  const size_t step = tiles.size() / most_tiles + 1;
  std::vector<Tile> joined;
  for (size_t at = 0; at < tiles.size(); at += step) {
    joined.push_back(tiles[at]);
    joined.back().end = tiles[std::min(at + step, tiles.size()) - 1].end;
  }
  return joined;
}

std::string_view last_number(std::string_view label) {
  return label.substr(label.find_last_not_of("0123456789") + 1);
}

// Its background, and the same in words.
std::pair<std::string, std::string> contents_of(const Analysis& analysis, const Tile& tile) {
  const auto length = static_cast<double>(tile.end - tile.begin);
  std::map<std::optional<size_t>, uint64_t> nodes;
  std::string bands;
  uint64_t drawn = tile.begin;
  for (auto it = segment_at(analysis, tile.begin);
       it != analysis.segments.end() && it->first_node < tile.end; ++it) {
    const uint64_t end = std::min(tile.end, it->first_node + it->node_count);
    nodes[it->body] += end - std::max(tile.begin, it->first_node);
    const bool is_thin = (end - drawn) * bands_in_a_tile < tile.end - tile.begin;
    if (is_thin && end < tile.end && (it->body || nodes[it->body] > 1)) continue;
    bands += fmt::format(",{} 0 {:.0f}%", it->body ? body_colour(*it->body) : unshared_colour,
                         100 * static_cast<double>(end - tile.begin) / length);
    drawn = end;
  }
  std::string words;
  size_t listed = 0;
  for (const auto& [body, count] : nodes) {
    if (++listed > bands_in_a_tile) break;
    words += fmt::format("{}{} {}", words.empty() ? "" : ", ", counted(count, "node"),
                         body ? "in " + analysis.bodies[*body].id : "not shared");
  }
  return {"linear-gradient(90deg" + bands + ')', words};
}

}  // namespace

std::string strip(const Analysis& analysis, std::string_view anchor) {
  if (analysis.nodes_inlined == 0) return "";
  std::map<std::string_view, size_t> odd;
  for (size_t at = 0; at < std::min(analysis.mismatches.size(), most_rows); ++at) {
    for (const Variant& variant : std::span(analysis.mismatches[at].variants).subspan(1)) {
      for (const std::string& copy : variant.copies) odd.emplace(copy, at);
    }
  }
  std::string tiles;
  for (const Tile& tile : tiles_of(analysis)) {
    const auto [background, words] = contents_of(analysis, tile);
    const std::string look =
        fmt::format("class='tile{}' style='background:{}' title='{}: {}'",
                    tile.is_layer ? " layer" : "", background, escaped(tile.label), escaped(words));
    const std::string_view text = tile.is_layer ? last_number(tile.label) : "";
    const auto mismatch = tile.is_layer ? odd.find(tile.label) : odd.end();
    tiles += mismatch == odd.end()
                 ? fmt::format("<span {}>{}</span>", look, text)
                 : fmt::format("<a href='#{}{}' {}>{}</a>", anchor, mismatch->second, look, text);
  }
  return fmt::format(
      "<h2>The model in order</h2><div class=strip>{}</div><p class=faint>{}Colours are bodies, "
      "and "
      "{}red is not shared.{}</p>\n",
      tiles, analysis.layers.empty() ? "" : "Each numbered tile is a layer. ",
      swatch(unshared_colour),
      odd.empty() || analysis.layers.empty() ? ""
                                             : " A framed layer differs, and links to its cause.");
}

}  // namespace refold::tools::html
