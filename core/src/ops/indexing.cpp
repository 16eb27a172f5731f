// Advanced indexing, `x[i, :, mask]`, for reading and for writing.
//
// The index tensors broadcast together. Their shape replaces the dimensions that they index: in
// place if those are adjacent, and at the front otherwise. A mask stands for the positions of its
// true elements, so it is a vector whose length depends on data.
#include "ops/indexing.h"

#include "ops/broadcast.h"
#include "ops/data_dependent.h"
#include "ops/family.h"
#include "ops/strides.h"

namespace refold::ops {
namespace {

using IndexList = List<const Tensor*>;

bool is_mask(const Tensor& index) {
  return index.dtype == DType::boolean || index.dtype == DType::uint8;
}

/// The elements that a list of indices selects.
struct Selection {
  /// The tensor with the indices' shape, at stride 0, in place of the dimensions that they index.
  Tensor source;
  /// How many dimensions follow the indices' shape.
  int64_t trailing = 0;
  /// The dimension whose size only the masks' contents decide, or -1. Its size is left at 1.
  int64_t counted_dim = -1;
  Size most_counted = 0;
};

Selection select_by_indices(RuleContext& rule, const Tensor& self, IndexList indices) {
  Selection selection;
  Dims indexed;
  Sizes shape;
  bool has_mask = false;
  int64_t dim = 0;
  for (const Tensor* index : indices) {
    const int64_t covered = index != nullptr && is_mask(*index) ? index->rank() : 1;
    rule.require(dim + covered <= self.rank(), "too many indices for {}", self);
    if (index == nullptr) {
      ++dim;
      continue;
    }
    rule.require(index->device == self.device || index->device.kind == DeviceKind::cpu,
                 "indices must be on the CPU or on {}, got {}", self.device, index->device);
    if (is_mask(*index)) {
      if (covered == 0) rule.unsupported("a mask without dimensions");
      for (int64_t i = 0; i < covered; ++i) {
        rule.require_equal(index->size(i), self.size(dim + i),
                           "the mask {} does not match {} from dimension {}", *index, self, dim);
      }
      has_mask = true;
      selection.most_counted = max(selection.most_counted, index->numel());
      shape = broadcast(rule, shape, {known(index->numel() == 0) ? 0 : 1});
    } else {
      require_index_dtype(rule, *index);
      shape = broadcast(rule, shape, index->sizes);
    }
    for (int64_t i = 0; i < covered; ++i) indexed.push_back(dim++);
  }
  rule.require(!indexed.empty(), "at least one index must be given for {}", self);
  for (const int64_t from : indexed) {
    if (has_mask || !known(self.size(from) == 0)) continue;
    rule.require(product(shape) == 0, "dimension {} of {} is empty, but the indices are {}", from,
                 self, shape);
  }

  const bool are_adjacent = indexed.back() - indexed[0] + 1 == indexed.size();
  const int64_t leading = are_adjacent ? indexed[0] : 0;
  Tensor& source = selection.source = self;
  for (int64_t i = indexed.size() - 1; i >= 0; --i) {
    source.sizes.erase(indexed[i]);
    source.strides.erase(indexed[i]);
  }
  selection.trailing = source.rank() - leading;
  for (int64_t i = 0; i < shape.size(); ++i) {
    source.sizes.insert(leading + i, shape[i]);
    source.strides.insert(leading + i, 0);
  }
  if (has_mask && is_one(shape.back())) selection.counted_dim = leading + shape.size() - 1;
  return selection;
}

Tensor index_by_tensors(RuleContext& rule, const Tensor& self, IndexList indices) {
  Selection selection = select_by_indices(rule, self, indices);
  Tensor& source = selection.source;
  if (selection.counted_dim >= 0) {
    source.sizes[selection.counted_dim] = size_from_data(rule, selection.most_counted);
  }
  // The kernel walks the source and the indices together, so all their strides order the result.
  Tensors aligned;
  aligned.reserve(indices.size());
  SmallVector<const Tensor*> operands{&source};
  for (const Tensor* index : indices) {
    if (index == nullptr || is_mask(*index)) continue;
    Tensor& operand = aligned.emplace_back(*index);
    for (int64_t i = 0; i < selection.trailing; ++i) {
      operand.sizes.push_back(1);
      operand.strides.push_back(0);
    }
    operands.push_back(&operand);
  }
  const Dims order = iteration_order(source.sizes, operands);
  return rule.strided(source.sizes, strides_in_order(source.sizes, order), self.dtype);
}

Tensor index_put(RuleContext& rule, const Tensor& self, IndexList indices, const Tensor& values) {
  Selection selection = select_by_indices(rule, self, indices);
  Sizes& target = selection.source.sizes;
  rule.same_dtype(self, values);
  rule.require(
      values.device == self.device || (values.rank() == 0 && values.device.kind == DeviceKind::cpu),
      "the values are on {}, but the tensor is on {}", values.device, self.device);
  // Only the kernel can compare the number of values with the masks' count.
  const int64_t from_end = selection.counted_dim - target.size();
  if (selection.counted_dim >= 0 && values.rank() >= -from_end)
    target[selection.counted_dim] = values.size(from_end);
  require_expandable(rule, values, target);
  return rule.like(self, self.dtype);
}

Tensor masked_index(RuleContext& rule, const Tensor& self, const Tensor& mask, IndexList indices) {
  require_dtype(rule, mask, DType::boolean);
  if (is_empty(self)) rule.unsupported("indexing the empty {}", self);
  const Tensor picked = indices.empty() ? self : index_by_tensors(rule, self, indices);
  return rule.contiguous(broadcast(rule, picked.sizes, mask.sizes), self.dtype);
}

Tensor masked_index_put(RuleContext& rule, const Tensor& self, const Tensor& mask,
                        IndexList indices, const Tensor& values) {
  if (is_empty(self)) return rule.like(self, self.dtype);
  require_dtype(rule, mask, DType::boolean);
  return index_put(rule, self, indices,
                   rule.contiguous(broadcast(rule, values.sizes, mask.sizes), values.dtype));
}

}  // namespace

void add_indexing(Registry& registry) {
  constexpr Traits cpu_indices = Traits::mixed_devices;
  registry.add({"index.Tensor", "_unsafe_index.Tensor"},
               "(Tensor self, Tensor?[] indices) -> Tensor", index_by_tensors, cpu_indices);
  const char* put =
      "(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor";
  registry.add({"index_put"}, put, index_put, cpu_indices, Also::in_place);
  registry.add({"_unsafe_index_put"}, put, index_put, cpu_indices);
  registry.add(
      "_index_put_impl(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False, "
      "bool unsafe=False) -> Tensor",
      index_put, cpu_indices, Also::in_place);
  registry.add(
      "_unsafe_masked_index(Tensor self, Tensor mask, Tensor?[] indices, Scalar fill) -> Tensor",
      masked_index);
  registry.add(
      "_unsafe_masked_index_put_accumulate(Tensor self, Tensor mask, Tensor?[] indices, "
      "Tensor values) -> Tensor",
      masked_index_put);
}

}  // namespace refold::ops
