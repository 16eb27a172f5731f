#include "explain/explanations.h"

#include <fmt/format.h>

#include "explain/advice.h"
#include "ir/main_module.h"
#include "refold/graph/labels.h"
#include "refold/logging/channel.h"
#include "refold/logging/trace.h"

namespace refold::detail {
namespace {

std::vector<std::string> odd_copies(const NearMiss& miss) {
  std::vector<std::string> odd;
  for (const Variant& variant : std::span(miss.variants).subspan(1))
    odd.insert(odd.end(), variant.copies.begin(), variant.copies.end());
  remove_repeats(odd);
  return odd;
}

// All that sets the same copies apart must be fixed before any of them is shared.
void merge_by_copies(std::vector<NearMiss>& all) {
  std::vector<NearMiss> merged;
  std::map<std::vector<std::string>, size_t> numbers;
  for (NearMiss& miss : all) {
    std::vector<std::string> copies = odd_copies(miss);
    copies.push_back(miss.variants[0].copies[0]);
    const auto [entry, is_new] = numbers.try_emplace(std::move(copies), merged.size());
    if (is_new) {
      merged.push_back(std::move(miss));
      continue;
    }
    NearMiss& first = merged[entry->second];
    first.cost += miss.cost;
    first.others.push_back(miss.mismatch);
    std::ranges::move(miss.spreads_to, std::back_inserter(first.spreads_to));
  }
  all = std::move(merged);
}

void put_into_words(NearMiss& miss) {
  for (Variant& variant : miss.variants) remove_repeats(variant.copies);
  const std::vector<std::string> odd = odd_copies(miss);
  miss.summary =
      fmt::format("{} {} from {}", subject_of(odd), odd.size() == 1 ? "differs" : "differ",
                  subject_of({miss.variants[0].copies[0]}));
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
        subject_of(refusal.copies), refusal.cost, refusal.summary,
        refusal.where.source.empty() ? "" : " at " + refusal.where.source, refusal.advice));
  }
  for (const Design& design : plan.designs) lines.push_back("by design: " + design.summary);
  return lines;
}

}  // namespace

std::string copy_label(const Graph& graph, uint32_t begin, uint32_t length) {
  const std::string_view module = main_module(graph, begin, begin + length);
  return std::string(module.empty() ? graph.display_name(NodeId{begin}) : module);
}

std::vector<std::string> copy_labels(const Graph& graph, const Copies& copies) {
  std::vector<std::string> labels;
  std::map<std::string, size_t> counts;
  for (const uint32_t start : copies.starts)
    ++counts[labels.emplace_back(copy_label(graph, start, copies.length))];
  for (size_t copy = 0; copy < labels.size(); ++copy) {
    if (counts[labels[copy]] > 1)
      labels[copy] += fmt::format(" from {}", graph.display_name(NodeId{copies.starts[copy]}));
  }
  return labels;
}

std::string subject_of(const std::vector<std::string>& labels) {
  std::string text = brief_labels(labels);
  // The children of a Sequential have only numbers.
  if (text.empty() || text[0] < '0' || text[0] > '9') return text;
  return (labels.size() == 1 ? "module " : "modules ") + text;
}

std::string summary_line(const Analysis& analysis) {
  size_t calls = 0;
  for (const Body& body : analysis.bodies) calls += body.calls.size();
  return fmt::format(
      "nodes: {}, left to compile: {}, bodies: {}, calls: {}, mismatches: {}, refusals: {}",
      analysis.nodes, analysis.nodes_left, analysis.bodies.size(), calls,
      analysis.mismatches.size(), analysis.refusals.size());
}

void Explanations::enter_graph(bool is_root) {
  is_in_root_ = is_root;
  difference_numbers_.clear();
}

std::optional<uint32_t> Explanations::in_root(uint32_t position) const {
  return is_in_root_ ? std::optional(position) : std::nullopt;
}

NearMiss& Explanations::add_difference(const std::string& cause, const Difference& mismatch,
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
  // Two objects can print alike, and are two variants all the same.
  const bool prints_alike = mismatch.right.value == miss.variants[0].value;
  add_variant(prints_alike ? "another " + mismatch.right.value : mismatch.right.value,
              right_copies);
  miss.mismatch.right.value = miss.variants[1].value;
  return miss;
}

size_t Explanations::add_refusal(const NodeSequence& nodes, const Target& target,
                                 RefusalReason reason, NodeId node) {
  MismatchSide where = side_of(nodes.graph, node);
  where.value = nodes.graph.node(node).op->name();
  // One change mends all the uses of an operator, and both ends of every scope.
  const bool is_scope = reason == RefusalReason::splits_scope;
  const std::string cause =
      fmt::format("{} {} {}", to_string(reason), is_scope ? "" : where.value,
                  is_scope || reason == RefusalReason::unknown_operator ? "" : where.source);
  const auto [entry, is_new] = refusal_numbers_.try_emplace(cause, refusals_.size());
  if (is_new) {
    const RefusalWords words = words_for(reason, target, nodes.graph.node(node));
    refusals_.push_back({reason,
                         where,
                         {},
                         false,
                         0,
                         where.value + ' ' + words.problem,
                         words.advice,
                         in_root(index(node))});
  }
  return entry->second;
}

void Explanations::finish(const FoldOptions& options, Plan& plan) && {
  merge_by_copies(differences_);
  for (NearMiss& miss : differences_) put_into_words(miss);
  for (Refusal& refusal : refusals_) {
    remove_repeats(refusal.copies);
    if (refusal.reason != RefusalReason::unknown_operator || !options.why_unknown) continue;
    refusal.summary = refusal.where.value + ' ' + options.why_unknown(refusal.where.tag);
    refusal.advice =
        "If it computes only from its arguments, make it a custom operator with a fake kernel "
        "(torch.library.custom_op). Otherwise there is nothing to do.";
  }
  std::ranges::stable_sort(differences_, std::greater(), &NearMiss::cost);
  std::ranges::stable_sort(refusals_, std::greater(), &Refusal::cost);
  plan.mismatches = std::move(differences_);
  plan.refusals = std::move(refusals_);
  plan.designs = std::move(designs_);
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
