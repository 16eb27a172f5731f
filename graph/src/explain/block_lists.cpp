// A list is taken apart in steps, and each takes out what is by design:
//
// 0. Blocks that differ only in a drop rate are one entry, and from then on count as equal.
// 1. Blocks whose outputs have other shapes are other stages, and the first of a stage may still
//    take the shape of the last.
// 2. A block that differs only in what an odd block before it has passed on belongs to that one.
// 3. If kinds of block recur with a period, each is compared with its own kind.
// 4. Within a kind, each block is compared with the most common one. What is left is an accident.
#include "explain/block_lists.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <numeric>

#include "explain/block_pair.h"
#include "explain/drop_rates.h"
#include "refold/graph/labels.h"
#include "regions/objections.h"

namespace refold::detail {
namespace {

constexpr size_t longest_period = 8;
constexpr int most_kinds = 4;
constexpr size_t most_variants_explained = 1024;
constexpr int64_t least_saving_if_all_differ = 12;

struct Member {
  const Block* block;
  /// Equal for blocks with equal encodings.
  uint32_t variant = 0;
  /// The later blocks that differ only in what this one passes on.
  std::vector<const Block*> followers;
  /// Its place in its stage.
  size_t place = 0;
};
using Members = std::vector<Member>;

// The earliest of the most common variants, and how many have it.
std::pair<uint32_t, size_t> most_common(const Members& members) {
  std::map<uint32_t, size_t> counts;
  for (const Member& member : members) ++counts[member.variant];
  std::pair<uint32_t, size_t> best{0, 0};
  for (const Member& member : members) {
    if (counts[member.variant] > best.second) best = {member.variant, counts[member.variant]};
  }
  return best;
}

// The members by the variant that their place calls for, under the period that explains the most.
std::map<uint32_t, Members> by_period(const Members& members) {
  std::map<uint32_t, Members> best{{0, members}};
  size_t most_explained = most_common(members).second;
  for (size_t period = 2; period <= std::min(longest_period, members.size() / 2) &&
                          most_explained + 1 < members.size();
       ++period) {
    std::vector<Members> phases(period);
    for (const Member& member : members) phases[member.place % period].push_back(member);
    std::map<uint32_t, Members> kinds;
    size_t explained = 0;
    bool does_each_recur = true;
    for (const Members& phase : phases) {
      const auto [variant, count] = most_common(phase);
      does_each_recur = does_each_recur && count >= 2;
      explained += count;
      kinds[variant].insert(kinds[variant].end(), phase.begin(), phase.end());
    }
    if (!does_each_recur || explained <= most_explained || 3 * explained < 2 * members.size())
      continue;
    most_explained = explained;
    best = std::move(kinds);
  }
  for (auto& [variant, kind] : best) std::ranges::sort(kind, {}, &Member::place);
  return best;
}

// Among blocks of one variant, the first that has not left out a drop.
Members::iterator longest(Members& members) {
  return std::ranges::max_element(members, {}, [](const Member& it) { return it.block->length(); });
}

std::vector<std::string> labels_of(const Members& members) {
  std::vector<std::string> labels;
  labels.reserve(members.size());
  for (const Member& member : members) labels.push_back(member.block->label);
  return labels;
}

class ListExplainer {
 public:
  ListExplainer(const ListContext& context, const BlockList& list, Explanations& out)
      : context_(context), nodes_(context.nodes), list_(list), out_(out) {}

  ListFindings run() && {
    WordTable encodings;
    Encoding encoding;
    Members all;
    for (const Block& block : list_.blocks) {
      nodes_.encoder.interval(block.begin, block.end, encoding);
      all.push_back({&block, encodings.intern(encoding.words)});
    }
    if (encodings.size() == 1) return {};
    findings_.has_differences = true;
    explain_drop_rates(all);
    std::vector<Members> stages;
    uint64_t shape = 0;
    for (Member& member : all) {
      const uint64_t own = output_shape(nodes_, *member.block).value_or(shape);
      if (std::exchange(shape, own) != own || stages.empty()) stages.emplace_back();
      member.place = stages.back().size();
      stages.back().push_back(member);
    }
    for (Members& stage : stages) explain_stage(stage);
    describe_design(stages.size());
    return std::move(findings_);
  }

 private:
  // Gives the blocks that differ only in a drop rate one variant, once that has been said.
  void explain_drop_rates(Members& all) {
    std::vector<RateGroup> costly;
    int64_t cost = 0;
    for (RateGroup& group : group_by_all_but_rates(nodes_, list_)) {
      Members members;
      for (const RateGroup::Member& member : group.members) members.push_back(all[member.number]);
      const int64_t excess = excess_of(members, longest(members)->block->length());
      for (const RateGroup::Member& member : group.members)
        all[member.number].variant = members.back().variant;
      if (excess <= 0) continue;
      cost += excess;
      costly.push_back(std::move(group));
    }
    if (!costly.empty()) explain_rates(nodes_, list_, costly, cost, out_);
  }

  // The last cause between two neighbours, if it is in a tensor that a node has computed.
  std::optional<Cause> passed_on(const Block& left, const Block& right) const {
    std::vector<Cause> causes = BlockPair(nodes_, left, right).causes();
    if (causes.empty() || !causes.back().input || nodes_.defined_by(*causes.back().input) == 0)
      return std::nullopt;
    return std::move(causes.back());
  }

  void explain_stage(Members& stage) {
    if (stage.size() > 1 && stage[0].variant != stage[1].variant) {
      const std::optional<Cause> cause = passed_on(*stage[0].block, *stage[1].block);
      if (cause && cause->difference.property == Property::size) {
        ++transitions_;
        stage.erase(stage.begin());
      }
    }
    const std::map<uint32_t, Members> kinds = by_period(without_followers(stage));
    if (kinds.size() > std::max<size_t>(alternating_.size(), 1)) {
      alternating_.clear();
      for (const auto& [variant, kind] : kinds) alternating_.push_back(kind.back().block);
    }
    for (const auto& [variant, kind] : kinds) explain_kind(kind);
  }

  Members without_followers(const Members& stage) const {
    Members kept{stage[0]};
    // The variant before the last block that brought in a difference of its own.
    std::optional<uint32_t> before;
    bool is_following = false;
    for (size_t at = 1; at < stage.size(); ++at) {
      const Member& member = stage[at];
      const Member& last = stage[at - 1];
      if (member.variant == before) {
        before.reset();
        is_following = false;
      } else if (member.variant != last.variant && at < most_variants_explained) {
        const bool is_passed_on = passed_on(*last.block, *member.block).has_value();
        is_following = is_passed_on && before;
        if (!is_passed_on) before = last.variant;
      }
      if (is_following) {
        kept.back().followers.push_back(member.block);
      } else {
        kept.push_back(member);
      }
    }
    return kept;
  }

  double cost_of(const Block& block) const { return context_.costs.of(block.begin, block.end); }

  // What the blocks leave beyond one body and its calls, and beyond what refusals account for.
  int64_t excess_of(const Members& members, uint32_t length) const {
    double cost = 0;
    double refused = 0;
    uint32_t count = 0;
    const auto add = [&](const Block* block) {
      cost += cost_of(*block);
      refused = std::accumulate(context_.refused.begin() + block->begin,
                                context_.refused.begin() + block->end, refused);
      ++count;
    };
    for (const Member& member : members) {
      add(member.block);
      std::ranges::for_each(member.followers, add);
    }
    const uint32_t in_a_body = (context_.min_nodes + length - 1) / length;
    if (count < 2 * in_a_body) return 0;
    const int64_t excess = std::llround(cost) - int64_t{in_a_body} * length - count / in_a_body;
    // A refusal's estimate takes in what a difference costs. That is at least a call for each
    // block.
    return std::max<int64_t>(excess - std::llround(refused), std::min<int64_t>(excess, count));
  }

  bool is_data_dependent_in_all(const Members& kind, uint32_t offset) {
    Copies copies{kind[0].block->length()};
    for (const Member& member : kind) {
      if (member.block->length() != copies.length ||
          !is_data_dependent(nodes_, member.block->begin + offset))
        return false;
      copies.starts.push_back(member.block->begin);
    }
    findings_.data_dependent.push_back({{offset, RefusalReason::data_dependent}, copies});
    return true;
  }

  struct OddVariant {
    Members members;
    std::vector<Cause> causes;
  };

  void explain_kind(const Members& kind, int depth = 0) {
    const auto [common, count] = most_common(kind);
    if (count == kind.size()) return;
    std::map<uint32_t, Members> variants;
    for (const Member& member : kind) variants[member.variant].push_back(member);
    for (auto& [variant, members] : variants)
      std::rotate(members.begin(), longest(members), members.end());
    // Of blocks that all differ, the first is the likeliest to have a job of its own.
    const bool is_first_special =
        count == 1 && BlockPair(nodes_, *kind[1].block, *kind[0].block).right_computes_for_others();
    const Members usual =
        std::move(variants.extract(is_first_special ? kind[1].variant : common).mapped());
    const Block& model = *usual[0].block;
    std::vector<OddVariant> odd;
    Members compared = usual;
    Members others;
    for (auto& [variant, members] : variants) {
      if (odd.size() == most_variants_explained) break;
      BlockPair pair(nodes_, model, *members[0].block);
      const bool serves_others = pair.right_computes_for_others();
      std::vector<Cause> causes = serves_others ? pair.causes_beside_those() : pair.own_causes();
      if (causes.empty()) {
        if (!serves_others) {
          note(other_gradients_, members);
        } else {
          note(pair.right_computes_only_sizes() ? first_with_sizes_ : first_of_all_, members);
        }
        continue;
      }
      if (is_data_dependent_in_all(kind, causes.back().left - model.begin)) return;
      const bool has_other_sizes = causes.back().difference.property == Property::size;
      if (pair.are_of_other_kinds()) {
        others.insert(others.end(), members.begin(), members.end());
      } else if (has_other_sizes && (members.size() > 1 || 2 * count <= kind.size())) {
        note(other_sizes_, members);
      } else {
        compared.insert(compared.end(), members.begin(), members.end());
        odd.push_back({std::move(members), std::move(causes)});
      }
    }
    const int64_t excess = excess_of(compared, model.length());
    if (!context_.is_guessed || count > 1 || excess >= least_saving_if_all_differ)
      add_accidents(usual, odd, excess);
    std::ranges::sort(others, {}, &Member::place);
    if (depth == 0) other_kinds_.insert(other_kinds_.end(), others.begin(), others.end());
    if (depth + 1 < most_kinds && !others.empty()) explain_kind(others, depth + 1);
  }

  static void note(std::vector<std::string>& labels, const Members& members) {
    for (const Member& member : members) labels.push_back(member.block->label);
  }

  void add_accidents(const Members& usual, const std::vector<OddVariant>& odd, int64_t excess) {
    if (excess <= 0) return;
    const Block& model = *usual[0].block;
    const auto followers_of = [](const OddVariant& variant) {
      std::vector<std::string> labels;
      for (const Member& member : variant.members) {
        for (const Block* follower : member.followers) labels.push_back(follower->label);
      }
      return labels;
    };
    double affected = 0;
    for (const OddVariant& variant : odd) affected += static_cast<double>(variant.members.size());
    double explained = 0;
    std::set<std::string> seen;
    for (const OddVariant& variant : odd) {
      for (const Cause& cause : variant.causes) {
        const Difference& difference = cause.difference;
        const std::string key = fmt::format("{} {} {}", cause.left, to_string(difference.kind),
                                            difference.path.substr(difference.path.rfind(',') + 1));
        const double before = std::exchange(
            explained, explained + static_cast<double>(excess * std::ssize(variant.members)) /
                                       affected / static_cast<double>(variant.causes.size()));
        const bool is_new = seen.insert(key).second;
        NearMiss& miss = out_.add_difference(
            key, difference, is_new ? labels_of(usual) : std::vector<std::string>(),
            labels_of(variant.members), std::llround(explained) - std::llround(before));
        if (&cause == &variant.causes.back())
          std::ranges::move(followers_of(variant), std::back_inserter(miss.spreads_to));
        if (!is_new) continue;
        miss.lines = BlockPair(nodes_, model, *variant.members[0].block).lines_around(cause);
        miss.position = out_.in_root(cause.right);
      }
    }
  }

  void describe_design(size_t stages) {
    std::vector<std::string> parts;
    if (stages == list_.blocks.size()) {
      parts.emplace_back("each layer changes the shape");
    } else if (stages > 1) {
      parts.push_back(fmt::format("{} stages of different shapes", stages));
    }
    if (transitions_ > 0) {
      parts.push_back(stages == 1
                          ? "the first layer takes another shape"
                          : fmt::format("{} of them {} with a layer that changes the shape",
                                        transitions_, transitions_ == 1 ? "begins" : "begin"));
    }
    if (!alternating_.empty())
      parts.push_back(fmt::format("{} kinds of layer take turns", alternating_.size()));
    // A stage can be too short to show the turns that another has.
    std::erase_if(other_kinds_, [&](const Member& member) {
      return std::ranges::any_of(alternating_, [&](const Block* kind) {
        return member.place < alternating_.size() &&
               !BlockPair(nodes_, *kind, *member.block).are_of_other_kinds();
      });
    });
    const auto add = [&](const std::vector<std::string>& labels, const char* one,
                         const char* many) {
      if (!labels.empty())
        parts.push_back(fmt::format("{} {}", subject_of(labels), labels.size() == 1 ? one : many));
    };
    add(first_of_all_, "also computes what later layers use", "also compute what later layers use");
    add(first_with_sizes_, "also computes sizes that later layers reuse",
        "also compute sizes that later layers reuse");
    add(other_gradients_, "differs in whether its input needs a gradient",
        "differ in whether their inputs need a gradient");
    add(labels_of(other_kinds_), "is another kind of layer", "are other kinds of layer");
    add(other_sizes_, "has other sizes", "have other sizes");
    if (parts.empty()) return;
    Design design{fmt::format("{}: {}", list_.name, fmt::join(parts, "; "))};
    double cost = 0;
    for (const Block& block : list_.blocks) {
      design.copies.push_back(block.label);
      cost += cost_of(block) - 1;
    }
    design.cost = std::max<int64_t>(std::llround(cost) - list_.blocks.back().length(), 0);
    // A few nodes that only the first layer has are not worth a word.
    const bool is_minor =
        stages == 1 && alternating_.empty() && other_kinds_.empty() && other_sizes_.empty();
    if (!is_minor || (!context_.is_guessed && design.cost >= least_saving_if_all_differ))
      findings_.design = std::move(design);
  }

  const ListContext& context_;
  NodeSequence& nodes_;
  const BlockList& list_;
  Explanations& out_;
  ListFindings findings_;
  size_t transitions_ = 0;
  // A block of each of the kinds that take turns.
  std::vector<const Block*> alternating_;
  Members other_kinds_;
  std::vector<std::string> first_of_all_, first_with_sizes_, other_gradients_, other_sizes_;
};

}  // namespace

NodeCosts::NodeCosts(uint32_t nodes, std::span<const Copies> families) : before_(nodes + 1, 1) {
  for (const Copies& family : families) {
    const double share = 1.0 / static_cast<double>(family.starts.size()) + 1.0 / family.length;
    for (const uint32_t start : family.starts)
      std::fill_n(before_.begin() + start + 1, family.length, share);
  }
  std::partial_sum(before_.begin(), before_.end(), before_.begin());
}

uint64_t example_shape(const NodeSequence& nodes, ValueId value) {
  const TensorMeta* meta = nodes.meta(value);
  if (meta == nullptr) return 0;
  ShapeEnv& shapes = nodes.encoder.program().mode().shapes();
  uint64_t shape = 1;
  for (const SymInt size : meta->sizes) {
    const int64_t example =
        size.is_symbolic() ? shapes.hint(shapes.size(size)).value_or(-1) : size.integer();
    shape = shape * 1'000'003 + static_cast<uint64_t>(example);
  }
  return shape;
}

std::optional<uint64_t> output_shape(const NodeSequence& nodes, const Block& block) {
  for (uint32_t at = block.end; at-- > block.begin;) {
    const Node& node = nodes.graph.nodes()[at];
    for (uint32_t result = node.result_count; result-- > 0;) {
      const ValueId value = node.result(result);
      if (nodes.meta(value) != nullptr && nodes.is_used_from(value, block.end))
        return example_shape(nodes, value);
    }
  }
  return std::nullopt;
}

ListFindings explain_list(const ListContext& context, const BlockList& list, Explanations& out) {
  return ListExplainer(context, list, out).run();
}

}  // namespace refold::detail
