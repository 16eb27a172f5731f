// Finds the runs that a person would call copies of one block, by their operators alone, and says
// what keeps them from being one body.
//
// Each copy is compared with the most common one, node by node. Constants and settings are causes
// of their own. A difference in metadata, wiring or operators spreads to later nodes, so only the
// first is reported.
#include <fmt/format.h>

#include <cmath>
#include <numeric>
#include <set>

#include "explain/explanations.h"
#include "regions/families.h"
#include "regions/objections.h"

namespace refold::detail {
namespace {

// Shorter runs of the same operators are often no copies at all.
constexpr uint32_t shortest_block = 6;
constexpr size_t most_causes_in_a_copy = 4;
constexpr size_t most_variants_explained = 1024;

class NearMissFinder {
 public:
  NearMissFinder(NodeSequence& nodes, const Safety& safety, const Confirmed& plan,
                 Explanations& out)
      : nodes_(nodes),
        safety_(safety),
        out_(out),
        taken_(nodes.size()),
        cost_before_(nodes.size() + 1, 1) {
    for (const Copies& family : plan.families) {
      const double share = 1.0 / static_cast<double>(family.starts.size()) + 1.0 / family.length;
      for (const uint32_t start : family.starts)
        std::fill_n(cost_before_.begin() + start + 1, family.length, share);
    }
    std::partial_sum(cost_before_.begin(), cost_before_.end(), cost_before_.begin());
  }

  void explain_refusals(std::span<const KeptOut> all) {
    std::map<std::pair<uint32_t, uint32_t>, size_t> causes_in_repeat;
    for (const KeptOut& kept : all) ++causes_in_repeat[{kept.repeat.starts[0], kept.repeat.length}];
    std::vector<bool> is_reported(nodes_.size());
    for (const KeptOut& kept : all) {
      const uint32_t first = kept.repeat.starts[0] + kept.offset;
      if (is_reported[first]) continue;
      for (const uint32_t start : kept.repeat.starts) is_reported[start + kept.offset] = true;
      add_refusal(kept, causes_in_repeat[{kept.repeat.starts[0], kept.repeat.length}]);
    }
  }

  void explain_differences(uint32_t min_nodes) {
    tsl::robin_map<uintptr_t, uint32_t> numbers;
    operators_.reserve(nodes_.size());
    for (const Node& node : nodes_.graph.nodes()) {
      operators_.push_back(
          numbers.try_emplace(std::bit_cast<uintptr_t>(node.op) / alignof(Operator), numbers.size())
              .first->second);
    }
    std::vector<uint32_t> positions(nodes_.size());
    std::iota(positions.begin(), positions.end(), 0);
    RepeatFinder finder(operators_, positions, static_cast<uint32_t>(numbers.size()),
                        nodes_.weights, std::max(min_nodes, shortest_block));
    int64_t budget = 4 * int64_t{nodes_.size()} + 100'000;
    for (int blocks = 0; blocks < 256; ++blocks) {
      std::optional<Repeat> repeat = finder.next(taken_, budget);
      if (!repeat) break;
      align_to_fewest_crossings(nodes_, safety_, *repeat);
      explain_block(whole_blocks(*repeat));
    }
  }

 private:
  double cost_of(const Copies& copies) const {
    double cost = 0;
    for (const uint32_t start : copies.starts)
      cost += cost_before_[start + copies.length] - cost_before_[start];
    return cost;
  }

  int64_t excess_of(const Copies& copies) const {
    return std::llround(cost_of(copies)) - copies.length - std::ssize(copies.starts);
  }

  void add_refusal(const KeptOut& kept, size_t causes) {
    const bool shrunk =
        std::llround(cost_of(kept.repeat)) < std::ssize(kept.repeat.starts) * kept.repeat.length;
    out_.add_refusal(nodes_, kept,
                     std::max<int64_t>(excess_of(kept.repeat) / static_cast<int64_t>(causes), 1),
                     shrunk);
  }

  bool is_free(int64_t begin, uint32_t length) const {
    return begin >= 0 && begin + length <= nodes_.size() &&
           std::none_of(taken_.begin() + begin, taken_.begin() + begin + length, std::identity());
  }

  bool is_alike(uint32_t model, int64_t begin, uint32_t length) const {
    if (!is_free(begin, length)) return false;
    uint32_t same = 0;
    for (uint32_t at = 0; at < length; ++at)
      same += operators_[model + at] == operators_[begin + at] ? 1 : 0;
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

  std::vector<Copies> variants_of(const Copies& blocks) {
    WordTable encodings;
    Encoding encoding;
    std::vector<Copies> variants;
    for (const uint32_t start : blocks.starts) {
      nodes_.encoder.interval(start, start + blocks.length, encoding);
      const uint32_t number = encodings.intern(encoding.words);
      if (number == variants.size()) variants.push_back({blocks.length});
      variants[number].starts.push_back(start);
    }
    std::ranges::stable_sort(variants, std::greater(),
                             [](const Copies& variant) { return variant.starts.size(); });
    return variants;
  }

  std::vector<std::string> labels_of(const Copies& copies) const {
    std::vector<std::string> labels;
    labels.reserve(copies.starts.size());
    for (const uint32_t start : copies.starts)
      labels.push_back(copy_label(nodes_.graph, start, copies.length));
    return labels;
  }

  DescribedRegion described(const Copies& copies) {
    DescribedRegion region{nodes_.encoder};
    nodes_.encoder.interval(copies.starts[0], copies.starts[0] + copies.length, region.encoding);
    return region;
  }

  // Pairs of fields, one of each region.
  static std::vector<std::pair<size_t, size_t>> causes(const DescribedRegion& left,
                                                       const DescribedRegion& right) {
    const std::vector<Field>& a = *left.encoding.fields;
    const std::vector<Field>& b = *right.encoding.fields;
    const auto end_of_node = [](const std::vector<Field>& fields, size_t at) {
      for (const NodeId node = fields[at].node; at < fields.size() && fields[at].node == node;)
        ++at;
      return at;
    };
    std::vector<std::pair<size_t, size_t>> found;
    for (size_t i = 0, j = 0;
         i < a.size() && j < b.size() && found.size() < most_causes_in_a_copy;) {
      if (left.encoding.words[i] == right.encoding.words[j]) {
        ++i, ++j;
        continue;
      }
      const bool stands_alone = a[i].kind == b[j].kind &&
                                (a[i].kind == FieldKind::constant || a[i].kind == FieldKind::body);
      if (stands_alone || found.empty()) found.emplace_back(i, j);
      if (!stands_alone) break;
      i = end_of_node(a, i);
      j = end_of_node(b, j);
    }
    return found;
  }

  // True if the node is one that no two copies can share.
  bool explain_as_data_dependent(const Copies& blocks, uint32_t offset) {
    if (!std::ranges::all_of(blocks.starts, [&](uint32_t start) {
          return is_data_dependent(nodes_, start + offset);
        }))
      return false;
    add_refusal({{offset, RefusalReason::data_dependent}, blocks}, 1);
    return true;
  }

  void explain_block(const Copies& blocks) {
    const int64_t excess = excess_of(blocks);
    if (excess <= 0) return;
    const std::vector<Copies> variants = variants_of(blocks);
    // A few short runs that all differ have only their operators in common.
    if (variants.size() < 2 || (variants.size() == blocks.starts.size() &&
                                nodes_.weights.saving(blocks) < 2 * shortest_block))
      return;
    const DescribedRegion usual = described(variants[0]);
    std::vector<std::string> usual_labels = labels_of(variants[0]);
    const auto odd_copies = static_cast<double>(blocks.starts.size() - variants[0].starts.size());
    double explained = 0;
    std::set<std::string> seen;
    for (const Copies& variant :
         std::span(variants).subspan(1, std::min(variants.size() - 1, most_variants_explained))) {
      const DescribedRegion odd = described(variant);
      const auto found = causes(usual, odd);
      for (const auto& [left, right] : found) {
        const uint32_t offset = index((*usual.encoding.fields)[left].node) - variants[0].starts[0];
        if (explain_as_data_dependent(blocks, offset)) return;
        const Difference mismatch = explain(usual, left, odd, right);
        // Inputs are named differently in each block, and nodes without a line have only their
        // place.
        const bool has_line = !mismatch.left.source.empty();
        const std::string cause = fmt::format("{} {} {}", mismatch.path, mismatch.left.source,
                                              has_line ? 0 : variants[0].starts[0] + offset);
        const double before = std::exchange(
            explained, explained + static_cast<double>(excess * std::ssize(variant.starts)) /
                                       odd_copies / static_cast<double>(found.size()));
        out_.add_difference(
            cause, mismatch,
            seen.insert(cause).second ? usual_labels : std::span<const std::string>(),
            labels_of(variant), std::llround(explained) - std::llround(before));
      }
    }
  }

  NodeSequence& nodes_;
  const Safety& safety_;
  Explanations& out_;
  std::vector<uint32_t> operators_;
  std::vector<bool> taken_;
  // What the nodes before each cut leave to compile under the plan.
  std::vector<double> cost_before_;
};

}  // namespace

void explain_families(NodeSequence& nodes, const Safety& safety, const Confirmed& chosen,
                      uint32_t min_nodes, Explanations& out) {
  NearMissFinder finder(nodes, safety, chosen, out);
  finder.explain_refusals(chosen.kept_out);
  finder.explain_differences(min_nodes);
}

}  // namespace refold::detail
