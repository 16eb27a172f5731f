// The repeats in a sequence of tokens, best first.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

namespace refold::detail {

/// Runs of nodes, by the position of their first.
struct Copies {
  uint32_t length = 0;
  /// Ascending, and far enough apart for the runs not to overlap.
  std::vector<uint32_t> starts;
};

/// What the nodes of a graph cost to compile.
struct Weights {
  uint32_t of(uint32_t start, uint32_t length) const {
    return before.empty() ? length : before[start + length] - before[start];
  }
  /// That of one copy.
  uint32_t of(const Copies& copies) const {
    return copies.starts.empty() ? 0 : of(copies.starts[0], copies.length);
  }
  /// What one body and a call for each copy would save.
  int64_t saving(const Copies& copies) const {
    return (std::ssize(copies.starts) - 1) * of(copies) - std::ssize(copies.starts);
  }

  /// By cut, the weight of the nodes before it. Empty if each weighs one.
  std::vector<uint32_t> before;
};

struct Repeat : Copies {
  /// The copies still match when they are all moved on by up to this many nodes.
  uint32_t slack = 0;
};

/// As the fields of `Target` with these names.
struct CallCosts {
  uint32_t body_cost = 0;
  uint32_t group_weight = UINT32_MAX;
};

class RepeatFinder {
 public:
  /// A token that matches nothing.
  static constexpr uint32_t gap = UINT32_MAX;

  /// `tokens[i]` belongs to the node `positions[i]`, and is below `alphabet` unless it is a gap.
  RepeatFinder(std::span<const uint32_t> tokens, std::span<const uint32_t> positions,
               uint32_t alphabet, const Weights& weights, uint32_t min_weight,
               CallCosts costs = {});

  /// The next repeat, without the copies that touch a node which is `taken`. Empty when there are
  /// no more, or when `budget`, which counts the nodes that were looked at, has run out.
  std::optional<Repeat> next(const std::vector<bool>& taken, int64_t& budget);

 private:
  /// The suffixes from rank `first` up to `last`, which share `shared` tokens.
  struct Candidate {
    int64_t saving;
    uint32_t first;
    uint32_t last;
    uint32_t shared;
    uint32_t length;

    bool operator<(const Candidate& other) const {
      return std::tie(saving, other.length, other.first) < std::tie(other.saving, length, first);
    }
  };

  void collect(std::span<const uint32_t> text, std::span<const uint32_t> shared);
  void offer(Candidate candidate, uint32_t period);
  Repeat copies_of(const Candidate& candidate, const std::vector<bool>& taken,
                   int64_t& budget) const;

  uint32_t weight_at(uint32_t rank, uint32_t length) const {
    return length == 0 ? 0 : weights_.of(positions_[suffixes_[rank]], length);
  }

  const Weights& weights_;
  uint32_t min_weight_;
  CallCosts costs_;
  std::vector<uint32_t> positions_;
  std::vector<uint32_t> suffixes_;
  std::vector<Candidate> heap_;
};

}  // namespace refold::detail
