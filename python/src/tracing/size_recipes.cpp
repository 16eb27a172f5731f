#include "size_recipes.h"

#include <algorithm>

namespace refold::python {

SizeRecipes::Recipe* SizeRecipes::find(const Argument& scalar) {
  for (const Origin origin : {Origin::none, scalar.origin()}) {
    const auto found = recipes_.find({scalar.expr(), origin});
    if (found != recipes_.end()) return &found->second;
  }
  return nullptr;
}

void SizeRecipes::add(const Argument& scalar, const Recipe& recipe) {
  if (!scalar.is_symbolic_scalar()) return;
  const auto [entry, is_new] = recipes_.try_emplace({scalar.expr(), scalar.origin()}, recipe);
  if (!is_new && recipe.from_inputs && !entry->second.from_inputs) entry->second = recipe;
}

void SizeRecipes::add_value(const Argument& scalar, const Value& value, bool from_inputs) {
  add(scalar, {.value = value, .from_inputs = from_inputs});
}

void SizeRecipes::add_arithmetic(const Argument& result, const TorchOperator& op,
                                 std::span<const Argument> operands) {
  Recipe recipe{.op = &op, .operand_count = operands.size()};
  std::ranges::copy(operands, recipe.operands.begin());
  recipe.from_inputs = std::ranges::all_of(operands, [this](const Argument& operand) {
    const Recipe* const known = operand.is_symbolic_scalar() ? find(operand) : nullptr;
    return !operand.is_symbolic_scalar() || (known != nullptr && known->from_inputs);
  });
  add(result, recipe);
}

void SizeRecipes::add_tensor(const Value& tensor, const Context& context, const Readers& readers) {
  const MetaId id = tensor.tensor().meta;
  if (!is_symbolic(id) || seen_.contains(id)) return;
  const TensorMeta& meta = context.meta(id);
  for (size_t at = 0; at < meta.sizes.size(); ++at)
    add(meta.sizes[at], {readers.size, {Argument(at)}, 1, tensor});
  if (readers.stride == nullptr) return;
  seen_.insert(id);
  for (size_t at = 0; at < meta.sizes.size(); ++at)
    add(meta.strides[at].with_origin(from_stride), {readers.stride, {Argument(at)}, 1, tensor});
  add(meta.offset.with_origin(from_stride), {readers.offset, {}, 0, tensor});
}

void SizeRecipes::forget_readings(StorageId storage) {
  seen_.clear();
  std::erase_if(recipes_, [&](const auto& entry) {
    const Recipe& recipe = entry.second;
    return recipe.tensor && !recipe.value && recipe.tensor->tensor().storage == storage;
  });
}

void SizeRecipes::set_value(Recipe& recipe, const Value& value) {
  recipe.value = value;
  has_arithmetic_values_ = has_arithmetic_values_ || !recipe.tensor;
}

void SizeRecipes::forget_arithmetic() {
  if (!std::exchange(has_arithmetic_values_, false)) return;
  for (auto& [key, recipe] : recipes_) {
    if (recipe.op != nullptr && !recipe.tensor) recipe.value.reset();
  }
}

}  // namespace refold::python
