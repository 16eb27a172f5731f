// Equal encodings mean equal storage patterns, so what the first copy does with storages, all do.
// What lies around a copy, its seals and earlier changes of metadata, is checked for each.
#include "regions/objections.h"

#include <set>

#include "regions/identities.h"

namespace refold::detail {
namespace {

class Inspection {
 public:
  Inspection(const NodeSequence& nodes, const Target& target, const Copies& copies)
      : nodes_(nodes),
        target_(target),
        copies_(copies),
        begin_(copies.starts[0]),
        end_(begin_ + copies.length) {}

  std::vector<Objection> run(const Seals& seals) && {
    for (uint32_t at = begin_; at < end_; ++at) {
      if (const std::optional<RefusalReason> reason = reason_against(at)) object(at, *reason);
    }
    if (!nodes_.scope.empty()) check_scopes();
    if (!nodes_.changed_at.empty()) check_earlier_changes();
    // Keeping those nodes out changes the ends and what the pieces return, so that waits.
    if (found_.empty() && !seals.by_cut.empty()) check_ends(seals);
    if (found_.empty()) check_outputs();
    std::ranges::stable_sort(found_, {}, &Objection::offset);
    const auto repeated = std::ranges::unique(found_, {}, &Objection::offset);
    found_.erase(repeated.begin(), repeated.end());
    return std::move(found_);
  }

 private:
  void object(uint32_t position, RefusalReason reason) {
    found_.push_back({position - begin_, reason});
  }

  bool is_from_outside(uint32_t storage) const {
    return storage == RegionEncoder::no_storage || nodes_.storage_defined_by[storage] <= begin_;
  }

  // PyTorch has no `invoke_subgraph` for a tensor that is lazily conjugated or negated, and a call
  // saves its operands for its backward pass, which an inference tensor forbids.
  bool is_plain_tensor(ValueId id) const {
    const TensorMeta* meta = nodes_.meta(id);
    return meta != nullptr && !meta->conjugate && !meta->negative &&
           !(meta->inference && target_.is_differentiated);
  }

  std::optional<RefusalReason> reason_against(uint32_t at) const {
    using enum RefusalReason;
    const NodeFacts& facts = nodes_.facts.nodes[at];
    const Node& node = nodes_.graph.nodes()[at];
    if (facts.failed) return failed_node;
    if (has(facts.effects, Effects::unknown)) return unknown_operator;
    if (!target_.holds_data_dependence && is_data_dependent(nodes_, at)) return data_dependent;
    if (!target_.holds_ordered_effects && has(facts.effects, Effects::ordered)) return effect_token;
    if (!target_.holds_draws && has(facts.effects, Effects::random)) return order_of_draws;
    if (!target_.holds_scopes && has(facts.effects, Effects::opens_scope | Effects::closes_scope))
      return splits_scope;
    for (const StorageId written : nodes_.facts.written(NodeId{at})) {
      if (!target_.writes_operands && is_from_outside(nodes_.encoder.storage(written)))
        return writes_input;
    }
    const std::span<const Operand> operands = nodes_.graph.operands(node);
    for (const Operand operand : operands) {
      // Only the higher-order operators that have rules are known to work inside a body.
      if (!target_.holds_inner_graphs && operand.kind() == Operand::Kind::graph &&
          is_observed(node))
        return inner_graph;
      if (target_.passes_live_values || !operand.is_value() ||
          nodes_.defined_by(operand.value()) > begin_)
        continue;
      const ArgumentKind kind = nodes_.facts.value(operand.value()).kind();
      if (!is_plain_tensor(operand.value()) && kind != ArgumentKind::integer &&
          kind != ArgumentKind::sym_int) {
        return unsupported_value;
      }
    }
    if (!target_.holds_metadata_changes && facts.changed_metadata &&
        (operands.empty() || !operands[0].is_value() ||
         is_from_outside(nodes_.storage(operands[0].value())))) {
      return changes_metadata;
    }
    return std::nullopt;
  }

  // A region holds a scope whole, or lies inside it or outside it.
  void check_scopes() {
    std::vector<uint32_t> unclosed;
    for (uint32_t at = begin_; at < end_; ++at) {
      const Effects effects = nodes_.facts.nodes[at].effects;
      if (has(effects, Effects::opens_scope)) {
        unclosed.push_back(at);
      } else if (has(effects, Effects::closes_scope)) {
        if (unclosed.empty()) object(at, RefusalReason::splits_scope);
        if (!unclosed.empty()) unclosed.pop_back();
      }
    }
    for (const uint32_t at : unclosed) object(at, RefusalReason::splits_scope);
  }

  // Each end moves inwards to the first cut that is open in every copy.
  void check_ends(const Seals& seals) {
    const auto seal_at = [&](uint32_t offset) -> const Seal* {
      for (const uint32_t start : copies_.starts) {
        if (const Seal* seal = seals.at(start + offset)) return seal;
      }
      return nullptr;
    };
    for (uint32_t cut = 0; cut < copies_.length && seal_at(cut) != nullptr; ++cut)
      found_.push_back({cut, seal_at(cut)->reason, seal_at(cut)->node, cut == 0});
    for (uint32_t cut = copies_.length; cut > 0 && seal_at(cut) != nullptr; --cut)
      found_.push_back({cut - 1, seal_at(cut)->reason, seal_at(cut)->node, cut == copies_.length});
  }

  // The metadata that was compared is that of each value's definition.
  void check_earlier_changes() {
    for (const uint32_t start : copies_.starts) {
      for (uint32_t offset = 0; offset < copies_.length; ++offset) {
        for (const Operand operand : nodes_.graph.operands(nodes_.graph.nodes()[start + offset])) {
          if (operand.is_value() && nodes_.is_changed_before(operand.value(), start))
            object(begin_ + offset, RefusalReason::changes_metadata);
        }
      }
    }
  }

  void check_outputs() {
    const std::vector<ValueId> outputs = nodes_.outputs(copies_);
    std::set<uint32_t> returned;
    for (const ValueId output : outputs) {
      const uint32_t producer = nodes_.defined_by(output) - 1;
      const uint32_t storage = target_.may_lose_identities
                                   ? storage_without_identities(nodes_, output, begin_)
                                   : nodes_.storage(output);
      const TensorMeta* meta = nodes_.meta(output);
      if (!target_.passes_live_values && !is_plain_tensor(output)) {
        object(producer, RefusalReason::unsupported_value);
      } else if (meta == nullptr) {
        continue;
      } else if (!target_.returns_views && is_from_outside(storage)) {
        object(producer, RefusalReason::result_aliases_input);
      } else if (!target_.returns_views && !returned.insert(storage).second) {
        object(producer, RefusalReason::results_alias);
      } else if (!target_.holds_metadata_changes && nodes_.is_changed_before(output, end_)) {
        object(nodes_.changed_at[index(output)], RefusalReason::changes_metadata);
      } else if (!target_.returns_offsets && meta->offset != 0) {
        object(producer, RefusalReason::storage_offset);
      }
    }
    const auto facts = std::span(nodes_.facts.nodes).subspan(begin_, copies_.length);
    const bool may_write_outside =
        target_.writes_operands && std::ranges::any_of(facts, &NodeFacts::write_count);
    if (outputs.empty() && !may_write_outside) object(end_ - 1, RefusalReason::no_results);
  }

  const NodeSequence& nodes_;
  const Target& target_;
  const Copies& copies_;
  uint32_t begin_;
  uint32_t end_;
  std::vector<Objection> found_;
};

}  // namespace

std::vector<Objection> find_objections(const NodeSequence& nodes, const Target& target,
                                       const Seals& seals, const Copies& copies) {
  return Inspection(nodes, target, copies).run(seals);
}

bool is_data_dependent(const NodeSequence& nodes, uint32_t position) {
  const Node& node = nodes.graph.nodes()[position];
  // Even where refold knows the contents, a compiler that traces the body does not.
  if (node.result_count == 1 && !nodes.facts.value(node.result()).is_tensor() &&
      (node.op->name() == "aten.item" || node.op->name() == "aten._local_scalar_dense")) {
    return true;
  }
  bool gives = false;
  for (uint32_t at = 0; at < node.result_count; ++at)
    gives = gives || depends_on_data(nodes, node.result(at));
  const bool asserts = has(nodes.facts.nodes[position].effects, Effects::ordered);
  if (!gives && !asserts) return false;
  const bool takes = std::ranges::any_of(nodes.graph.operands(node), [&](Operand operand) {
    return operand.is_value() && depends_on_data(nodes, operand.value());
  });
  return takes ? asserts : gives;
}

}  // namespace refold::detail
