// Results taken from a record, for a call that no rule covers. A record gives metadata alone, so
// aliasing, writes and effects are taken at their worst from what else is known.
#include <algorithm>

#include "dispatch/dense_layout.h"
#include "dispatch/dispatcher.h"
#include "refold/core/hidden_effects.h"

namespace refold::detail {
namespace {

// Gives each recorded value that depends on data a fresh symbol, the same one within one call.
class FreshSymbols {
 public:
  explicit FreshSymbols(ShapeEnv& shapes) : shapes_(shapes) {}

  Argument scalar(const Argument& recorded) {
    if (!recorded.is_symbolic_scalar() || !shapes_.depends_on_data(recorded.expr())) {
      return recorded;
    }
    if (recorded.kind() == ArgumentKind::sym_bool) return shapes_.create_data_dependent_bool();
    if (recorded.kind() == ArgumentKind::sym_float) return shapes_.create_data_dependent_float();
    return integer(recorded.sym_int());
  }

  MetaId meta(TensorMeta recorded) {
    std::vector<SymInt> sizes(recorded.sizes.begin(), recorded.sizes.end());
    std::vector<SymInt> strides(recorded.strides.begin(), recorded.strides.end());
    for (SymInt& size : sizes) size = integer(size);
    const bool resized = !std::ranges::equal(sizes, recorded.sizes);
    if (const auto order = resized ? dense_order(recorded, shapes_) : std::nullopt) {
      strides = dense_strides(sizes, *order, shapes_);
    } else {
      for (SymInt& stride : strides) stride = integer(stride);
    }
    recorded.sizes = sizes;
    recorded.strides = strides;
    recorded.offset = integer(recorded.offset);
    return shapes_.context().intern(recorded);
  }

 private:
  SymInt integer(SymInt recorded) {
    if (!recorded.is_symbolic() || !shapes_.depends_on_data(recorded.expr())) return recorded;
    for (const auto& [old, fresh] : replaced_) {
      if (old == recorded.expr()) return fresh;
    }
    const int64_t lowest =
        refold::known(shapes_.size(recorded) >= 0) ? 0 : std::numeric_limits<int64_t>::min();
    return replaced_.emplace_back(recorded.expr(), shapes_.create_data_dependent(lowest).sym_int())
        .second;
  }

  ShapeEnv& shapes_;
  std::vector<std::pair<ExprId, SymInt>> replaced_;
};

void add_storages(std::vector<StorageId>& storages, std::span<const Argument> arguments) {
  for_each_leaf(arguments, [&](const Argument& leaf) {
    if (leaf.is_tensor()) storages.push_back(leaf.tensor().storage);
  });
}

// A rule knows more than its schema: that `dropout` returns its input when not training, say.
// Its sizes are of no use here, so what it asked about them is undone.
Outcome ask_rule(const Operator& op, std::span<const Argument> arguments,
                 const RuleEnvironment& environment) {
  Outcome outcome;
  if (op.rule == nullptr) return outcome;
  const ShapeEnv::Checkpoint before = environment.shapes.checkpoint();
  try {
    run_rule(op, arguments, environment, outcome);
  } catch (const Error&) {
    outcome.clear();
    outcome.effects = Effects::unknown;
  }
  environment.shapes.roll_back(before);
  return outcome;
}

Effects worst_effects(const Operator& op, Effects of_call) {
  // PyTorch threads a token only through operators that neither write nor alias.
  if (op.higher_order == HigherOrder::with_effects) return Effects::ordered | Effects::random;
  return op.higher_order == HigherOrder::no ? of_call : Effects::unknown;
}

std::optional<FakeTensor> declared_alias(const Schema& schema, size_t result,
                                         std::span<const Argument> arguments) {
  // These read their positions from a tensor, so they are not registered and stay out of bodies.
  const bool is_view = schema.name == "aten.narrow.Tensor" ||
                       schema.name == "aten.tensor_split.tensor_indices_or_sections";
  if (is_view && !arguments.empty() && arguments[0].is_tensor()) return arguments[0].tensor();
  if (schema.returns.empty()) return std::nullopt;
  const int parameter = schema.returns[std::min(result, schema.returns.size() - 1)].alias_of;
  if (parameter < 0 || !arguments[parameter].is_tensor()) return std::nullopt;
  return arguments[parameter].tensor();
}

}  // namespace

void Dispatcher::assume_outcome(const Operator& op, std::span<const Argument> arguments,
                                std::span<const Argument> recorded, Outcome& outcome) {
  ShapeEnv& shapes = mode_.shapes();
  const Outcome by_rule = ask_rule(op, arguments, {shapes, settings_, storages_, constants_});
  std::vector<StorageId> passed;
  add_storages(passed, arguments);

  const CallEffects hidden = effects_of_call(op, hidden_effects(op.name()), arguments);

  outcome.clear();
  outcome.effects = worst_effects(op, hidden.effects) | by_rule.effects;
  outcome.changed_metadata = by_rule.changed_metadata;
  outcome.written = has(outcome.effects, Effects::unknown) ? passed : by_rule.written;
  if (outcome.written.empty()) {
    for (size_t at = 0; at < op.schema.parameters.size(); ++at) {
      if (op.schema.parameters[at].written || std::ranges::count(hidden.written, at) > 0) {
        add_storages(outcome.written, arguments.subspan(at, 1));
      }
    }
  }

  // Exports record `requires_grad` as false on every intermediate value.
  bool needs_gradient = false;
  for_each_leaf(arguments, [&](const Argument& leaf) {
    needs_gradient |= leaf.is_tensor() && mode_.context().meta(leaf.tensor().meta).requires_grad;
  });
  needs_gradient &= settings_.grad_enabled && !settings_.inference_mode;

  FreshSymbols fresh(shapes);
  for (size_t at = 0; at < recorded.size(); ++at) {
    if (!recorded[at].is_tensor()) {
      outcome.results.push_back(fresh.scalar(recorded[at]));
      continue;
    }
    TensorMeta meta = mode_.context().meta(recorded[at].tensor().meta);
    meta.requires_grad |= needs_gradient && category(meta.dtype) >= DTypeCategory::floating;
    std::optional<FakeTensor> model = declared_alias(op.schema, at, arguments);
    std::optional<StorageId> storage = model ? std::optional(model->storage) : std::nullopt;
    if (at < by_rule.results.size() && by_rule.results[at].is_tensor()) {
      model = by_rule.results[at].tensor();
      if (std::ranges::count(passed, model->storage) > 0) storage = model->storage;
    }
    // Nor do exports record whether a tensor is lazily conjugated or negated.
    if (model) {
      const TensorMeta& known = mode_.context().meta(model->meta);
      meta.conjugate |= known.conjugate && known.dtype == meta.dtype;
      meta.negative |= known.negative;
    }
    // The record may lay a view out in another way than the contents are kept.
    if (storage && began_as_constant(*storage)) tag_.sibling_constants(*storage)->drop(*storage);
    outcome.results.emplace_back(FakeTensor{fresh.meta(meta), storage ? *storage : new_storage()});
  }
}

}  // namespace refold::detail
