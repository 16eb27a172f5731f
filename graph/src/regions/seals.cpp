// Each rule seals a range of cuts. An objection is about what a region holds; a seal is about what
// goes on across its boundary, whichever nodes take part.
#include "regions/seals.h"

#include <fmt/format.h>

#include <numeric>

namespace refold::detail {
namespace {

class Sealer {
 public:
  Sealer(const NodeSequence& nodes, const Target& target) : nodes_(nodes), target_(target) {}

  Seals run() && {
    if (!nodes_.scope.empty()) seal_scopes();
    if (target_.has_ambient_state) {
      for (uint32_t at = 0; at < nodes_.size(); ++at) seal_around_node(at);
    }
    if (target_.passes_live_values) seal_unpassable_values();
    if (target_.needs_independent_operands) {
      seal_before_writes();
      if (target_.is_differentiated) find_write_backs();
    }
    for (uint32_t at = 0; target_.is_differentiated && at < nodes_.size(); ++at)
      seal_before_sparse_gradient(at);
    return std::move(seals_);
  }

 private:
  // From `first` up to `end`. A union-find over the cuts skips those that are sealed already.
  void seal(uint32_t first, uint32_t end, RefusalReason reason, uint32_t node) {
    first = std::max(first, 1U);
    end = std::min(end, nodes_.size());
    if (first >= end) return;
    if (seals_.by_cut.empty()) {
      seals_.by_cut.resize(nodes_.size() + 1);
      next_open_.resize(nodes_.size() + 1);
      std::iota(next_open_.begin(), next_open_.end(), 0);
    }
    for (uint32_t cut = first; cut < end;) {
      if (next_open_[cut] == cut) {
        seals_.by_cut[cut] = {reason, node};
        next_open_[cut] = cut + 1;
      }
      cut = next_open_[cut] = next_open_[next_open_[cut]];
    }
  }

  void leave_whole(uint32_t node, std::string_view why) {
    if (!target_.needs_independent_operands || !seals_.obstacle.empty()) return;
    const Node& cause = nodes_.graph.nodes()[node];
    const std::string_view line = cause.location != nullptr ? cause.location->source : "";
    seals_.obstacle =
        fmt::format("{} {}{}{}", cause.op->name(), why, line.empty() ? "" : " at ", line);
  }

  // Inside vmap, metadata hides a dimension.
  void seal_scopes() {
    std::vector<uint32_t> open;
    for (uint32_t at = 0; at <= nodes_.size(); ++at) {
      const bool is_end = at == nodes_.size();
      const Effects effects = is_end ? Effects::none : nodes_.facts.nodes[at].effects;
      if (has(effects, Effects::opens_scope)) open.push_back(at);
      while (!open.empty() && (is_end || has(effects, Effects::closes_scope))) {
        const Node& opener = nodes_.graph.nodes()[open.back()];
        const ScopeKind kind =
            is_observed(opener) ? opener.observation->scope : ScopeKind::transform;
        if (kind > target_.enters || (is_end && target_.needs_closed_scopes))
          seal(open.back() + 1, at + 1, RefusalReason::splits_scope, open.back());
        open.pop_back();
        if (!is_end) break;
      }
    }
  }

  void seal_around_node(uint32_t at) {
    const Node& node = nodes_.graph.nodes()[at];
    const NodeFacts& facts = nodes_.facts.nodes[at];
    const bool is_unknown = has(facts.effects, Effects::unknown) && !facts.failed;
    // Dynamo's example of a tensor is changed too, so no record of it can be trusted.
    const bool spoils_examples = facts.changed_metadata && is_observed(node);
    if (!is_unknown && !spoils_examples) return;
    const RefusalReason reason =
        is_unknown ? RefusalReason::unknown_operator : RefusalReason::changes_metadata;
    bool has_tensor = false;
    for (const Operand operand : nodes_.graph.operands(node)) {
      const TensorMeta* meta = operand.is_value() ? nodes_.meta(operand.value()) : nullptr;
      if (meta == nullptr) continue;
      has_tensor = true;
      const uint32_t storage = nodes_.storage(operand.value());
      if (nodes_.storage_defined_by[storage] == 0)
        leave_whole(at, is_unknown ? "may do anything to an input" : "changes an input's metadata");
      if (spoils_examples || target_.passes_live_values)
        seal(nodes_.storage_defined_by[storage], storage_used_until(storage), reason, at);
      // It may differentiate all that leads to it, as `torch.autograd.grad` does.
      if (is_unknown && meta->requires_grad && target_.is_differentiated) {
        seal(0, at + 1, reason, at);
        leave_whole(at, "may do anything to a gradient");
      }
    }
    for (uint32_t result = 0; result < node.result_count; ++result) {
      const Argument& value = nodes_.facts.value(node.result(result));
      has_tensor = has_tensor || value.is_tensor() || value.is_symbolic_scalar();
    }
    // Operators leave the ambient state alone, but a Python function without tensors may not.
    if (!has_tensor && (is_observed(node) || node.op->name().starts_with("torch.")))
      seal(at + 1, nodes_.size(), reason, at);
  }

  bool has_sparse_gradient(const Node& node) const {
    if (is_observed(node)) return node.observation->has_sparse_gradient;
    const Context& context = nodes_.encoder.program().context();
    const std::vector<Parameter>& parameters = node.op->schema.parameters;
    bool found = false;
    for_each_argument(nodes_.graph.operands(node), [&](size_t at, std::span<const Operand> given) {
      found |= given[0].kind() == Operand::Kind::constant && at < parameters.size() &&
               (parameters[at].name == "sparse" || parameters[at].name == "sparse_grad") &&
               context.constant(given[0].constant()) == Argument(true);
    });
    return found;
  }

  // A call's backward pass is compiled for dense gradients. A sparse one stays sparse through much
  // of what has led to its tensor, so all that must be in one function with the node.
  void seal_before_sparse_gradient(uint32_t at) {
    const Node& node = nodes_.graph.nodes()[at];
    if (!has_sparse_gradient(node)) return;
    for (const Operand operand : nodes_.graph.operands(node)) {
      const TensorMeta* meta = operand.is_value() ? nodes_.meta(operand.value()) : nullptr;
      if (meta != nullptr && meta->requires_grad &&
          (nodes_.defined_by(operand.value()) > 0 || !target_.passes_live_values)) {
        seal(0, at + 1, RefusalReason::unsupported_value, at);
      }
    }
  }

  uint32_t storage_used_until(uint32_t storage) {
    if (storage_used_until_.empty()) {
      storage_used_until_.resize(nodes_.encoder.storage_count());
      for (uint32_t at = 0; at < nodes_.graph.value_count(); ++at) {
        const uint32_t own = nodes_.storage(ValueId{at});
        if (own != RegionEncoder::no_storage)
          storage_used_until_[own] = std::max(storage_used_until_[own], nodes_.used_until[at]);
      }
    }
    return storage_used_until_[storage];
  }

  void seal_unpassable_values() {
    for (uint32_t at = 0; at < nodes_.graph.value_count(); ++at) {
      const ValueId value{at};
      const uint32_t defined = nodes_.defined_by(value);
      const TensorMeta* meta = nodes_.meta(value);
      const ArgumentKind kind = nodes_.facts.value(value).kind();
      const bool is_passable = meta != nullptr
                                   ? !meta->conjugate && !meta->negative && !meta->inference
                                   : kind == ArgumentKind::integer || kind == ArgumentKind::sym_int;
      if (depends_on_data(nodes_, value)) {
        if (defined == 0) seals_.obstacle = "a size of an input depends on data";
        seal(defined, nodes_.used_until[at], RefusalReason::data_dependent,
             std::max(defined, 1U) - 1);
      } else if (!is_passable && defined > 0) {
        seal(defined, nodes_.used_until[at], RefusalReason::unsupported_value, defined - 1);
      }
    }
  }

  // A function is compiled for operands that do not overlap. In training it may keep its results
  // for its backward pass, where eager execution would not. So a later function writes to a copy,
  // which must stand for the whole storage and be made with gradients on.
  void seal_before_writes() {
    const Program& program = nodes_.encoder.program();
    // By storage, the last cut so far across which one of its values lives. An input always does.
    std::vector<uint32_t> lives_until(nodes_.encoder.storage_count());
    for (const ValueId input : nodes_.graph.inputs()) {
      if (!nodes_.is_written_from(input, 0)) continue;
      if (std::exchange(lives_until[nodes_.storage(input)], UINT32_MAX) != 0)
        leave_whole(nodes_.written_until[nodes_.storage(input)] - 1,
                    "writes to inputs that overlap");
    }
    for (uint32_t at = 0; at < nodes_.graph.value_count(); ++at) {
      const ValueId value{at};
      const uint32_t defined = nodes_.defined_by(value);
      if (defined == 0 || !nodes_.is_written_from(value, defined)) continue;
      const uint32_t written_until = nodes_.written_until[nodes_.storage(value)];
      uint32_t& others_until = lives_until[nodes_.storage(value)];
      const uint32_t end = std::min(nodes_.used_until[at], written_until);
      const bool may_be_copied = nodes_.storage_defined_by[nodes_.storage(value)] > 0 &&
                                 program.context().settings(program.settings()).grad_enabled;
      seal(defined, target_.is_differentiated && !may_be_copied ? end : std::min(end, others_until),
           RefusalReason::later_write, written_until - 1);
      others_until = std::max(others_until, nodes_.used_until[at]);
    }
  }

  // PyTorch's backward pass may compute from an input that its own function has overwritten since.
  // That cannot happen if one node alone reads and writes the input, as a batch norm does.
  void find_write_backs() {
    std::vector<uint32_t> users(nodes_.encoder.storage_count());
    for (uint32_t at = 0; at < nodes_.size(); ++at) {
      const Node& node = nodes_.graph.nodes()[at];
      for (const Operand operand : nodes_.graph.operands(node)) {
        if (!operand.is_value() || !nodes_.is_written_from(operand.value(), 0)) continue;
        const uint32_t storage = nodes_.storage(operand.value());
        const bool is_view = nodes_.facts.nodes[at].write_count == 0 && node.result_count > 0 &&
                             nodes_.storage(node.result()) == storage;
        if (!is_view && nodes_.storage_defined_by[storage] == 0) ++users[storage];
      }
    }
    for (uint32_t at = 0; at < nodes_.graph.value_count(); ++at) {
      const ValueId value{at};
      const uint32_t storage = nodes_.storage(value);
      if (storage == RegionEncoder::no_storage || users[storage] < 2) continue;
      const uint32_t writer = nodes_.written_until[storage] - 1;
      seals_.needs_write_back.resize(users.size());
      seals_.needs_write_back[storage] = true;
      if (nodes_.meta(value)->requires_grad)
        leave_whole(writer, "writes to an input that needs a gradient");
      if (nodes_.defined_by(value) == 0) continue;
      seal(nodes_.defined_by(value), nodes_.used_until[at], RefusalReason::later_write, writer);
      if (nodes_.is_used_from(value, nodes_.size()))
        leave_whole(writer, "writes to an input that is also returned");
    }
  }

  const NodeSequence& nodes_;
  const Target& target_;
  Seals seals_;
  std::vector<uint32_t> next_open_;
  std::vector<uint32_t> storage_used_until_;
};

}  // namespace

Seals find_seals(const NodeSequence& nodes, const Target& target) {
  return Sealer(nodes, target).run();
}

bool depends_on_data(const NodeSequence& nodes, ValueId id) {
  const ShapeEnv& shapes = nodes.encoder.program().mode().shapes();
  const Argument& value = nodes.facts.value(id);
  if (value.is_symbolic_scalar()) return shapes.depends_on_data(value.expr());
  if (!value.is_tensor() || !is_symbolic(value.tensor().meta)) return false;
  const TensorMeta& meta = *nodes.meta(id);
  const auto from_data = [&](SymInt size) {
    return size.is_symbolic() && shapes.depends_on_data(size.expr());
  };
  return from_data(meta.offset) || std::ranges::any_of(meta.sizes, from_data) ||
         std::ranges::any_of(meta.strides, from_data);
}

}  // namespace refold::detail
