// Keeps the contents of small tensors, and decides which calls are evaluated.
#include "refold/core/constant_store.h"

#include <algorithm>
#include <map>

#include "constants/evaluate.h"
#include "refold/core/context.h"
#include "refold/core/shape_env.h"
#include "refold/logging/error.h"

namespace refold::detail {
namespace {

constexpr size_t max_storages = 4096;

struct StaticLayout {
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  size_t count = 1;
};

// Empty for a tensor whose contents are never tracked.
std::optional<StaticLayout> tracked_layout(MetaId id, ShapeEnv& shapes) {
  if (is_symbolic(id)) return std::nullopt;
  const TensorMeta& meta = shapes.context().meta(id);
  // Other devices may round floats differently, and `meta` has no contents.
  const bool is_exact = meta.device.kind == DeviceKind::cpu ||
                        (meta.device.kind != DeviceKind::meta && meta.dtype <= DType::int64);
  if (!is_exact || !is_tracked(meta.dtype) || meta.negative || meta.layout != Layout::strided)
    return std::nullopt;
  size_t count = 1;
  for (const SymInt size : meta.sizes) count *= static_cast<size_t>(size.integer());
  if (count == 0 || count > ConstantStore::max_elements) return std::nullopt;
  StaticLayout layout{.count = count};
  for (const SymInt size : meta.sizes) layout.sizes.push_back(size.integer());
  for (const SymInt stride : meta.strides) layout.strides.push_back(stride.integer());
  return layout;
}

}  // namespace

struct ConstantStore::State {
  struct Storage {
    DType dtype;
    Elements elements;
  };
  // Ids count up, so the first is the oldest.
  std::map<StorageId, Storage> storages;

  const Storage* find(StorageId id, std::optional<DType> dtype) const {
    const auto found = storages.find(id);
    return found != storages.end() && found->second.dtype == dtype ? &found->second : nullptr;
  }

  std::optional<Constant> read(FakeTensor tensor, ShapeEnv& shapes) const {
    const std::optional<StaticLayout> layout = tracked_layout(tensor.meta, shapes);
    const TensorMeta& meta = shapes.context().meta(tensor.meta);
    const Storage* storage = find(tensor.storage, meta.dtype);
    if (!layout || storage == nullptr) return std::nullopt;
    std::optional<Elements> elements =
        gathered(storage->elements, layout->sizes, layout->strides, meta.offset.integer());
    if (!elements) return std::nullopt;
    for (Argument& element : *elements) element = shapes.canonical(element);
    return Constant{meta.dtype, layout->sizes, std::move(*elements)};
  }
};

ConstantStore::ConstantStore() : state_(std::make_unique<State>()) {}
ConstantStore::~ConstantStore() = default;

bool ConstantStore::find(StorageId storage) const { return state_->storages.contains(storage); }

void ConstantStore::drop(StorageId storage) {
  if (began_as_constant(storage)) state_->storages.erase(storage);
}

std::optional<Argument> ConstantStore::element(StorageId storage, std::optional<DType> dtype,
                                               int64_t offset) const {
  const State::Storage* found = state_->find(storage, dtype);
  if (found == nullptr || offset >= std::ssize(found->elements)) return std::nullopt;
  return found->elements[offset];
}

FakeTensor ConstantStore::assign(FakeTensor tensor, std::span<const Argument> values,
                                 ShapeEnv& shapes) {
  const std::optional<StaticLayout> layout = tracked_layout(tensor.meta, shapes);
  if (!layout || values.size() != layout->count) return tensor;
  const DType dtype = shapes.context().meta(tensor.meta).dtype;
  Elements positions;
  for (size_t i = 0; i < layout->count; ++i) positions.emplace_back(i);
  const std::optional<Elements> places = gathered(positions, layout->sizes, layout->strides, 0);
  if (!places) return tensor;
  Elements elements(layout->count);
  for (size_t i = 0; i < layout->count; ++i) {
    const std::optional<Argument> value = converted(values[i], dtype);
    if (!value) return tensor;
    elements[(*places)[i].integer()] = *value;
  }
  if (state_->storages.size() == max_storages) state_->storages.erase(state_->storages.begin());
  tensor.storage = marked_as_constant(tensor.storage);
  state_->storages.insert_or_assign(tensor.storage, State::Storage{dtype, std::move(elements)});
  return tensor;
}

void ConstantStore::evaluate(const Operator& op, std::span<const Argument> arguments,
                             ShapeEnv& shapes, Outcome& outcome) {
  if (outcome.results.size() != 1 || !outcome.results[0].is_tensor()) return;
  const FakeTensor result = outcome.results[0].tensor();
  bool is_new_from_constants = true;
  for_each_leaf(arguments, [&](const Argument& leaf) {
    if (!leaf.is_tensor()) return;
    const StorageId storage = leaf.tensor().storage;
    is_new_from_constants = is_new_from_constants && holds(storage) && storage != result.storage;
  });
  const ConstantRule evaluator = is_new_from_constants ? find_constant_rule(op) : nullptr;
  const std::optional<StaticLayout> layout =
      evaluator ? tracked_layout(result.meta, shapes) : std::nullopt;
  if (!layout) return;

  outcome.used_constants = true;
  std::vector<Constant> tensors;
  bool is_readable = true;
  for_each_leaf(arguments, [&](const Argument& leaf) {
    if (!leaf.is_tensor()) return;
    std::optional<Constant> tensor = state_->read(leaf.tensor(), shapes);
    is_readable = is_readable && tensor;
    if (tensor) tensors.push_back(std::move(*tensor));
  });
  if (!is_readable) return;
  const Constant shape{shapes.context().meta(result.meta).dtype, layout->sizes};
  if (const std::optional<Elements> elements = evaluator({op, arguments, tensors, shape, shapes})) {
    outcome.results[0] = assign(result, *elements, shapes);
  }
}

}  // namespace refold::detail
