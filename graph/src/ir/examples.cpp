#include "ir/examples.h"

#include <algorithm>

namespace refold::detail {

Examples::Examples(FakeMode& mode, const Graph& graph, const GraphFacts& facts)
    : mode_(mode), graph_(graph), facts_(facts) {
  for (const ValueId input : graph.inputs()) {
    const Argument* example = graph.recorded(input);
    if (example != nullptr && example->is_tensor() && facts.value(input).is_tensor())
      storages_.emplace(example->tensor().storage, facts.value(input).tensor().storage);
  }
}

// A loaded program has lost its offsets, and an export its `requires_grad`, so those do not count.
bool Examples::have_one_layout(const TensorMeta& a, const TensorMeta& b) const {
  if (a.dtype != b.dtype || a.device.kind != b.device.kind || a.sizes.size() != b.sizes.size())
    return false;
  ShapeEnv& shapes = mode_.shapes();
  const auto hint = [&](SymInt size) { return shapes.hint(shapes.size(size)); };
  const auto differ = [&](SymInt x, SymInt y) {
    return x != y && hint(x) && hint(y) && hint(x) != hint(y);
  };
  const bool is_empty = std::ranges::count(a.sizes, SymInt(0)) > 0;
  for (size_t d = 0; d < a.sizes.size(); ++d) {
    if (differ(a.sizes[d], b.sizes[d])) return false;
    if (!is_empty && differ(a.strides[d], b.strides[d]) && hint(a.sizes[d]) != 1) return false;
  }
  return true;
}

bool Examples::agree_with(const Node& node, const CallResult& by_rule) const {
  const Context& context = mode_.context();
  for (uint32_t at = 0; at < std::min<size_t>(node.result_count, by_rule.values.size()); ++at) {
    const Argument* example = graph_.recorded(node.result(at));
    if (example == nullptr || !example->is_tensor()) continue;
    const Argument& value = by_rule.values[at];
    if (!value.is_tensor() ||
        !have_one_layout(context.meta(value.tensor().meta), context.meta(example->tensor().meta)))
      return false;
  }
  return true;
}

bool Examples::takes_storage(const Node& node, StorageId storage) const {
  return std::ranges::any_of(graph_.operands(node), [&](Operand operand) {
    return operand.is_value() && facts_.value(operand.value()).is_tensor() &&
           facts_.value(operand.value()).tensor().storage == storage;
  });
}

const CallResult& Examples::with_aliasing(const Node& node, const CallResult& by_rule) {
  values_.assign(by_rule.values.begin(), by_rule.values.end());
  result_ = by_rule;
  result_.values = values_;
  for (uint32_t at = 0; at < std::min<size_t>(node.result_count, values_.size()); ++at) {
    const Argument* example = graph_.recorded(node.result(at));
    if (example == nullptr || !example->is_tensor() || !values_[at].is_tensor()) continue;
    const FakeTensor tensor = values_[at].tensor();
    const StorageId known =
        storages_.emplace(example->tensor().storage, tensor.storage).first->second;
    if (known == tensor.storage) continue;
    // It would be a view of two storages.
    if (takes_storage(node, tensor.storage)) result_.effects |= Effects::unknown;
    values_[at] = FakeTensor{tensor.meta, known};
  }
  return result_;
}

bool Examples::takes_gradient(const Node& node) const {
  return mode_.settings().grad_enabled &&
         std::ranges::any_of(graph_.operands(node), [&](Operand operand) {
           return operand.is_value() && facts_.value(operand.value()).is_tensor() &&
                  mode_.context().meta(facts_.value(operand.value()).tensor().meta).requires_grad;
         });
}

const CallResult& Examples::as_observed(const Node& node) {
  const Observation& seen = *node.observation;
  const bool gives_gradient = seen.infers_requires_grad && takes_gradient(node);
  values_.clear();
  for (uint32_t at = 0; at < node.result_count; ++at) {
    const Argument* example = graph_.recorded(node.result(at));
    if (example == nullptr || !example->is_tensor()) {
      values_.push_back(example != nullptr ? *example : Argument());
      continue;
    }
    MetaId meta = example->tensor().meta;
    if (gives_gradient) {
      TensorMeta changed = mode_.context().meta(meta);
      changed.requires_grad = category(changed.dtype) >= DTypeCategory::floating;
      meta = mode_.context().intern(changed);
    }
    const auto known = storages_.emplace(example->tensor().storage, mode_.tensor(meta).storage);
    values_.emplace_back(FakeTensor{meta, known.first->second});
  }
  written_.clear();
  for (const uint32_t position : seen.written_operands) {
    const Argument& value = facts_.value(graph_.operands(node)[position].value());
    if (value.is_tensor()) written_.push_back(value.tensor().storage);
  }
  return result_ = {values_, written_, seen.effects, seen.changes_metadata};
}

}  // namespace refold::detail
