#include "explain/explanations.h"

#include <fmt/format.h>

#include <set>

#include "explain/advice.h"
#include "ir/main_module.h"
#include "refold/logging/channel.h"
#include "refold/logging/trace.h"

namespace refold::detail {
namespace {

void remove_repeats(std::vector<std::string>& labels) {
  std::set<std::string> seen;
  std::erase_if(labels, [&](const std::string& label) { return !seen.insert(label).second; });
}

void put_into_words(NearMiss& miss) {
  std::vector<std::string> odd;
  for (Variant& variant : miss.variants) {
    remove_repeats(variant.copies);
    if (&variant != miss.variants.data())
      odd.insert(odd.end(), variant.copies.begin(), variant.copies.end());
  }
  remove_repeats(odd);
  miss.summary = fmt::format("{} {} from {}", summarize_labels(odd),
                             odd.size() == 1 ? "differs" : "differ", miss.variants[0].copies[0]);
}

std::vector<std::string> log_lines(const Plan& plan) {
  std::vector<std::string> lines;
  lines.reserve(plan.mismatches.size() + plan.refusals.size());
  if (!plan.obstacle.empty()) lines.push_back("the graph is left whole: " + plan.obstacle);
  for (const NearMiss& miss : plan.mismatches) {
    lines.push_back(fmt::format("not shared: {}, which costs {} nodes: {}. {}", miss.summary,
                                miss.cost, to_string(miss.mismatch), miss.advice));
  }
  for (const Refusal& refusal : plan.refusals) {
    lines.push_back(fmt::format(
        "{} {}, which costs {} nodes: {}{}. {}", refusal.shrunk ? "shrunk" : "refused",
        summarize_labels(refusal.copies), refusal.cost, refusal.summary,
        refusal.where.source.empty() ? "" : " at " + refusal.where.source, refusal.advice));
  }
  return lines;
}

}  // namespace

std::string copy_label(const Graph& graph, uint32_t begin, uint32_t length) {
  const std::string_view module = main_module(graph, begin, begin + length);
  return std::string(module.empty() ? graph.display_name(NodeId{begin}) : module);
}

void Explanations::add_difference(const std::string& cause, const Difference& mismatch,
                                  std::span<const std::string> left_copies,
                                  std::span<const std::string> right_copies, uint64_t cost) {
  const auto [entry, is_new] = difference_numbers_.try_emplace(cause, differences_.size());
  if (is_new)
    differences_.push_back(
        {.mismatch = static_cast<const Mismatch&>(mismatch), .advice = advice_for(mismatch)});
  NearMiss& miss = differences_[entry->second];
  miss.cost += cost;
  const auto add_variant = [&, number = entry->second](const std::string& value,
                                                       std::span<const std::string> copies) {
    const size_t position =
        variant_numbers_.try_emplace({number, value}, miss.variants.size()).first->second;
    if (position == miss.variants.size()) miss.variants.push_back({value});
    miss.variants[position].copies.insert(miss.variants[position].copies.end(), copies.begin(),
                                          copies.end());
  };
  add_variant(mismatch.left.value, left_copies);
  add_variant(mismatch.right.value, right_copies);
}

void Explanations::add_refusal(const NodeSequence& nodes, const KeptOut& kept, uint64_t cost,
                               bool shrunk) {
  const NodeId node{kept.cause.value_or(kept.repeat.starts[0] + kept.offset)};
  MismatchSide where = side_of(nodes.graph, node);
  where.value = nodes.graph.node(node).op->name();
  const std::string cause =
      fmt::format("{} {} {}", to_string(kept.reason), where.value, where.source);
  const auto [entry, is_new] = refusal_numbers_.try_emplace(cause, refusals_.size());
  if (is_new) {
    const RefusalWords words = words_for(kept.reason);
    refusals_.push_back(
        {kept.reason, where, {}, shrunk, 0, where.value + ' ' + words.problem, words.advice});
  }
  Refusal& refusal = refusals_[entry->second];
  refusal.cost += cost;
  for (const uint32_t start : kept.repeat.starts)
    refusal.copies.push_back(copy_label(nodes.graph, start, kept.repeat.length));
}

void Explanations::finish(const FoldOptions& options, Plan& plan) && {
  std::erase_if(differences_, [](const NearMiss& miss) { return miss.variants.size() < 2; });
  for (NearMiss& miss : differences_) put_into_words(miss);
  for (Refusal& refusal : refusals_) {
    remove_repeats(refusal.copies);
    if (refusal.reason != RefusalReason::unknown_operator || !options.why_unknown) continue;
    refusal.summary = refusal.where.value + ' ' + options.why_unknown(refusal.where.tag);
    refusal.advice = "Move it out of the block to share the block whole.";
  }
  std::ranges::stable_sort(differences_, std::greater(), &NearMiss::cost);
  std::ranges::stable_sort(refusals_, std::greater(), &Refusal::cost);
  plan.mismatches = std::move(differences_);
  plan.refusals = std::move(refusals_);
  if (channels::hierarchical_compile.enabled()) {
    for (const std::string& line : log_lines(plan))
      channels::hierarchical_compile.write(Level::info, line);
  }
  trace_artifact("mismatches", [&] {
    std::string text;
    for (const std::string& line : log_lines(plan)) text += printable(line) + '\n';
    return text.empty() ? "none\n" : text;
  });
}

}  // namespace refold::detail
