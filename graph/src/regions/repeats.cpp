// Maximal repeats from the LCP intervals of a suffix array (Abouelhoda, Kurtz and Ohlebusch), taken
// greedily from a heap whose scores are refreshed lazily.
//
// Each range of the suffix array whose suffixes share a prefix is a candidate. Neighbours in that
// range that are `p` apart in the text mark a run of period `p`, and a copy is then one period
// long. Candidates are scored from that alone, and their copies are listed only when they reach the
// top. No shared prefix holds a gap, since each gap becomes a token of its own.
#include "regions/repeats.h"

#include <algorithm>
#include <cmath>

#include "regions/suffix_array.h"

namespace refold::detail {

RepeatFinder::RepeatFinder(std::span<const uint32_t> tokens, std::span<const uint32_t> positions,
                           uint32_t alphabet, const Weights& weights, uint32_t min_weight,
                           CallCosts costs)
    : weights_(weights), min_weight_(min_weight), costs_(costs) {
  // A token that occurs once is a gap too, and a stretch that is too short can hold no repeat.
  std::vector<uint8_t> occurrences(alphabet);
  for (const uint32_t token : tokens) {
    if (token != gap && occurrences[token] < 2) ++occurrences[token];
  }
  std::vector<uint32_t> text;
  for (size_t begin = 0, end = 0; begin < tokens.size(); begin = end + 1) {
    for (end = begin; end < tokens.size() && tokens[end] != gap && occurrences[tokens[end]] > 1;)
      ++end;
    if (end == begin || weights.of(positions[begin], end - begin) < min_weight) continue;
    text.insert(text.end(), tokens.begin() + begin, tokens.begin() + end);
    positions_.insert(positions_.end(), positions.begin() + begin, positions.begin() + end);
    text.push_back(alphabet++);
    positions_.push_back(gap);
  }
  suffixes_ = sort_suffixes(text, alphabet);
  collect(text, common_prefixes(text, suffixes_));
  std::make_heap(heap_.begin(), heap_.end());
}

void RepeatFinder::collect(std::span<const uint32_t> text, std::span<const uint32_t> shared) {
  struct Open {
    uint32_t shared;
    uint32_t first;
    uint32_t period;
    // Unless the tokens before its suffixes differ, a longer repeat holds this one.
    bool starts_here;
  };
  std::vector<Open> open{{0, 0, gap, false}};
  const auto token_before = [&](uint32_t at) { return at == 0 ? gap : text[at - 1]; };
  for (uint32_t rank = 1; rank <= text.size(); ++rank) {
    const uint32_t common =
        rank < text.size() && weight_at(rank, shared[rank]) >= min_weight_ ? shared[rank] : 0;
    Open closed{common, rank - 1, gap, false};
    while (open.back().shared > common) {
      const Open top = open.back();
      open.pop_back();
      closed = {common, top.first, std::min(top.period, closed.period),
                top.starts_here || closed.starts_here};
      if (closed.starts_here) offer({0, top.first, rank, top.shared, 0}, closed.period);
    }
    if (common == 0) continue;
    if (open.back().shared < common) open.push_back(closed);
    const auto [low, high] = std::minmax(suffixes_[rank - 1], suffixes_[rank]);
    Open& top = open.back();
    top.period = std::min({top.period, closed.period, high - low});
    top.starts_here =
        top.starts_here || closed.starts_here || token_before(low) != token_before(high);
  }
}

void RepeatFinder::offer(Candidate candidate, uint32_t period) {
  int64_t count = candidate.last - candidate.first;
  candidate.length = std::min(candidate.shared, period);
  const uint32_t weight = weight_at(candidate.first, candidate.length);
  if (weight < min_weight_) {
    // Too short to be a body: about as many periods to a body as there are calls leaves the least.
    const uint32_t ideal = std::min(
        costs_.group_weight, static_cast<uint32_t>(std::sqrt(static_cast<double>(count * weight))));
    candidate.length = (std::max(ideal, min_weight_) + weight - 1) / weight * period;
    if (candidate.length > candidate.shared) return;
    count = (count * period + candidate.shared - period) / candidate.length;
  }
  // A longer match with the same period has fewer copies, and nothing else.
  if (candidate.shared >= candidate.length + 2 * period && period < candidate.shared) return;
  candidate.saving = (count - 1) * weight_at(candidate.first, candidate.length) - count;
  if (candidate.saving > 0) heap_.push_back(candidate);
}

Repeat RepeatFinder::copies_of(const Candidate& candidate, const std::vector<bool>& taken,
                               int64_t& budget) const {
  std::vector<uint32_t> starts;
  for (uint32_t rank = candidate.first; rank < candidate.last; ++rank) {
    const uint32_t start = positions_[suffixes_[rank]];
    if (!taken[start] && !taken[start + candidate.length - 1]) starts.push_back(start);
  }
  budget -= candidate.last - candidate.first;
  std::ranges::sort(starts);
  Repeat repeat{{candidate.length},
                std::min(candidate.shared - candidate.length, candidate.length - 1)};
  for (const uint32_t start : starts) {
    if (!repeat.starts.empty() && start < repeat.starts.back() + repeat.length) continue;
    uint32_t free = 0;
    while (free < repeat.length + repeat.slack && !taken[start + free]) ++free;
    budget -= free;
    if (free < repeat.length) continue;
    repeat.slack = free - repeat.length;
    repeat.starts.push_back(start);
  }
  return repeat;
}

std::optional<Repeat> RepeatFinder::next(const std::vector<bool>& taken, int64_t& budget) {
  while (!heap_.empty() && budget > 0) {
    std::pop_heap(heap_.begin(), heap_.end());
    Candidate candidate = heap_.back();
    heap_.pop_back();
    Repeat repeat = copies_of(candidate, taken, budget);
    int64_t saving = weights_.saving(repeat);
    if (saving <= 0) continue;
    // What lies between the copies is a function too, so whole periods may be the better choice.
    const auto touch = [&](uint32_t start, uint32_t next) { return start + repeat.length == next; };
    if (std::ranges::adjacent_find(repeat.starts, touch) == repeat.starts.end()) {
      saving = std::max<int64_t>(saving - costs_.body_cost, 1);
    }
    if (heap_.empty() || saving >= std::min(candidate.saving, heap_.front().saving)) return repeat;
    candidate.saving = saving;
    heap_.push_back(candidate);
    std::push_heap(heap_.begin(), heap_.end());
  }
  return std::nullopt;
}

}  // namespace refold::detail
