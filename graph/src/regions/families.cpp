// A greedy cover, improved in rounds. Each looks for repeats in what is still to be compiled: the
// free nodes, and one copy of each family. The first round finds the layers. Later ones find what
// an odd copy has in common with the rest, and cut the family into pieces where that clearly pays.
//
// Families never overlap, and a round changes them only for a larger saving, so rounds end. A
// budget that is linear in the graph bounds the work, and does not depend on the clock.
#include "regions/families.h"

#include <numeric>

namespace refold::detail {
namespace {

constexpr uint32_t free_node = UINT32_MAX;
constexpr int max_rounds = 12;

class FamilyChooser {
 public:
  FamilyChooser(NodeSequence& nodes, const Safety& safety, const SearchOptions& options)
      : nodes_(nodes),
        safety_(safety),
        options_(options),
        budget_(12 * int64_t{nodes.size()} + 400'000),
        confirmer_(nodes, safety, options, budget_),
        owner_(nodes.size(), free_node) {}

  Confirmed choose() && {
    for (int round = 0; round < max_rounds && improve(round == 0);) ++round;
    std::erase_if(chosen_.families, [](const Copies& family) { return family.starts.empty(); });
    std::ranges::sort(chosen_.families, {}, [](const Copies& family) { return family.starts[0]; });
    std::erase_if(chosen_.kept_out, [&](const KeptOut& kept) {
      return std::ranges::none_of(kept.repeat.starts, [&](uint32_t start) {
        return owner_[start + kept.offset] == free_node;
      });
    });
    return std::move(chosen_);
  }

 private:
  RepeatFinder repeats_left() const {
    std::vector<uint32_t> tokens;
    std::vector<uint32_t> positions;
    for (uint32_t at = 0; at < nodes_.size();) {
      const Copies* family = owner_[at] == free_node ? nullptr : &chosen_.families[owner_[at]];
      uint32_t end = family != nullptr ? at + family->length : at;
      while (family == nullptr && end < nodes_.size() && owner_[end] == free_node) ++end;
      if (family == nullptr || family->starts[0] == at) {
        tokens.insert(tokens.end(), nodes_.tokens.begin() + at, nodes_.tokens.begin() + end);
        tokens.push_back(RepeatFinder::gap);
        positions.resize(tokens.size());
        std::iota(positions.end() - (end - at + 1), positions.end(), at);
      }
      at = end;
    }
    const Target& target = safety_.target();
    return {tokens,         positions,          nodes_.token_count,
            nodes_.weights, options_.min_nodes, {target.body_cost, target.group_weight}};
  }

  bool improve(bool is_first_round) {
    RepeatFinder finder = repeats_left();
    changed_.assign(nodes_.size(), false);
    bool has_improved = false;
    while (std::optional<Repeat> repeat = finder.next(changed_, budget_)) {
      align_to_fewest_crossings(nodes_, safety_, *repeat);
      has_improved = try_sharing(*repeat, is_first_round) || has_improved;
    }
    return has_improved;
  }

  int64_t best_saving(const Copies& copies) const {
    return nodes_.weights.of(copies) >= options_.min_nodes
               ? std::max<int64_t>(nodes_.weights.saving(copies), 0)
               : 0;
  }

  static Copies piece_of(const Copies& family, uint32_t begin, uint32_t end) {
    Copies piece{end - begin, family.starts};
    for (uint32_t& start : piece.starts) start += begin;
    return piece;
  }

  static Copies inner_copies(const Copies& family, std::vector<uint32_t> offsets, uint32_t length) {
    for (uint32_t& offset : offsets) offset += family.starts[0];
    return {length, std::move(offsets)};
  }

  // A copy that lies in a family stands for one in each of the family's copies.
  bool try_sharing(const Copies& repeat, bool notes_refusals) {
    std::vector<Copies> pieces{{repeat.length}};
    std::map<uint32_t, std::vector<uint32_t>> offsets_by_family;
    for (const uint32_t start : repeat.starts) {
      if (owner_[start] == free_node) {
        pieces[0].starts.push_back(start);
      } else {
        offsets_by_family[owner_[start]].push_back(start -
                                                   chosen_.families[owner_[start]].starts[0]);
      }
    }
    int64_t to_beat = 0;
    for (const auto& [number, offsets] : offsets_by_family) {
      const Copies& family = chosen_.families[number];
      budget_ -= std::ssize(family.starts) * std::ssize(offsets);
      // A whole layer is easier to read and to fuse than its pieces.
      to_beat += nodes_.weights.saving(family) + std::max(options_.min_nodes, family.length / 8) +
                 safety_.target().body_cost;
      if (options_.searches_bodies)
        to_beat += best_saving(inner_copies(family, offsets, repeat.length));
      uint32_t done = 0;
      for (const uint32_t offset : offsets) {
        for (const uint32_t start : family.starts) pieces[0].starts.push_back(start + offset);
        pieces.push_back(piece_of(family, std::exchange(done, offset + repeat.length), offset));
      }
      pieces.push_back(piece_of(family, done, family.length));
    }
    int64_t at_best = 0;
    for (const Copies& piece : pieces) at_best += best_saving(piece);
    if (at_best <= to_beat) return false;

    std::ranges::sort(pieces[0].starts);
    Confirmed confirmed;
    for (const Copies& piece : pieces) confirmed.add(confirmer_.confirm(piece));
    if (notes_refusals) std::ranges::move(confirmed.kept_out, std::back_inserter(chosen_.kept_out));
    if (confirmed.saving(nodes_.weights) <= to_beat) return false;
    for (const auto& [number, offsets] : offsets_by_family)
      assign(std::exchange(chosen_.families[number], {}), free_node);
    for (Copies& family : confirmed.families) {
      assign(family, static_cast<uint32_t>(chosen_.families.size()));
      chosen_.families.push_back(std::move(family));
    }
    return true;
  }

  void assign(const Copies& copies, uint32_t owner) {
    for (const uint32_t start : copies.starts) {
      std::fill_n(owner_.begin() + start, copies.length, owner);
      std::fill_n(changed_.begin() + start, copies.length, true);
    }
  }

  NodeSequence& nodes_;
  const Safety& safety_;
  const SearchOptions& options_;
  int64_t budget_;
  Confirmer confirmer_;
  // A family that has been cut up stays here without copies.
  Confirmed chosen_;
  std::vector<uint32_t> owner_;
  // The nodes whose owner has changed in this round, so that its repeats no longer describe them.
  std::vector<bool> changed_;
};

}  // namespace

void align_to_fewest_crossings(const NodeSequence& nodes, const Safety& safety, Repeat& repeat) {
  // A few copies, spread evenly, speak for all.
  const size_t step = std::max<size_t>(repeat.starts.size() / 8, 1);
  std::pair<uint64_t, uint32_t> best{UINT64_MAX, 0};
  for (uint32_t shift = 0; shift <= repeat.slack; ++shift) {
    uint64_t crossings = 0;
    for (size_t copy = 0; copy < repeat.starts.size(); copy += step) {
      const uint32_t begin = repeat.starts[copy] + shift;
      const uint32_t end = begin + repeat.length;
      const bool splits_scope =
          !nodes.scope.empty() && (nodes.scope[begin] != 0 || nodes.scope[end] != 0);
      crossings += nodes.crossing[begin] + nodes.crossing[end] + (splits_scope ? 2 : 0);
      if (safety.is_sealed(begin) || safety.is_sealed(end)) crossings += nodes.size();
    }
    best = std::min(best, {crossings, shift});
  }
  for (uint32_t& start : repeat.starts) start += best.second;
  repeat.slack = 0;
}

Confirmed choose_families(NodeSequence& nodes, const Safety& safety, const SearchOptions& options) {
  return FamilyChooser(nodes, safety, options).choose();
}

}  // namespace refold::detail
