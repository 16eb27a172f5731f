// A module whose name ends in a number is a member of a list: `layers.3`, `block2`. Lists nest, so
// one level must be chosen. Members that all differ, and consist of lists themselves, are stages,
// and their members are the layers.
#include "explain/layers.h"

#include <algorithm>
#include <map>
#include <set>

#include "refold/graph/plan.h"

namespace refold::detail {
namespace {

constexpr uint32_t shortest_layer = 4;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// The shortest prefix beyond `from` that ends a component with a number.
std::string_view member_of(std::string_view module, size_t from) {
  for (size_t end = from + 1; end <= module.size(); ++end) {
    if (is_digit(module[end - 1]) && (end == module.size() || module[end] == '.'))
      return module.substr(0, end);
  }
  return {};
}

std::string without_numbers(std::string_view label) {
  std::string pattern;
  for (size_t at = 0; at <= label.size(); ++at) {
    if ((at == label.size() || label[at] == '.') && at > 0 && is_digit(label[at - 1])) {
      while (!pattern.empty() && is_digit(pattern.back())) pattern.pop_back();
      pattern += '*';
    }
    if (at < label.size()) pattern += label[at];
  }
  return pattern;
}

// The first label, with a star for each component in which the others differ.
std::string common_name(const std::vector<Block>& blocks) {
  const std::string& first = blocks.front().label;
  size_t same = first.size();
  for (const Block& block : blocks) {
    same = std::min<size_t>(same, std::ranges::mismatch(first, block.label).in1 - first.begin());
  }
  const size_t dot = same == 0 ? std::string::npos : first.rfind('.', same - 1);
  const size_t kept = dot == std::string::npos ? 0 : dot + 1;
  return first.substr(0, kept) + without_numbers(std::string_view(first).substr(kept));
}

uint64_t nodes_in(const std::vector<Block>& blocks) {
  uint64_t total = 0;
  for (const Block& block : blocks) total += block.length();
  return total;
}

bool has_two_of_a_length(const std::vector<Block>& blocks) {
  std::vector<uint32_t> lengths;
  for (const Block& block : blocks) {
    if (block.length() >= shortest_layer) lengths.push_back(block.length());
  }
  std::ranges::sort(lengths);
  const auto are_close = [](uint64_t shorter, uint64_t longer) { return 2 * shorter > longer; };
  return 2 * lengths.size() > blocks.size() &&
         std::ranges::adjacent_find(lengths, are_close) != lengths.end();
}

class LayerFinder {
 public:
  LayerFinder(std::span<const std::string_view> modules, const BlockShape& shape)
      : modules_(modules), shape_(shape) {}

  std::vector<BlockList> within(const std::vector<Block>& parents, int depth) const {
    constexpr int deepest = 16;
    std::vector<BlockList> found;
    for (auto& [pattern, blocks] : members(parents)) {
      const bool are_alike = has_two_of_a_length(blocks);
      std::vector<BlockList> inner;
      if (depth < deepest && (!are_alike || all_differ(blocks))) inner = within(blocks, depth + 1);
      uint64_t covered = 0;
      for (const BlockList& list : inner) covered += nodes_in(list.blocks);
      if (are_alike && 2 * covered < nodes_in(blocks)) {
        found.push_back({common_name(blocks), std::move(blocks)});
      } else {
        std::ranges::move(inner, std::back_inserter(found));
      }
    }
    return found;
  }

 private:
  // A node without a module, such as one that opens a scope, does not end a member.
  std::map<std::string, std::vector<Block>> members(const std::vector<Block>& parents) const {
    std::map<std::string, std::vector<Block>> lists;
    for (const Block& parent : parents) {
      Block* open = nullptr;
      for (uint32_t at = parent.begin; at < parent.end; ++at) {
        if (modules_[at].empty()) continue;
        const std::string_view member = member_of(modules_[at], parent.label.size());
        if (member.empty()) {
          open = nullptr;
        } else if (open != nullptr && member == open->label) {
          open->end = at + 1;
        } else {
          open =
              &lists[without_numbers(member)].emplace_back(Block{at, at + 1, std::string(member)});
        }
      }
    }
    return lists;
  }

  bool all_differ(const std::vector<Block>& blocks) const {
    std::set<uint64_t> seen;
    return std::ranges::all_of(
        blocks, [&](const Block& block) { return seen.insert(shape_(block)).second; });
  }

  std::span<const std::string_view> modules_;
  const BlockShape& shape_;
};

}  // namespace

std::vector<BlockList> find_layers(std::span<const std::string_view> modules,
                                   const BlockShape& shape) {
  std::vector<BlockList> lists =
      LayerFinder(modules, shape).within({{0, static_cast<uint32_t>(modules.size())}}, 0);
  std::ranges::sort(lists, {}, [](const BlockList& list) { return list.blocks[0].begin; });
  return lists;
}

std::vector<std::string_view> modules_of(const Graph& graph) {
  std::vector<std::string_view> modules;
  modules.reserve(graph.nodes().size());
  for (const Node& node : graph.nodes())
    modules.push_back(node.location != nullptr ? node.location->module : "");
  return modules;
}

std::vector<Layer> in_order(std::span<const BlockList> lists) {
  std::vector<Layer> layers;
  for (const BlockList& list : lists) {
    for (const Block& block : list.blocks)
      layers.push_back({block.begin, block.length(), block.label});
  }
  std::ranges::sort(layers, {}, &Layer::first_node);
  return layers;
}

Analysis unplanned(std::span<const std::string_view> modules) {
  Analysis analysis{.nodes = modules.size(),
                    .nodes_left = modules.size(),
                    .nodes_inlined = modules.size(),
                    .layers = in_order(find_layers(modules))};
  if (!modules.empty()) analysis.segments.push_back({0, modules.size()});
  return analysis;
}

}  // namespace refold::detail
