// The nodes between two layers are a step of the loop around them, and the steps are compared with
// the most common one. Before the first layer and after the last, nodes count as a step if they
// have its operators and source lines. A module outside the lists is compared with the layer that
// it resembles.
#include "explain/around_layers.h"

#include <fmt/format.h>

#include <cmath>

#include "explain/block_pair.h"

namespace refold::detail {
namespace {

constexpr uint32_t shortest_module = 6;
constexpr size_t most_layers_tried = 8;
constexpr size_t most_steps_explained = 1024;

bool is_free(const std::vector<bool>& is_taken, int64_t begin, uint32_t length) {
  return begin >= 0 && begin + length <= std::ssize(is_taken) &&
         std::none_of(is_taken.begin() + begin, is_taken.begin() + begin + length, std::identity());
}

bool has_code_of(const NodeSequence& nodes, const Block& model, uint32_t begin) {
  const auto code = [](const Node& node) {
    return std::pair(operator_family(node), node.location != nullptr ? node.location->source : "");
  };
  const std::span<const Node> all = nodes.graph.nodes();
  return std::ranges::equal(all.subspan(model.begin, model.length()),
                            all.subspan(begin, model.length()), {}, code, code);
}

std::span<const uint32_t> tokens_of(const NodeSequence& nodes, const Block& block) {
  return std::span(nodes.tokens).subspan(block.begin, block.length());
}

// Blocks with equal tokens, the most common first.
std::vector<std::vector<Block>> by_tokens(const NodeSequence& nodes,
                                          std::span<const Block> blocks) {
  std::vector<std::vector<Block>> variants;
  std::map<std::vector<uint32_t>, size_t> numbers;
  for (const Block& block : blocks) {
    const std::span<const uint32_t> tokens = tokens_of(nodes, block);
    const auto [entry, is_new] =
        numbers.try_emplace({tokens.begin(), tokens.end()}, variants.size());
    if (is_new) variants.emplace_back();
    variants[entry->second].push_back(block);
  }
  std::ranges::stable_sort(variants, std::greater(), &std::vector<Block>::size);
  return variants;
}

void add_causes(NodeSequence& nodes, const Block& usual, const Block& odd,
                const std::vector<Cause>& causes, uint64_t cost, Explanations& out) {
  for (const Cause& cause : causes) {
    const std::string key = fmt::format("around {} {} {}", cause.left,
                                        to_string(cause.difference.kind), cause.difference.path);
    NearMiss& miss = out.add_difference(key, cause.difference, {&usual.label, 1}, {&odd.label, 1},
                                        std::exchange(cost, 0));
    if (!miss.lines.empty()) continue;
    miss.lines = BlockPair(nodes, usual, odd).lines_around(cause);
    miss.position = out.in_root(cause.right);
  }
}

// The steps between layers that give one shape. One that lacks nodes is empty.
std::map<uint64_t, std::vector<Block>> steps_by_shape(const NodeSequence& nodes,
                                                      const BlockList& list,
                                                      const std::vector<bool>& is_taken) {
  std::map<uint64_t, std::vector<Block>> steps;
  for (size_t at = 0; at + 1 < list.blocks.size(); ++at) {
    const Block& layer = list.blocks[at];
    const std::optional<uint64_t> shape = output_shape(nodes, layer);
    if (!shape || shape != output_shape(nodes, list.blocks[at + 1])) continue;
    Block step{layer.end, layer.end, "the step after " + layer.label};
    while (!is_taken[step.end]) ++step.end;
    steps[*shape].push_back(std::move(step));
  }
  return steps;
}

void add_outer_steps(const NodeSequence& nodes, const BlockList& list,
                     const std::vector<bool>& is_taken, uint64_t shape, std::vector<Block>& steps) {
  const Block model = by_tokens(nodes, steps)[0][0];
  const auto add = [&](const Block& layer, int64_t begin, const char* place) {
    const auto start = static_cast<uint32_t>(begin);
    if (model.length() > 0 && output_shape(nodes, layer) == shape &&
        is_free(is_taken, begin, model.length()) && has_code_of(nodes, model, start))
      steps.push_back({start, start + model.length(), place + layer.label});
  };
  add(list.blocks.back(), list.blocks.back().end, "the step after ");
  add(list.blocks[0], int64_t{list.blocks[0].begin} - model.length(), "the step before ");
}

// What a step is given has its cause in a layer, and only the first step computes sizes.
std::vector<Cause> causes_in_step(NodeSequence& nodes, const Block& usual, const Block& odd) {
  BlockPair pair(nodes, usual, odd);
  std::vector<Cause> causes =
      pair.right_computes_for_others() ? pair.causes_beside_those() : pair.own_causes();
  std::erase_if(causes, [](const Cause& cause) {
    return cause.difference.kind == MismatchKind::metadata ||
           cause.difference.kind == MismatchKind::aliasing;
  });
  return causes;
}

void explain_steps(const ListContext& context, std::span<const Block> steps, Explanations& out) {
  NodeSequence& nodes = context.nodes;
  const std::vector<std::vector<Block>> variants = by_tokens(nodes, steps);
  const Block& usual = variants[0][0];
  const auto has_usual_code = [&](const Block& step) {
    return step.length() == usual.length() && has_code_of(nodes, usual, step.begin);
  };
  // Steps that only some rounds have, such as taking a feature map, keep no layers apart.
  if (usual.length() == 0 ||
      3 * std::ranges::count_if(steps, has_usual_code) < 2 * std::ssize(steps))
    return;
  double left_to_compile = 0;
  for (const Block& step : steps) left_to_compile += context.costs.of(step.begin, step.end);
  auto cost =
      static_cast<uint64_t>(std::max<int64_t>(std::llround(left_to_compile) - usual.length(), 1));
  size_t explained = 0;
  for (const std::vector<Block>& variant : std::span(variants).subspan(1)) {
    for (const Block& odd : variant) {
      if (++explained > most_steps_explained) return;
      const std::vector<Cause> causes = causes_in_step(nodes, usual, odd);
      if (!causes.empty()) add_causes(nodes, usual, odd, causes, std::exchange(cost, 0), out);
    }
  }
}

// The run of nodes in each module that has none of any list, outer ones first.
std::vector<Block> free_modules(const NodeSequence& nodes, const std::vector<bool>& is_taken) {
  const std::vector<std::string_view> modules = modules_of(nodes.graph);
  std::vector<Block> found;
  std::vector<size_t> open;
  for (uint32_t at = 0; at < nodes.size(); ++at) {
    if (modules[at].empty()) continue;
    const std::string path = std::string(modules[at]) + '.';
    while (!open.empty() && !path.starts_with(found[open.back()].label + '.')) open.pop_back();
    size_t dot = open.empty() ? 0 : found[open.back()].label.size();
    while (!is_taken[at] && (dot = path.find('.', dot + 1)) != std::string::npos) {
      open.push_back(found.size());
      found.push_back({at, at, path.substr(0, dot)});
    }
    for (const size_t module : open) found[module].end = at + 1;
  }
  // Of modules with the same nodes, the innermost has the most telling name.
  const auto extent = [](const Block& module) { return std::pair(module.begin, module.end); };
  found.erase(found.begin(),
              std::ranges::unique(found.rbegin(), found.rend(), {}, extent).begin().base());
  std::erase_if(found, [&](const Block& module) {
    return module.length() < shortest_module || !is_free(is_taken, module.begin, module.length());
  });
  return found;
}

// Returns whether the module is one of the layers' kind.
bool explain_module(const ListContext& context, const Block& module, std::span<const Block> layers,
                    Explanations& out) {
  NodeSequence& nodes = context.nodes;
  const Block* closest = nullptr;
  std::vector<Cause> fewest;
  for (const Block& layer : layers) {
    if (4 * std::abs(int64_t{layer.length()} - module.length()) > layer.length() ||
        output_shape(nodes, layer) != output_shape(nodes, module))
      continue;
    BlockPair pair(nodes, layer, module);
    if (pair.are_of_other_kinds()) continue;
    std::vector<Cause> causes =
        pair.right_computes_for_others() ? pair.causes_beside_those() : pair.own_causes();
    if (causes.empty()) return true;
    if (causes.back().difference.property == Property::size) continue;
    if (closest != nullptr && causes.size() >= fewest.size()) continue;
    closest = &layer;
    fewest = std::move(causes);
  }
  if (closest == nullptr) return false;
  // One more call of the layers' body would leave one node.
  const int64_t cost = std::llround(context.costs.of(module.begin, module.end)) - 1;
  add_causes(nodes, *closest, module, fewest, std::max<int64_t>(cost, 1), out);
  return true;
}

}  // namespace

void explain_loop(const ListContext& context, const BlockList& list,
                  const std::vector<bool>& is_taken, Explanations& out) {
  for (auto& [shape, steps] : steps_by_shape(context.nodes, list, is_taken)) {
    add_outer_steps(context.nodes, list, is_taken, shape, steps);
    explain_steps(context, steps, out);
  }
}

void explain_modules_outside(const ListContext& context, std::span<const BlockList> lists,
                             const std::vector<bool>& is_taken, Explanations& out) {
  const std::vector<Block> modules = free_modules(context.nodes, is_taken);
  if (modules.empty()) return;
  std::vector<Block> layers;
  for (const BlockList& list : lists) {
    const std::vector<std::vector<Block>> variants = by_tokens(context.nodes, list.blocks);
    for (size_t at = 0; at < std::min(variants.size(), most_layers_tried); ++at)
      layers.push_back(variants[at][0]);
  }
  uint32_t explained_until = 0;
  for (const Block& module : modules) {
    if (module.begin >= explained_until && explain_module(context, module, layers, out))
      explained_until = module.end;
  }
}

}  // namespace refold::detail
