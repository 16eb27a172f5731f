#include "explain/operator_blocks.h"

#include "explain/explanations.h"
#include "regions/families.h"

namespace refold::detail {
namespace {

// Shorter runs of the same operators are often no copies at all.
constexpr uint32_t shortest_block = 6;
constexpr size_t most_lists = 256;

class BlockFinder {
 public:
  BlockFinder(const NodeSequence& nodes, std::span<const BlockList> layers)
      : nodes_(nodes), taken_(nodes.size()) {
    for (const BlockList& list : layers) {
      for (const Block& block : list.blocks)
        std::fill_n(taken_.begin() + block.begin, block.length(), true);
    }
  }

  std::vector<BlockList> find(const Safety& safety, uint32_t min_nodes) && {
    tsl::robin_map<uintptr_t, uint32_t> numbers;
    std::vector<uint32_t> tokens;
    std::vector<uint32_t> positions;
    for (uint32_t at = 0; at < nodes_.size(); ++at) {
      if (taken_[at] && at > 0 && taken_[at - 1]) continue;
      const auto op = std::bit_cast<uintptr_t>(nodes_.graph.nodes()[at].op) / alignof(Operator);
      tokens.push_back(taken_[at] ? RepeatFinder::gap
                                  : numbers.try_emplace(op, numbers.size()).first->second);
      positions.push_back(at);
    }
    RepeatFinder finder(tokens, positions, static_cast<uint32_t>(numbers.size()), nodes_.weights,
                        std::max(min_nodes, shortest_block));
    int64_t budget = 4 * int64_t{nodes_.size()} + 100'000;
    std::vector<BlockList> lists;
    while (lists.size() < most_lists) {
      std::optional<Repeat> repeat = finder.next(taken_, budget);
      if (!repeat) break;
      align_to_fewest_crossings(nodes_, safety, *repeat);
      lists.push_back(labelled(whole_blocks(*repeat)));
    }
    return lists;
  }

 private:
  BlockList labelled(const Copies& copies) const {
    const std::vector<std::string> labels = copy_labels(nodes_.graph, copies);
    BlockList list{"blocks like " + subject_of({labels[0]})};
    for (size_t at = 0; at < labels.size(); ++at)
      list.blocks.push_back({copies.starts[at], copies.starts[at] + copies.length, labels[at]});
    return list;
  }

  bool is_free(int64_t begin, uint32_t length) const {
    return begin >= 0 && begin + length <= nodes_.size() &&
           std::none_of(taken_.begin() + begin, taken_.begin() + begin + length, std::identity());
  }

  bool is_alike(uint32_t model, int64_t begin, uint32_t length) const {
    if (!is_free(begin, length)) return false;
    const std::span<const Node> all = nodes_.graph.nodes();
    uint32_t same = 0;
    for (uint32_t at = 0; at < length; ++at)
      same += all[model + at].op == all[begin + at].op ? 1 : 0;
    return 4 * same >= 3 * length;
  }

  // Adds the nodes between evenly spaced copies, and the neighbours that have mostly the same
  // operators.
  Copies whole_blocks(const Copies& repeat) {
    uint32_t period = UINT32_MAX;
    for (size_t copy = 1; copy < repeat.starts.size(); ++copy)
      period = std::min(period, repeat.starts[copy] - repeat.starts[copy - 1]);
    const bool fills =
        period <= repeat.length + repeat.length / 4 &&
        std::ranges::all_of(repeat.starts, [&](uint32_t start) { return is_free(start, period); });
    Copies blocks{fills ? period : repeat.length};
    const auto take = [&](int64_t start) {
      blocks.starts.push_back(static_cast<uint32_t>(start));
      std::fill_n(taken_.begin() + start, blocks.length, true);
    };
    for (const uint32_t start : repeat.starts) take(start);
    for (const uint32_t start : repeat.starts) {
      for (const int64_t step : {int64_t{blocks.length}, -int64_t{blocks.length}}) {
        for (int64_t next = start + step; is_alike(start, next, blocks.length); next += step)
          take(next);
      }
    }
    std::ranges::sort(blocks.starts);
    return blocks;
  }

  const NodeSequence& nodes_;
  std::vector<bool> taken_;
};

}  // namespace

std::vector<BlockList> find_operator_blocks(const NodeSequence& nodes, const Safety& safety,
                                            std::span<const BlockList> layers, uint32_t min_nodes) {
  return BlockFinder(nodes, layers).find(safety, min_nodes);
}

}  // namespace refold::detail
