// The rules that concern a family's calls as a whole: their seals, effects and gradients.
#include "regions/safety.h"

#include <set>

#include "regions/objections.h"

namespace refold::detail {
namespace {

void keep_copies(EqualCopies& copies, const std::vector<bool>& is_kept) {
  EqualCopies kept{{copies.length}};
  for (size_t copy = 0; copy < copies.starts.size(); ++copy) {
    if (!is_kept[copy]) continue;
    kept.starts.push_back(copies.starts[copy]);
    kept.operands.push_back(std::move(copies.operands[copy]));
  }
  copies = std::move(kept);
}

std::vector<ValueId> results_of_copy(const NodeSequence& nodes, const Copies& copies, size_t copy,
                                     std::vector<ValueId> outputs) {
  for (ValueId& output : outputs)
    output = nodes.counterpart(output, copies.starts[0], copies.starts[copy]);
  return outputs;
}

}  // namespace

Safety::Safety(const NodeSequence& nodes, const Target& target, std::optional<GradientPaths> paths)
    : nodes_(nodes), target_(target), seals_(find_seals(nodes, target)), paths_(std::move(paths)) {
  if (target.is_differentiated) gradients_.emplace(nodes);
}

std::optional<Objection> Safety::remove_sealed_copies(EqualCopies& copies) const {
  if (seals_.by_cut.empty()) return std::nullopt;
  const auto has_open_ends = [&](uint32_t start) {
    return !is_sealed(start) && !is_sealed(start + copies.length);
  };
  const bool most_are_open =
      2 * std::ranges::count_if(copies.starts, has_open_ends) > std::ssize(copies.starts);
  std::optional<Objection> objection;
  std::vector<bool> is_kept;
  for (const uint32_t start : copies.starts) {
    const auto cuts = std::span(seals_.by_cut).subspan(start, copies.length + 1);
    is_kept.push_back(most_are_open ? has_open_ends(start)
                                    : std::ranges::count_if(cuts, std::logical_not()) >= 2);
    if (is_kept.back() || objection) continue;
    const Seal& seal = cuts.front() ? *cuts.front() : *cuts.back();
    objection = {0, seal.reason, seal.node};
  }
  keep_copies(copies, is_kept);
  return objection;
}

std::vector<Objection> Safety::objections(const EqualCopies& copies) const {
  std::vector<Objection> found = find_objections(nodes_, target_, seals_, copies);
  if (!found.empty()) return found;
  return paths_ ? dead_ends(copies) : partial_gradients(copies);
}

// A compiled body takes a missing gradient for zero, which becomes NaN behind a `sqrt`. If no
// result gets one, its backward pass never runs.
std::vector<Objection> Safety::dead_ends(const EqualCopies& copies) const {
  const std::vector<ValueId> outputs = nodes_.outputs(copies);
  for (size_t copy = 0; copy < copies.starts.size() && outputs.size() > 1; ++copy) {
    const std::vector<ValueId> results = results_of_copy(nodes_, copies, copy, outputs);
    const auto dead =
        std::ranges::find_if(results, [&](ValueId it) { return paths_->is_dead_end(it); });
    if (dead != results.end() &&
        std::ranges::any_of(results, [&](ValueId it) { return paths_->is_reached(it); })) {
      return {
          {nodes_.defined_by(*dead) - 1 - copies.starts[copy], RefusalReason::partial_gradient}};
    }
  }
  return {};
}

bool Safety::has_tensor_operand(const EqualCopies& copies) const {
  return std::ranges::any_of(copies.operands[0],
                             [&](ValueId input) { return nodes_.meta(input) != nullptr; });
}

bool Safety::takes_gradient(std::span<const ValueId> operands) const {
  return gradients_ && std::ranges::any_of(operands, [&](ValueId operand) {
           return gradients_->may_need_gradient(operand);
         });
}

// The backward pass of `invoke_subgraph` wants one plain gradient for each floating result.
std::optional<size_t> Safety::partial_gradient(std::span<const ValueId> operands,
                                               std::span<const ValueId> results) const {
  if (!takes_gradient(operands)) return std::nullopt;
  // The last result is the one that goes on to the next block.
  std::optional<uint32_t> usual;
  for (size_t at = results.size(); at-- > 0;) {
    const TensorMeta& meta = *nodes_.meta(results[at]);
    if (category(meta.dtype) < DTypeCategory::floating) continue;
    const uint32_t outputs = gradients_->reached_from(results[at]);
    if (category(meta.dtype) == DTypeCategory::complex || !meta.requires_grad) return at;
    if (outputs == Gradients::no_outputs || usual.value_or(outputs) != outputs) return at;
    usual = outputs;
  }
  return std::nullopt;
}

std::vector<Objection> Safety::partial_gradients(const EqualCopies& copies) const {
  if (target_.detaches_results || !gradients_) return {};
  const std::vector<ValueId> outputs = nodes_.outputs(copies);
  for (size_t copy = 0; copy < copies.starts.size(); ++copy) {
    if (const std::optional<size_t> position = partial_gradient(
            copies.operands[copy], results_of_copy(nodes_, copies, copy, outputs))) {
      return {{nodes_.defined_by(outputs.at(*position)) - 1 - copies.starts[0],
               RefusalReason::partial_gradient}};
    }
  }
  return {};
}

std::vector<uint32_t> Safety::unreached(std::span<const ValueId> results) const {
  std::vector<uint32_t> positions;
  for (uint32_t at = 0; at < results.size(); ++at) {
    if (nodes_.meta(results[at]) != nullptr && gradients_->may_need_gradient(results[at]) &&
        gradients_->reached_from(results[at]) == Gradients::no_outputs) {
      positions.push_back(at);
    }
  }
  return positions;
}

// A function detaches the results that no gradient reaches, so all its calls must agree on those.
std::optional<Objection> Safety::remove_other_gradients(EqualCopies& copies) const {
  if (!gradients_ || !target_.detaches_results) return std::nullopt;
  const std::vector<ValueId> outputs = nodes_.outputs(copies);
  std::vector<std::vector<uint32_t>> patterns;
  patterns.reserve(copies.starts.size());
  for (size_t copy = 0; copy < copies.starts.size(); ++copy)
    patterns.push_back(unreached(results_of_copy(nodes_, copies, copy, outputs)));
  const std::vector<uint32_t>& usual = patterns[(patterns.size() - 1) / 2];
  std::vector<bool> is_kept;
  std::vector<uint32_t> odd;
  for (const std::vector<uint32_t>& pattern : patterns) {
    is_kept.push_back(pattern == usual);
    std::ranges::set_symmetric_difference(pattern, usual, std::back_inserter(odd));
  }
  if (odd.empty()) return std::nullopt;
  const Objection objection{nodes_.defined_by(outputs[odd[0]]) - 1 - copies.starts[0],
                            RefusalReason::partial_gradient};
  keep_copies(copies, is_kept);
  return objection;
}

bool Safety::could_lose_effect(uint32_t begin, uint32_t end) const {
  return target_.may_lose_calls &&
         std::any_of(nodes_.facts.nodes.begin() + begin, nodes_.facts.nodes.begin() + end,
                     [](const NodeFacts& node) {
                       return has(node.effects, Effects::random | Effects::ordered);
                     });
}

// A compiler takes a call for pure, so it may drop one that is unused, or merge two.
std::optional<Objection> Safety::remove_lost_effects(EqualCopies& copies) const {
  const uint32_t first = copies.starts[0];
  uint32_t offset = 0;
  while (offset < copies.length && !could_lose_effect(first + offset, first + offset + 1)) ++offset;
  if (offset == copies.length) return std::nullopt;
  std::optional<Objection> objection;
  std::set<std::vector<ValueId>> seen;
  std::vector<bool> is_kept;
  for (size_t copy = 0; copy < copies.starts.size(); ++copy) {
    const bool is_used = !nodes_.outputs({copies.length, {copies.starts[copy]}}).empty();
    is_kept.push_back(is_used && seen.insert(copies.operands[copy]).second);
    if (!is_kept.back())
      objection = {offset, is_used ? RefusalReason::repeated_effect : RefusalReason::no_results};
  }
  keep_copies(copies, is_kept);
  return objection;
}

std::optional<Objection> Safety::remove_unsafe_calls(EqualCopies& copies) const {
  const std::optional<Objection> gradients = remove_other_gradients(copies);
  const std::optional<Objection> effects = remove_lost_effects(copies);
  return gradients ? gradients : effects;
}

void Safety::protect(std::span<const Run> runs, PlannedGraph& body) const {
  if (gradients_) protect_gradients(runs, body);
  const auto precedes_write = [&](const Run& run) {
    const auto is_written = [&](ValueId value) { return nodes_.is_written_from(value, run.end); };
    return std::ranges::any_of(run.operands, is_written) ||
           std::ranges::any_of(run.results, is_written);
  };
  // Where no view may be returned, such a result has been refused already.
  const bool may_return_identities = target_.may_lose_identities && target_.returns_views;
  if (!may_return_identities || std::ranges::none_of(runs, precedes_write)) return;
  const Run& first = runs.front();
  const auto storage_of = [&](ValueId value) { return nodes_.storage(value); };
  for (uint32_t at = 0; at < first.results.size(); ++at) {
    const uint32_t storage = storage_of(first.results[at]);
    if (storage != RegionEncoder::no_storage && nodes_.storage_defined_by[storage] > first.begin &&
        std::ranges::count(first.results, storage, storage_of) == 1) {
      body.separate_results.push_back(at);
    }
  }
}

void Safety::protect_gradients(std::span<const Run> runs, PlannedGraph& body) const {
  const Run& first = runs.front();
  const bool has_backward = takes_gradient(first.operands);
  if (target_.detaches_results) body.detached_results = unreached(first.results);
  std::set<uint32_t> written;
  for (uint32_t at = first.begin; at < first.end; ++at) {
    for (const StorageId storage : nodes_.facts.written(NodeId{at}))
      written.insert(nodes_.encoder.storage(storage));
  }
  for (uint32_t at = 0; at < first.operands.size(); ++at) {
    if (nodes_.meta(first.operands[at]) == nullptr) continue;
    const bool is_written = written.contains(nodes_.storage(first.operands[at]));
    bool is_copied = false;
    bool is_written_back = false;
    for (const Run& run : runs) {
      const uint32_t storage = nodes_.storage(run.operands[at]);
      if (target_.writes_to_copies && nodes_.storage_defined_by[storage] > 0) {
        // Every function that writes to it makes a copy, so the others need none.
        is_written_back |= is_written;
      } else if (has_backward && is_written) {
        is_copied |= !seals_.needs_write_back.empty() && seals_.needs_write_back[storage];
      } else if (has_backward) {
        is_copied |= nodes_.is_written_from(run.operands[at], run.end);
      }
    }
    if (is_copied) body.copied_operands.push_back(at);
    if (is_written_back || (is_copied && is_written)) body.written_back.push_back(at);
  }
}

}  // namespace refold::detail
