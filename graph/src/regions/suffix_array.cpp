#include "regions/suffix_array.h"

#include <algorithm>
#include <numeric>

namespace refold::detail {
namespace {

constexpr uint32_t unsorted = UINT32_MAX;

// A suffix rises if it is smaller than the next. A valley is one that rises after one that does
// not. The order of all suffixes follows from that of the valleys.
class InducedSort {
 public:
  InducedSort(std::span<const uint32_t> text, uint32_t alphabet)
      : text_(text),
        size_(static_cast<uint32_t>(text.size())),
        rises_(size_),
        bucket_starts_(alphabet + 1),
        order_(size_) {
    for (uint32_t at = size_ - 1; at-- > 0;) {
      rises_[at] =
          text[at] == text[at + 1] ? rises_[at + 1] : static_cast<uint8_t>(text[at] < text[at + 1]);
    }
    for (const uint32_t symbol : text) ++bucket_starts_[symbol + 1];
    std::partial_sum(bucket_starts_.begin(), bucket_starts_.end(), bucket_starts_.begin());
  }

  std::vector<uint32_t> sort() && {
    std::vector<uint32_t> valleys;
    for (uint32_t at = 1; at < size_; ++at) {
      if (is_valley(at)) valleys.push_back(at);
    }
    induce_from(valleys);
    if (valleys.size() < 2) return std::move(order_);

    // That sorted the stretches between valleys. Their ranks are a shorter text with the same
    // order.
    std::vector<uint32_t> ranks(size_ / 2 + 1);
    uint32_t rank = 0;
    uint32_t previous = unsorted;
    for (const uint32_t at : order_) {
      if (!is_valley(at)) continue;
      if (previous != unsorted && !same_stretch(previous, at)) ++rank;
      ranks[at / 2] = rank;
      previous = at;
    }
    std::vector<uint32_t> shorter(valleys.size());
    std::ranges::transform(valleys, shorter.begin(), [&](uint32_t at) { return ranks[at / 2]; });
    std::vector<uint32_t> sorted(valleys.size());
    if (rank + 1 == valleys.size()) {
      for (uint32_t at = 0; at < shorter.size(); ++at) sorted[shorter[at]] = at;
    } else {
      sorted = sort_suffixes(shorter, rank + 1);
    }
    for (uint32_t& at : sorted) at = valleys[at];
    induce_from(sorted);
    return std::move(order_);
  }

 private:
  bool is_valley(uint32_t at) const { return at > 0 && rises_[at] != 0 && rises_[at - 1] == 0; }

  bool same_stretch(uint32_t a, uint32_t b) const {
    for (uint32_t step = 0; std::max(a, b) + step < size_ && text_[a + step] == text_[b + step];
         ++step) {
      if (step > 0 && (is_valley(a + step) || is_valley(b + step)))
        return is_valley(a + step) && is_valley(b + step);
    }
    return false;
  }

  void induce_from(std::span<const uint32_t> valleys) {
    std::ranges::fill(order_, unsorted);
    std::vector<uint32_t> next(bucket_starts_.begin() + 1, bucket_starts_.end());
    for (size_t i = valleys.size(); i-- > 0;) order_[--next[text_[valleys[i]]]] = valleys[i];
    next.assign(bucket_starts_.begin(), bucket_starts_.end() - 1);
    order_[next[text_[size_ - 1]]++] = size_ - 1;
    for (uint32_t i = 0; i < size_; ++i) {
      const uint32_t at = order_[i];
      if (at != unsorted && at > 0 && rises_[at - 1] == 0) order_[next[text_[at - 1]]++] = at - 1;
    }
    next.assign(bucket_starts_.begin() + 1, bucket_starts_.end());
    for (uint32_t i = size_; i-- > 0;) {
      const uint32_t at = order_[i];
      if (at != unsorted && at > 0 && rises_[at - 1] != 0) order_[--next[text_[at - 1]]] = at - 1;
    }
  }

  std::span<const uint32_t> text_;
  uint32_t size_;
  std::vector<uint8_t> rises_;
  std::vector<uint32_t> bucket_starts_;
  std::vector<uint32_t> order_;
};

}  // namespace

std::vector<uint32_t> sort_suffixes(std::span<const uint32_t> text, uint32_t alphabet) {
  return text.empty() ? std::vector<uint32_t>() : InducedSort(text, alphabet).sort();
}

// In text order, each suffix shares at most one symbol fewer than the one before.
std::vector<uint32_t> common_prefixes(std::span<const uint32_t> text,
                                      std::span<const uint32_t> suffixes) {
  const auto size = static_cast<uint32_t>(text.size());
  std::vector<uint32_t> by_start(size, size);
  for (uint32_t rank = 1; rank < size; ++rank) by_start[suffixes[rank]] = suffixes[rank - 1];
  for (uint32_t at = 0, shared = 0; at < size; ++at) {
    const uint32_t before = by_start[at];
    if (before == size) shared = 0;
    while (std::max(at, before) + shared < size && text[at + shared] == text[before + shared])
      ++shared;
    by_start[at] = shared;
    shared -= shared > 0 ? 1 : 0;
  }
  std::vector<uint32_t> by_rank(size);
  std::ranges::transform(suffixes, by_rank.begin(), [&](uint32_t at) { return by_start[at]; });
  return by_rank;
}

}  // namespace refold::detail
