#include "explain/explanations.h"

#include <array>
#include <set>

#include "ir/main_module.h"
#include "refold/logging/channel.h"
#include "refold/logging/trace.h"

namespace refold::detail {
namespace {

std::string advice_for(const Mismatch& mismatch) {
  const auto concerns = [&](std::string_view property) {
    return mismatch.path.find(property) != std::string::npos;
  };
  switch (mismatch.kind) {
    case MismatchKind::op:
      return "Run the same operators in each copy, or move the odd one out of the block.";
    case MismatchKind::constant:
      return "Give each copy the same value, or keep it in a tensor, such as a buffer, to share "
             "the body.";
    case MismatchKind::wiring:
      return "Connect the values in the same way in each copy to share the body.";
    case MismatchKind::aliasing:
      return "Clone the tensor before the block, so that each copy gets inputs that overlap alike.";
    case MismatchKind::settings:
      return "Run each copy under the same grad mode and autocast to share the body.";
    case MismatchKind::effects:
      return "Give the node the same writes and effects in each copy to share the body.";
    case MismatchKind::metadata: break;
  }
  if (concerns(", dtype")) return "Cast it before the block to share the body.";
  if (concerns(", device")) return "Move it to one device before the block to share the body.";
  if (concerns(", requires_grad"))
    return "Make it require a gradient in all copies or in none, or trace under torch.no_grad().";
  if (concerns(", stride") || concerns(", offset"))
    return "Pass a contiguous copy of it to each block to share the body.";
  return "Copies with other shapes need a body of their own; give them one shape to share it.";
}

struct RefusalWords {
  const char* problem;
  const char* advice;
};

// By `RefusalReason`.
constexpr std::array<RefusalWords, 13> refusal_words = {{
    {"writes to a tensor from outside the region",
     "Return the new value instead of writing in place, or export after run_decompositions()."},
    {"gives a view of an input, which a region may not return",
     "Take the view outside the block, or clone it."},
    {"gives a result that shares memory with another",
     "Clone one of the two, or take the view outside the block."},
    {"lies in a scope that the region would not hold whole",
     "Open and close the scope within one block."},
    {"has no schema, so it may do anything",
     "If it has no effects and returns fresh tensors, declare it pure (--pure), or register its "
     "schema."},
    {"could not be propagated", "Fix the error that is reported for it."},
    {"makes or asserts on a value that depends on data",
     "Keep the shapes fixed, for example by masking instead of selecting."},
    {"uses a tensor whose metadata changes in place",
     "Use the operator that returns a view instead of the in-place one."},
    {"passes a value across the boundary that is not a plain tensor",
     "Compute that value before the first block."},
    {"ends a region whose results nothing uses", "Remove the unused computation."},
    {"has an effect, and two calls with equal operands could be merged",
     "Give each copy an operand of its own."},
    {"takes an effect token, which PyTorch cannot load from inside a body",
     "Fold the program before run_decompositions(), or move the effect out of the block."},
    {"gives a result whose gradient may be missing or conjugated, which a call's backward pass "
     "cannot take",
     "Compute it outside the block, or under torch.no_grad()."},
}};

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
  miss.advice = advice_for(miss.mismatch);
}

std::vector<std::string> log_lines(const Analysis& analysis) {
  std::vector<std::string> lines;
  lines.reserve(analysis.mismatches.size() + analysis.refusals.size());
  for (const NearMiss& miss : analysis.mismatches) {
    lines.push_back(fmt::format("not shared: {}, which costs {} nodes: {}. {}", miss.summary,
                                miss.cost, to_string(miss.mismatch), miss.advice));
  }
  for (const Refusal& refusal : analysis.refusals) {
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

void Explanations::add_difference(const std::string& cause, const Mismatch& mismatch,
                                  std::span<const std::string> left_copies,
                                  std::span<const std::string> right_copies, uint64_t cost) {
  const auto [entry, is_new] = difference_numbers_.try_emplace(cause, differences_.size());
  if (is_new) differences_.push_back({mismatch});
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
  const NodeId node{kept.repeat.starts[0] + kept.offset};
  MismatchSide where = side_of(nodes.graph, node);
  where.value = nodes.graph.node(node).op->name();
  const std::string cause =
      fmt::format("{} {} {}", to_string(kept.reason), where.value, where.source);
  const auto [entry, is_new] = refusal_numbers_.try_emplace(cause, refusals_.size());
  if (is_new) {
    const RefusalWords& words = refusal_words.at(static_cast<size_t>(kept.reason));
    refusals_.push_back(
        {kept.reason, where, {}, shrunk, 0, where.value + ' ' + words.problem, words.advice});
  }
  Refusal& refusal = refusals_[entry->second];
  refusal.cost += cost;
  for (const uint32_t start : kept.repeat.starts)
    refusal.copies.push_back(copy_label(nodes.graph, start, kept.repeat.length));
}

void Explanations::finish(const FoldOptions& options, Analysis& analysis) && {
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
  analysis.mismatches = std::move(differences_);
  analysis.refusals = std::move(refusals_);
  if (channels::hierarchical_compile.enabled()) {
    for (const std::string& line : log_lines(analysis))
      channels::hierarchical_compile.write(Level::info, line);
  }
  trace_artifact("mismatches", [&] {
    std::string text;
    for (const std::string& line : log_lines(analysis)) text += printable(line) + '\n';
    return text.empty() ? "none\n" : text;
  });
}

}  // namespace refold::detail
