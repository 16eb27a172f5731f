// The copies are grouped by their exact encoding. Where that leaves some out, the pieces around the
// first difference are tried for all of them, and whichever saves more is kept.
#include "regions/confirm.h"

namespace refold::detail {
namespace {

constexpr int max_shrinks = 24;
constexpr int max_splits_by_wiring = 6;

}  // namespace

int64_t Confirmed::saving(const Weights& weights) const {
  int64_t total = 0;
  for (const Copies& family : families) total += weights.saving(family);
  return total;
}

void Confirmed::add(Confirmed other) {
  std::ranges::move(other.families, std::back_inserter(families));
  std::ranges::move(other.kept_out, std::back_inserter(kept_out));
}

Confirmed Confirmer::confirm(const Copies& copies, int depth) {
  if (nodes_.weights.of(copies) < options_.min_nodes || saving(copies) <= 0 || depth > max_shrinks)
    return {};
  budget_ -= std::ssize(copies.starts) * copies.length;
  WordTable encodings;
  std::vector<EqualCopies> groups;
  for (const uint32_t start : copies.starts) {
    nodes_.encoder.interval(start, start + copies.length, encoding_);
    const uint32_t number = encodings.intern(encoding_.words);
    if (number == groups.size()) groups.push_back({{copies.length}});
    groups[number].starts.push_back(start);
    groups[number].operands.push_back(encoding_.inputs);
  }
  if (groups.size() == 1) return confirm_equal(std::move(groups[0]), depth);

  std::ranges::stable_sort(groups, std::greater(),
                           [](const EqualCopies& group) { return group.starts.size(); });
  const uint32_t odd_node =
      first_differing_node(groups[0].starts[0], groups[1].starts[0], copies.length);
  // Sharing the odd copies must pay for one more call and one more node in each of the others.
  const int64_t most_to_gain = saving(copies) - 2 * std::ssize(copies.starts) + 1;
  Confirmed apart;
  for (EqualCopies& group : groups) apart.add(confirm_equal(std::move(group), depth));
  const bool is_at_an_end = odd_node == 0 || odd_node + 1 == copies.length;
  if (depth >= max_splits_by_wiring || budget_ <= 0 ||
      (!is_at_an_end && apart.saving(nodes_.weights) >= most_to_gain))
    return apart;
  Confirmed in_pieces = confirm_around(copies, {&odd_node, 1}, depth);
  return in_pieces.saving(nodes_.weights) > apart.saving(nodes_.weights) ? in_pieces : apart;
}

uint32_t Confirmer::first_differing_node(uint32_t a, uint32_t b, uint32_t length) {
  Encoding first{.fields = std::vector<Field>()};
  nodes_.encoder.interval(a, a + length, first);
  nodes_.encoder.interval(b, b + length, encoding_);
  const auto at = static_cast<size_t>(std::ranges::mismatch(first.words, encoding_.words).in1 -
                                      first.words.begin());
  return index((*first.fields)[std::min(at, first.words.size() - 1)].node) - a;
}

Confirmed Confirmer::confirm_around(const Copies& copies, std::span<const uint32_t> left_out,
                                    int depth) {
  Confirmed confirmed;
  uint32_t begin = 0;
  for (size_t at = 0; at <= left_out.size(); ++at) {
    const uint32_t end = at < left_out.size() ? left_out[at] : copies.length;
    if (nodes_.weights.of(copies.starts[0] + begin, end - begin) >= options_.min_nodes) {
      Copies piece{end - begin, copies.starts};
      for (uint32_t& start : piece.starts) start += begin;
      confirmed.add(confirm(piece, depth + 1));
    }
    begin = end + 1;
  }
  return confirmed;
}

// A body has one parent, so a call moves into a new body only if all the calls of its body do.
std::vector<uint32_t> Confirmer::unfit_calls(const Copies& copies) const {
  std::map<GraphId, std::vector<uint32_t>> offsets;
  for (uint32_t offset = 0; offset < copies.length && !nodes_.calls.empty(); ++offset) {
    const Node& node = nodes_.graph.nodes()[copies.starts[0] + offset];
    if (is_call(node)) offsets[nodes_.graph.operands(node)[0].graph()].push_back(offset);
  }
  std::vector<uint32_t> unfit;
  for (const auto& [body, its_calls] : offsets) {
    if (options_.may_nest(body) && its_calls.size() * copies.starts.size() == nodes_.calls.at(body))
      continue;
    unfit.insert(unfit.end(), its_calls.begin(), its_calls.end());
  }
  std::ranges::sort(unfit);
  return unfit;
}

bool Confirmer::is_only_calls(const Copies& copies) const {
  return std::ranges::all_of(nodes_.graph.nodes().subspan(copies.starts[0], copies.length),
                             is_call);
}

Confirmed Confirmer::confirm_equal(EqualCopies copies, int depth) {
  if (saving(copies) <= 0 || is_only_calls(copies)) return {};
  Confirmed confirmed;
  const auto keeps_enough = [&](std::optional<Objection> (Safety::*remove)(EqualCopies&) const) {
    const Copies all = static_cast<const Copies&>(copies);
    if (const auto objection = (safety_.*remove)(copies))
      confirmed.kept_out.push_back({*objection, all});
    return saving(copies) > 0;
  };
  if (!keeps_enough(&Safety::remove_sealed_copies)) return confirmed;

  if (const std::vector<Objection> objections = safety_.objections(copies); !objections.empty()) {
    std::vector<uint32_t> offsets(objections.size());
    std::ranges::transform(objections, offsets.begin(), &Objection::offset);
    if (objections[0].reason != RefusalReason::no_results)
      confirmed.add(confirm_around(copies, offsets, depth));
    // A few show the cause; a repeat that has thousands would take memory for each copy of each.
    size_t reports_left = 32;
    for (const Objection& objection : objections) {
      if (!objection.is_reported) continue;
      confirmed.kept_out.push_back({objection, static_cast<const Copies&>(copies)});
      if (--reports_left == 0) break;
    }
    return confirmed;
  }
  if (!safety_.has_tensor_operand(copies) || !keeps_enough(&Safety::remove_unsafe_calls))
    return confirmed;
  if (const std::vector<uint32_t> unfit = unfit_calls(copies); !unfit.empty()) {
    confirmed.add(confirm_around(copies, unfit, depth));
  } else {
    confirmed.families.push_back({copies.length, std::move(copies.starts)});
  }
  return confirmed;
}

}  // namespace refold::detail
