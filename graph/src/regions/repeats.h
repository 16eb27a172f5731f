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

  /// The nodes that one body and a call for each copy would save.
  int64_t saving() const { return (std::ssize(starts) - 1) * length - std::ssize(starts); }
};

struct Repeat : Copies {
  /// The copies still match when they are all moved on by up to this many nodes.
  uint32_t slack = 0;
};

class RepeatFinder {
 public:
  /// A token that matches nothing.
  static constexpr uint32_t gap = UINT32_MAX;

  /// `tokens[i]` belongs to the node `positions[i]`, and is below `alphabet` unless it is a gap.
  RepeatFinder(std::span<const uint32_t> tokens, std::span<const uint32_t> positions,
               uint32_t alphabet, uint32_t min_length);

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

  uint32_t min_length_;
  std::vector<uint32_t> positions_;
  std::vector<uint32_t> suffixes_;
  std::vector<Candidate> heap_;
};

}  // namespace refold::detail
