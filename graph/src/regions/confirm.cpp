// The copies are grouped by their exact encoding. Where that leaves some out, the pieces around the
// first difference are tried for all of them, and whichever saves more is kept.
#include "regions/confirm.h"

namespace refold::detail {
namespace {

constexpr int max_shrinks = 24;
constexpr int max_splits_by_wiring = 6;

}  // namespace

int64_t Confirmed::saving() const {
  int64_t total = 0;
  for (const Copies& family : families) total += family.saving();
  return total;
}

void Confirmed::add(Confirmed other) {
  std::ranges::move(other.families, std::back_inserter(families));
  std::ranges::move(other.kept_out, std::back_inserter(kept_out));
}

Confirmed Confirmer::confirm(const Copies& copies, int depth) {
  if (copies.length < options_.fold.min_nodes || copies.saving() <= 0 || depth > max_shrinks)
    return {};
  budget_ -= std::ssize(copies.starts) * copies.length;
  WordTable encodings;
  std::vector<Group> groups;
  for (const uint32_t start : copies.starts) {
    nodes_.encoder.interval(start, start + copies.length, encoding_);
    const uint32_t number = encodings.intern(encoding_.words);
    if (number == groups.size()) groups.push_back({{copies.length}});
    groups[number].copies.starts.push_back(start);
    groups[number].operands.push_back(encoding_.inputs);
  }
  if (groups.size() == 1) return confirm_equal(std::move(groups[0]), depth);

  std::ranges::stable_sort(groups, std::greater(),
                           [](const Group& group) { return group.copies.starts.size(); });
  const uint32_t odd_node =
      first_differing_node(groups[0].copies.starts[0], groups[1].copies.starts[0], copies.length);
  // Sharing the odd copies must pay for one more call and one more node in each of the others.
  const int64_t most_to_gain = copies.saving() - 2 * std::ssize(copies.starts) + 1;
  Confirmed apart;
  for (Group& group : groups) apart.add(confirm_equal(std::move(group), depth));
  const bool is_at_an_end = odd_node == 0 || odd_node + 1 == copies.length;
  if (depth >= max_splits_by_wiring || budget_ <= 0 ||
      (!is_at_an_end && apart.saving() >= most_to_gain))
    return apart;
  Confirmed in_pieces = confirm_around(copies, {&odd_node, 1}, depth);
  return in_pieces.saving() > apart.saving() ? in_pieces : apart;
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
    if (end - begin >= options_.fold.min_nodes) {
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
    if (node.op->higher_order == HigherOrder::invoke_subgraph)
      offsets[nodes_.graph.operands(node)[0].graph()].push_back(offset);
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
  return std::ranges::all_of(
      nodes_.graph.nodes().subspan(copies.starts[0], copies.length),
      [](const Node& node) { return node.op->higher_order == HigherOrder::invoke_subgraph; });
}

Confirmed Confirmer::confirm_equal(Group group, int depth) {
  Copies& copies = group.copies;
  if (copies.saving() <= 0 || is_only_calls(copies)) return {};
  std::vector<Objection> objections = find_objections(nodes_, copies);
  if (objections.empty())
    objections = find_partial_gradients(nodes_, copies, group.operands, options_.fold);
  if (!objections.empty()) {
    std::vector<uint32_t> offsets(objections.size());
    std::ranges::transform(objections, offsets.begin(), &Objection::offset);
    Confirmed confirmed = objections[0].reason == RefusalReason::no_results
                              ? Confirmed()
                              : confirm_around(copies, offsets, depth);
    // A few show the cause; a repeat that has thousands would take memory for each copy of each.
    constexpr size_t most_reported = 32;
    for (const Objection& objection :
         std::span(objections).first(std::min(objections.size(), most_reported))) {
      confirmed.kept_out.push_back({objection.reason, copies, objection.offset});
    }
    return confirmed;
  }
  // PyTorch finds the mode to trace a body in from its tensor operands, so there must be one.
  if (std::ranges::none_of(group.operands[0],
                           [&](ValueId input) { return nodes_.facts.value(input).is_tensor(); }))
    return {};
  Confirmed confirmed;
  const Copies all = copies;
  if (const auto objection = remove_copies_with_lost_effects(nodes_, copies, group.operands)) {
    confirmed.kept_out.push_back({objection->reason, all, objection->offset});
    if (copies.saving() <= 0) return confirmed;
  }
  if (const std::vector<uint32_t> unfit = unfit_calls(copies); !unfit.empty()) {
    confirmed.add(confirm_around(copies, unfit, depth));
  } else {
    confirmed.families.push_back(std::move(copies));
  }
  return confirmed;
}

}  // namespace refold::detail
