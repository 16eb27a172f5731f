// Equal encodings mean equal storage patterns, so what the first copy does with storages, all do.
// What lies around a copy, its scope and earlier changes of metadata, is checked for each.
#include "regions/safety.h"

#include <set>

namespace refold::detail {
namespace {

bool depends_on_data(const NodeSequence& nodes, ValueId id) {
  const ShapeEnv& shapes = nodes.encoder.program().mode().shapes();
  const Argument& value = nodes.facts.value(id);
  if (value.is_symbolic_scalar()) return shapes.depends_on_data(value.expr());
  if (!value.is_tensor() || !is_symbolic(value.tensor().meta)) return false;
  const TensorMeta& meta = shapes.context().meta(value.tensor().meta);
  const auto from_data = [&](SymInt size) {
    return size.is_symbolic() && shapes.depends_on_data(size.expr());
  };
  return from_data(meta.offset) || std::ranges::any_of(meta.sizes, from_data);
}

class Inspection {
 public:
  Inspection(const NodeSequence& nodes, const Copies& copies)
      : nodes_(nodes), copies_(copies), begin_(copies.starts[0]), end_(begin_ + copies.length) {}

  std::vector<Objection> run() && {
    for (uint32_t at = begin_; at < end_; ++at) check_node(at);
    check_scopes();
    if (!nodes_.changed_at.empty()) check_earlier_changes();
    // Keeping those nodes out changes what the pieces return, so that waits for the pieces.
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

  // PyTorch has no `invoke_subgraph` for a tensor that is lazily conjugated or negated.
  bool is_plain_tensor(ValueId id) const {
    const Argument& value = nodes_.facts.value(id);
    if (!value.is_tensor()) return false;
    const TensorMeta& meta = nodes_.encoder.program().context().meta(value.tensor().meta);
    return !meta.conjugate && !meta.negative;
  }

  void check_node(uint32_t at) {
    const NodeFacts& facts = nodes_.facts.nodes[at];
    if (facts.failed) return object(at, RefusalReason::failed_node);
    if (has(facts.effects, Effects::unknown)) return object(at, RefusalReason::unknown_operator);
    if (is_data_dependent(nodes_, at)) return object(at, RefusalReason::data_dependent);
    if (nodes_.graph.nodes()[at].op->higher_order == HigherOrder::with_effects &&
        nodes_.encoder.program().source()) {
      return object(at, RefusalReason::effect_token);
    }
    for (const StorageId written : nodes_.facts.written(NodeId{at})) {
      if (is_from_outside(nodes_.encoder.storage(written)))
        return object(at, RefusalReason::writes_input);
    }
    for (const Operand operand : nodes_.graph.operands(nodes_.graph.nodes()[at])) {
      if (!operand.is_value() || nodes_.defined_by(operand.value()) > begin_) continue;
      const Argument& value = nodes_.facts.value(operand.value());
      if (!is_plain_tensor(operand.value()) && value.kind() != ArgumentKind::integer &&
          value.kind() != ArgumentKind::sym_int) {
        return object(at, RefusalReason::unsupported_value);
      }
    }
    const bool changes_input = facts.changed_metadata && [&] {
      const std::span<const Operand> operands = nodes_.graph.operands(nodes_.graph.nodes()[at]);
      return operands.empty() || !operands[0].is_value() ||
             is_from_outside(nodes_.encoder.storage(operands[0].value()));
    }();
    if (changes_input) object(at, RefusalReason::changes_metadata);
  }

  // Inside a vmap scope, metadata hides a dimension, so no boundary may lie there.
  bool is_sealed(uint32_t cut) const {
    for (uint32_t opened = nodes_.scope[cut]; opened != 0; opened = nodes_.scope[opened - 1]) {
      if (has(nodes_.graph.nodes()[opened - 1].op->effects, Effects::opens_scope)) return true;
    }
    return false;
  }

  void check_scopes() {
    if (nodes_.scope.empty()) return;
    std::vector<uint32_t> unclosed;
    for (uint32_t at = begin_; at < end_; ++at) {
      const Effects effects = nodes_.facts.nodes[at].effects;
      if (unclosed.empty() && (is_sealed(at) || has(effects, Effects::closes_scope))) {
        object(at, RefusalReason::splits_scope);
      } else if (has(effects, Effects::opens_scope)) {
        unclosed.push_back(at);
      } else if (has(effects, Effects::closes_scope)) {
        unclosed.pop_back();
      }
    }
    for (const uint32_t at : unclosed) object(at, RefusalReason::splits_scope);
  }

  // The metadata that was compared is that of each value's definition.
  void check_earlier_changes() {
    for (const uint32_t start : copies_.starts) {
      for (uint32_t offset = 0; offset < copies_.length; ++offset) {
        for (const Operand operand : nodes_.graph.operands(nodes_.graph.nodes()[start + offset])) {
          if (operand.is_value() && nodes_.is_changed_before(operand.value(), start)) {
            object(begin_ + offset, RefusalReason::changes_metadata);
          }
        }
      }
    }
  }

  void check_outputs() {
    const std::vector<ValueId> outputs = nodes_.outputs(copies_);
    std::set<uint32_t> returned;
    for (const ValueId output : outputs) {
      const uint32_t producer = nodes_.defined_by(output) - 1;
      const uint32_t storage = nodes_.encoder.storage(output);
      if (!is_plain_tensor(output)) {
        object(producer, RefusalReason::unsupported_value);
      } else if (is_from_outside(storage)) {
        object(producer, RefusalReason::result_aliases_input);
      } else if (!returned.insert(storage).second) {
        object(producer, RefusalReason::results_alias);
      } else if (nodes_.is_changed_before(output, end_)) {
        object(nodes_.changed_at[index(output)], RefusalReason::changes_metadata);
      }
    }
    if (outputs.empty()) object(end_ - 1, RefusalReason::no_results);
  }

  const NodeSequence& nodes_;
  const Copies& copies_;
  uint32_t begin_;
  uint32_t end_;
  std::vector<Objection> found_;
};

}  // namespace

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

std::vector<Objection> find_objections(const NodeSequence& nodes, const Copies& copies) {
  return Inspection(nodes, copies).run();
}

std::vector<Objection> find_partial_gradients(const NodeSequence& nodes, const Copies& copies,
                                              std::span<const std::vector<ValueId>> operands,
                                              const FoldOptions& options) {
  if (!options.find_partial_gradient) return {};
  const std::vector<ValueId> outputs = nodes.outputs(copies);
  FoldOptions::Tags operand_tags;
  FoldOptions::Tags result_tags(outputs.size());
  for (size_t copy = 0; copy < copies.starts.size(); ++copy) {
    operand_tags.clear();
    for (const ValueId operand : operands[copy])
      operand_tags.push_back(nodes.graph.label(operand).tag);
    std::ranges::transform(outputs, result_tags.begin(), [&](ValueId output) {
      return nodes.graph.label(nodes.counterpart(output, copies.starts[0], copies.starts[copy]))
          .tag;
    });
    if (const std::optional<size_t> position =
            options.find_partial_gradient(operand_tags, result_tags)) {
      return {{nodes.defined_by(outputs.at(*position)) - 1 - copies.starts[0],
               RefusalReason::partial_gradient}};
    }
  }
  return {};
}

std::optional<Objection> remove_copies_with_lost_effects(
    const NodeSequence& nodes, Copies& copies, std::span<const std::vector<ValueId>> operands) {
  const auto facts = std::span(nodes.facts.nodes).subspan(copies.starts[0], copies.length);
  const auto effect = std::ranges::find_if(facts, [](const NodeFacts& node) {
    return has(node.effects, Effects::random | Effects::ordered);
  });
  if (effect == facts.end()) return std::nullopt;
  std::optional<Objection> objection;
  std::set<std::vector<ValueId>> seen;
  std::vector<uint32_t> kept;
  for (size_t copy = 0; copy < copies.starts.size(); ++copy) {
    const bool is_used = !nodes.outputs({copies.length, {copies.starts[copy]}}).empty();
    if (is_used && seen.insert(operands[copy]).second) {
      kept.push_back(copies.starts[copy]);
    } else {
      objection = {static_cast<uint32_t>(effect - facts.begin()),
                   is_used ? RefusalReason::repeated_effect : RefusalReason::no_results};
    }
  }
  copies.starts = std::move(kept);
  return objection;
}

}  // namespace refold::detail
