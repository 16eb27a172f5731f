// What keeps the blocks of one graph from being one body each: differences, and refusals.
//
// Whatever cuts a block in pieces gives each piece a boundary, at which safety objects to views and
// writes that were harmless inside the block. Those objections only follow from the cut, so they
// are not reported.
#include <cmath>

#include "explain/around_layers.h"
#include "explain/block_lists.h"
#include "explain/operator_blocks.h"

namespace refold::detail {
namespace {

class GraphExplainer {
 public:
  GraphExplainer(NodeSequence& nodes, const Safety& safety, const Confirmed& chosen,
                 Explanations& out)
      : nodes_(nodes),
        safety_(safety),
        kept_out_(chosen.kept_out),
        out_(out),
        costs_(nodes.size(), chosen.families),
        refused_(nodes.size()),
        homes_(nodes.size()) {}

  std::vector<Layer> run(uint32_t min_nodes) && {
    lists_ = find_layers(modules_of(nodes_.graph), [&](const Block& it) { return shape_of(it); });
    std::vector<Layer> layers = in_order(lists_);
    named_ = lists_.size();
    for (BlockList& list : find_operator_blocks(nodes_, safety_, lists_, min_nodes)) {
      if (list.blocks.size() >= fewest_copies()) lists_.push_back(std::move(list));
    }
    for (size_t list = 0; list < lists_.size(); ++list) {
      for (const Block& block : lists_[list].blocks)
        std::fill_n(homes_.begin() + block.begin, block.length(), Home{&block, list});
    }
    first_refusals_.resize(lists_.size());
    add_refusals_of_whole_blocks();
    std::vector<bool> has_differences;
    for (size_t list = 0; list < lists_.size(); ++list) {
      ListFindings found =
          explain_list({nodes_, costs_, min_nodes, refused_, list >= named_}, lists_[list], out_);
      has_differences.push_back(found.has_differences);
      for (const KeptOut& kept : found.data_dependent) {
        if (!first_refusals_[list]) add_refusal(kept, cost_of(kept, 1));
      }
      if (found.design && (list < named_ || named_ == 0)) out_.add_design(std::move(*found.design));
    }
    explain_around_layers(min_nodes);
    for (const auto& [kept, cost] : at_cuts_) {
      if (!has_differences[home_of(*kept).list]) add_refusal(*kept, cost);
    }
    return layers;
  }

 private:
  struct Home {
    const Block* block = nullptr;
    size_t list = 0;
  };

  // Beside a model's layers, two runs with the same operators are mostly chance.
  size_t fewest_copies() const { return named_ > 0 ? 3 : 2; }

  void explain_around_layers(uint32_t min_nodes) {
    if (named_ == 0) return;
    const ListContext context{nodes_, costs_, min_nodes, refused_};
    const std::span<const BlockList> named(lists_.data(), named_);
    std::vector<bool> is_taken;
    is_taken.reserve(homes_.size());
    for (const Home& home : homes_) is_taken.push_back(home.block != nullptr);
    for (const BlockList& list : named) explain_loop(context, list, is_taken, out_);
    explain_modules_outside(context, named, is_taken, out_);
  }

  uint64_t shape_of(const Block& block) const {
    uint64_t shape = 0;
    for (const Node& node : nodes_.graph.nodes().subspan(block.begin, block.length()))
      shape = shape * 31 + (node.result_count == 0 ? 1 : example_shape(nodes_, node.result()));
    return shape;
  }

  const Home& home_of(const KeptOut& kept) const {
    return homes_[kept.repeat.starts[0] + kept.offset];
  }

  double cost_of(const Copies& copies) const {
    double cost = 0;
    for (const uint32_t start : copies.starts) cost += costs_.of(start, start + copies.length);
    return cost;
  }

  uint64_t cost_of(const KeptOut& kept, int64_t causes_in_repeat) const {
    const int64_t excess =
        std::llround(cost_of(kept.repeat)) - kept.repeat.length - std::ssize(kept.repeat.starts);
    return std::max<int64_t>(excess / causes_in_repeat, 1);
  }

  // Whether a call of the whole block would meet the objection too.
  bool holds_for_whole(const KeptOut& kept, uint32_t position, const Block& block) const {
    using enum RefusalReason;
    const Node& node = nodes_.graph.nodes()[position];
    switch (kept.reason) {
      case writes_input:
        return std::ranges::any_of(nodes_.facts.written(NodeId{position}), [&](StorageId written) {
          const uint32_t storage = nodes_.encoder.storage(written);
          return storage == RegionEncoder::no_storage ||
                 nodes_.storage_defined_by[storage] <= block.begin;
        });
      case result_aliases_input:
      case results_alias:
      case storage_offset:
      case partial_gradient:
      case unsupported_value:
      case no_results:
        for (uint32_t result = 0; result < node.result_count; ++result) {
          if (nodes_.is_used_from(node.result(result), block.end)) return true;
        }
        return false;
      case later_write: return false;
      default: return true;
    }
  }

  bool holds_for_whole(const KeptOut& kept) const {
    return std::ranges::any_of(kept.repeat.starts, [&](uint32_t start) {
      const Block* block = homes_[start + kept.offset].block;
      return block != nullptr && holds_for_whole(kept, start + kept.offset, *block);
    });
  }

  void add_refusals_of_whole_blocks() {
    std::map<std::pair<uint32_t, uint32_t>, int64_t> causes;
    for (const KeptOut& kept : kept_out_) ++causes[{kept.repeat.starts[0], kept.repeat.length}];
    std::vector<bool> is_reported(nodes_.size());
    for (const KeptOut& kept : kept_out_) {
      if (is_reported[kept.repeat.starts[0] + kept.offset]) continue;
      for (const uint32_t start : kept.repeat.starts) is_reported[start + kept.offset] = true;
      const uint64_t cost = cost_of(kept, causes[{kept.repeat.starts[0], kept.repeat.length}]);
      const Home& home = home_of(kept);
      const bool is_in_layer = home.block != nullptr && home.list < named_;
      // An unknown operator is worth a word anywhere, since one declaration mends it.
      const bool is_chance = !is_in_layer && kept.repeat.starts.size() < fewest_copies();
      if (is_chance && kept.reason != RefusalReason::unknown_operator) continue;
      if (home.block == nullptr) {
        add_refusal(kept, cost);
      } else if (holds_for_whole(kept)) {
        const size_t number = add_refusal(kept, cost);
        if (!first_refusals_[home.list]) first_refusals_[home.list] = number;
      } else {
        at_cuts_.emplace_back(&kept, cost);
      }
    }
    std::erase_if(at_cuts_, [&](const auto& entry) {
      const std::optional<size_t> cause = first_refusals_[home_of(*entry.first).list];
      if (cause) charge(*cause, *entry.first, entry.second);
      return cause.has_value();
    });
  }

  void charge(size_t refusal, const KeptOut& kept, uint64_t cost) {
    out_.refusal(refusal).cost += cost;
    for (const uint32_t start : kept.repeat.starts) {
      refused_[start + kept.offset] +=
          static_cast<double>(cost) / static_cast<double>(kept.repeat.starts.size());
    }
  }

  size_t add_refusal(const KeptOut& kept, uint64_t cost) {
    const size_t number =
        out_.add_refusal(nodes_, safety_.target(), kept.reason,
                         NodeId{kept.cause.value_or(kept.repeat.starts[0] + kept.offset)});
    charge(number, kept, cost);
    Refusal& refusal = out_.refusal(number);
    refusal.shrunk = refusal.shrunk || std::llround(cost_of(kept.repeat)) <
                                           std::ssize(kept.repeat.starts) * kept.repeat.length;
    const std::vector<std::string> labels = copy_labels(nodes_.graph, kept.repeat);
    for (size_t copy = 0; copy < labels.size(); ++copy) {
      const Block* block = homes_[kept.repeat.starts[copy] + kept.offset].block;
      refusal.copies.push_back(block != nullptr ? block->label : labels[copy]);
    }
    return number;
  }

  NodeSequence& nodes_;
  const Safety& safety_;
  std::span<const KeptOut> kept_out_;
  Explanations& out_;
  NodeCosts costs_;
  std::vector<double> refused_;
  std::vector<BlockList> lists_;
  // The lists of layers come first.
  size_t named_ = 0;
  // By node.
  std::vector<Home> homes_;
  // By list, the first refusal that holds for its whole blocks.
  std::vector<std::optional<size_t>> first_refusals_;
  // The objections that may only follow from a cut, with their costs.
  std::vector<std::pair<const KeptOut*, uint64_t>> at_cuts_;
};

}  // namespace

std::vector<Layer> explain_graph(NodeSequence& nodes, const Safety& safety, const Confirmed& chosen,
                                 uint32_t min_nodes, Explanations& out) {
  return GraphExplainer(nodes, safety, chosen, out).run(min_nodes);
}

}  // namespace refold::detail
