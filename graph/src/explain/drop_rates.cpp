// A drop is an operator of the dropout family, or a mask that is written out: a draw, arithmetic on
// it with numbers, and a product with the values, which may have been scaled first. Blocks are
// compared as if those nodes were not there.
#include "explain/drop_rates.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "explain/block_pair.h"
#include "refold/graph/labels.h"
#include "regions/lifting.h"

namespace refold::detail {
namespace {

constexpr size_t most_groups_with_one_outline = 8;

bool is_one_of(const Node& node, std::initializer_list<std::string_view> families) {
  return std::ranges::count(families, operator_family(node)) > 0;
}

std::optional<double> number_at(const NodeSequence& nodes, const Node& node, size_t parameter) {
  std::optional<double> number;
  for_each_argument(nodes.graph.operands(node), [&](size_t at, std::span<const Operand> operands) {
    if (at != parameter || operands[0].kind() != Operand::Kind::constant) return;
    const Argument& given = nodes.encoder.program().context().constant(operands[0].constant());
    if (given.kind() == ArgumentKind::floating) number = given.floating();
    if (given.kind() == ArgumentKind::integer) number = static_cast<double>(given.integer());
  });
  return number;
}

// A Python function's arguments have names only where the call gives them.
std::optional<double> number_named(const NodeSequence& nodes, const Node& node,
                                   std::string_view parameter, size_t position) {
  return number_at(nodes, node, node.op->schema.find_parameter(parameter).value_or(position));
}

bool has_in_name(const Node& node, std::string_view part) {
  return operator_family(node).find(part) != std::string_view::npos;
}

std::vector<ValueId> tensors_of(const NodeSequence& nodes, const Node& node) {
  std::vector<ValueId> tensors;
  for (const Operand operand : nodes.graph.operands(node)) {
    if (operand.is_value() && nodes.meta(operand.value()) != nullptr)
      tensors.push_back(operand.value());
  }
  return tensors;
}

// The share of a mask that the node makes zero, if it is the one that decides that.
std::optional<double> rate_of_mask(const NodeSequence& nodes, const Node& node) {
  const std::optional<double> before = number_at(nodes, node, 0);
  const std::optional<double> number = before ? before : number_at(nodes, node, 1);
  const bool is_greater = is_one_of(node, {"gt", "ge"});
  if (!number || !(is_greater || is_one_of(node, {"lt", "le", "bernoulli", "add", "iadd"})))
    return std::nullopt;
  const bool keeps_above = before ? is_one_of(node, {"lt", "le"}) : is_greater;
  return keeps_above ? *number : 1 - *number;
}

bool are_equal_beside_drops(NodeSequence& nodes, const Drops& left, const Drops& right) {
  for (uint32_t a = left.block().begin, b = right.block().begin;; ++a, ++b) {
    while (a < left.block().end && left.includes(a)) ++a;
    while (b < right.block().end && right.includes(b)) ++b;
    if (a == left.block().end || b == right.block().end) return true;
    if (nodes.tokens[a] == nodes.tokens[b]) continue;
    const Block one{a, a + 1};
    const Block other{b, b + 1};
    for (const Cause& cause : BlockPair(nodes, one, other).own_causes()) {
      const std::string& path = cause.difference.path;
      const bool is_rate = path.ends_with("argument dropout_p") || path.ends_with("argument 4");
      if (!is_rate || !has_in_name(nodes.graph.nodes()[a], "attention")) return false;
    }
  }
}

std::multiset<double> rates_of(const Drops& drops) {
  std::multiset<double> rates;
  for (const Drops::Drop& drop : drops.all()) {
    if (drop.rate > 0) rates.insert(drop.rate);
  }
  return rates;
}

RateGroup with_own_rates(const std::vector<size_t>& numbers, const std::vector<Drops>& drops) {
  std::multiset<double> common = rates_of(drops[numbers[0]]);
  for (const size_t number : numbers) {
    std::multiset<double> both;
    std::ranges::set_intersection(common, rates_of(drops[number]), std::inserter(both, both.end()));
    common = std::move(both);
  }
  RateGroup group;
  for (const size_t number : numbers) {
    RateGroup::Member& member = group.members.emplace_back(RateGroup::Member{number});
    std::multiset<double> shared = common;
    std::vector<std::string> own;
    for (const Drops::Drop& drop : drops[number].all()) {
      if (drop.rate == 0 || shared.extract(drop.rate)) continue;
      own.push_back(fmt::format("{:.6g}", drop.rate));
      if (!member.position) member.position = drop.position;
    }
    remove_repeats(own);
    member.rate = own.empty() ? "0" : fmt::format("{}", fmt::join(own, " and "));
  }
  return group;
}

const RateGroup::Member& with_usual_rate(const RateGroup& group) {
  std::map<std::string_view, size_t> counts;
  for (const RateGroup::Member& member : group.members) ++counts[member.rate];
  return *std::ranges::max_element(group.members, {},
                                   [&](const RateGroup::Member& it) { return counts[it.rate]; });
}

}  // namespace

Drops::Drops(const NodeSequence& nodes, const Block& block)
    : nodes_(nodes), block_(block), is_included_(block.length()), use_counts_(block.length()) {
  for (uint32_t at = block.begin; at < block.end; ++at) {
    for (const ValueId value : tensors_of(nodes, node(at))) {
      if (nodes.defined_by(value) > block.begin)
        ++use_counts_[nodes.defined_by(value) - 1 - block.begin];
    }
  }
  for (uint32_t at = block.begin; at < block.end; ++at) {
    if (node(at).result_count == 0 || includes(at)) continue;
    if (has_in_name(node(at), "dropout")) {
      const std::vector<ValueId> tensors = tensors_of(nodes, node(at));
      const std::optional<double> rate = number_named(nodes, node(at), "p", 1);
      if (!rate || tensors.empty()) continue;
      drops_.push_back({at, *rate});
      include(at);
      undropped_[node(at).result()] = tensors[0];
    } else if (has_in_name(node(at), "scaled_dot_product")) {
      if (const std::optional<double> rate = number_named(nodes, node(at), "dropout_p", 4))
        drops_.push_back({at, *rate});
    } else if (is_one_of(node(at), {"bernoulli", "rand", "rand_like", "uniform"})) {
      add_mask(at);
    }
  }
}

void Drops::include_if_only_used_once(ValueId value) {
  const uint32_t cut = nodes_.defined_by(value);
  if (cut > block_.begin && use_counts_[cut - 1 - block_.begin] == 1) include(cut - 1);
}

void Drops::add_mask(uint32_t draw) {
  std::vector<uint32_t> steps{draw};
  std::optional<Drop> drop;
  std::vector<ValueId> tensors;
  // By storage, since Python may go on with a tensor and not with the result of a change in place.
  uint32_t mask = nodes_.storage(node(draw).result());
  const auto is_mask = [&](ValueId value) { return nodes_.storage(value) == mask; };
  for (uint32_t at = draw; at < block_.end && tensors.size() < 2; ++at) {
    if (at > draw) {
      std::vector<ValueId> taken = tensors_of(nodes_, node(at));
      if (std::ranges::none_of(taken, is_mask)) continue;
      steps.push_back(at);
      tensors = std::move(taken);
    }
    if (tensors.size() > 1 || node(at).result_count == 0) continue;
    mask = nodes_.storage(node(at).result());
    const std::optional<double> rate = rate_of_mask(nodes_, node(at));
    if (rate && !drop) drop = Drop{at, *rate};
  }
  if (tensors.size() != 2) return;
  const Node& product = node(steps.back());
  if (!drop || !(drop->rate >= 0 && drop->rate <= 1) || !is_one_of(product, {"mul", "imul"}))
    return;

  drops_.push_back(*drop);
  for (const uint32_t step : steps) include(step);
  const auto is_made_by = [&](ValueId value, std::initializer_list<std::string_view> families) {
    const uint32_t cut = nodes_.defined_by(value);
    return cut > block_.begin && is_one_of(node(cut - 1), families);
  };
  for (const ValueId blank : tensors_of(nodes_, node(draw))) {
    if (is_made_by(blank, {"empty", "empty_like", "new_empty"})) include_if_only_used_once(blank);
  }
  ValueId values = tensors[is_mask(tensors[0]) ? 1 : 0];
  if (is_made_by(values, {"div", "truediv"})) {
    const Node& scaling = node(nodes_.defined_by(values) - 1);
    const std::optional<double> by = number_at(nodes_, scaling, 1);
    if (by && !tensors_of(nodes_, scaling).empty() && std::abs(*by + drop->rate - 1) < 1e-6) {
      include_if_only_used_once(values);
      values = tensors_of(nodes_, scaling)[0];
    }
  }
  if (product.result_count > 0) undropped_[product.result()] = values;
}

std::vector<uint64_t> Drops::outline() const {
  std::vector<uint64_t> words;
  std::map<ValueId, uint64_t> numbers;
  const auto add = [&](ValueId value) {
    while (undropped_.contains(value)) value = undropped_.at(value);
    words.push_back(numbers.try_emplace(value, numbers.size()).first->second);
    words.push_back(example_shape(nodes_, value));
  };
  for (uint32_t at = block_.begin; at < block_.end; ++at) {
    if (includes(at)) continue;
    words.push_back(std::bit_cast<uintptr_t>(node(at).op));
    std::ranges::for_each(tensors_of(nodes_, node(at)), add);
    for (uint32_t result = 0; result < node(at).result_count; ++result)
      add(node(at).result(result));
  }
  return words;
}

std::vector<RateGroup> group_by_all_but_rates(NodeSequence& nodes, const BlockList& list) {
  std::vector<Drops> drops;
  std::set<std::multiset<double>> rates;
  drops.reserve(list.blocks.size());
  for (const Block& block : list.blocks) rates.insert(rates_of(drops.emplace_back(nodes, block)));
  if (rates.size() < 2) return {};

  std::vector<std::vector<size_t>> alike;
  std::map<std::vector<uint64_t>, std::vector<size_t>> by_outline;
  for (size_t number = 0; number < drops.size(); ++number) {
    std::vector<size_t>& candidates = by_outline[drops[number].outline()];
    const auto found = std::ranges::find_if(candidates, [&](size_t group) {
      return are_equal_beside_drops(nodes, drops[alike[group][0]], drops[number]);
    });
    if (found != candidates.end()) {
      alike[*found].push_back(number);
    } else if (candidates.size() < most_groups_with_one_outline) {
      candidates.push_back(alike.size());
      alike.push_back({number});
    }
  }
  std::vector<RateGroup> groups;
  for (const std::vector<size_t>& numbers : alike) {
    RateGroup group = with_own_rates(numbers, drops);
    const auto differs = [&](const auto& member) { return member.rate != group.members[0].rate; };
    if (std::ranges::any_of(group.members, differs)) groups.push_back(std::move(group));
  }
  return groups;
}

void explain_rates(NodeSequence& nodes, const BlockList& list, std::span<const RateGroup> groups,
                   uint64_t cost, Explanations& out) {
  const RateGroup::Member& usual = with_usual_rate(groups[0]);
  const RateGroup::Member& odd = *std::ranges::find_if(
      groups[0].members, [&](const RateGroup::Member& it) { return it.rate != usual.rate; });
  const uint32_t known = odd.position.value_or(usual.position.value_or(0));
  const auto side = [&](const RateGroup::Member& member) {
    MismatchSide found = side_of(nodes.graph, NodeId{member.position.value_or(known)});
    found.value = member.rate;
    if (member.position) return found;
    return MismatchSide{"", list.blocks[member.number].label, found.source, member.rate};
  };
  const Node& with_number = nodes.graph.nodes()[known];
  Difference difference{{MismatchKind::constant, "drop rate", side(usual)}, Property::drop_rate};
  const Context& context = nodes.encoder.program().context();
  difference.may_be_lifted = has_liftable_number(context, {nodes.graph, nodes.facts}, with_number);
  difference.may_be_lifted_in_a_function =
      liftable_in_a_function(context, {nodes.graph, nodes.facts}, with_number) != 0;

  std::vector<std::string> usual_labels;
  std::vector<const RateGroup::Member*> others{&odd};
  for (const RateGroup& group : groups) {
    for (const RateGroup::Member& member : group.members) {
      if (member.rate == usual.rate) {
        usual_labels.push_back(list.blocks[member.number].label);
      } else if (&member != &odd) {
        others.push_back(&member);
      }
    }
  }
  std::ranges::sort(others.begin() + 1, others.end(), {}, &RateGroup::Member::number);
  for (const RateGroup::Member* member : others) {
    difference.right = side(*member);
    NearMiss& miss =
        out.add_difference("drop rate of " + list.name, difference, std::exchange(usual_labels, {}),
                           {&list.blocks[member->number].label, 1}, std::exchange(cost, 0));
    if (member != &odd) continue;
    miss.lines =
        BlockPair(nodes, list.blocks[usual.number], list.blocks[odd.number]).lines_around(known);
    miss.position = out.in_root(odd.position.value_or(list.blocks[odd.number].begin));
  }
}

}  // namespace refold::detail
