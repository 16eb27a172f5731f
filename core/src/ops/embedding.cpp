// Looking up rows of a table: embedding, embedding bags, one_hot and their gradients.
#include "ops/data_dependent.h"
#include "ops/family.h"
#include "ops/indexing.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace refold::ops {
namespace {

Tensor embedding(RuleContext& rule, const Tensor& weight, const Tensor& indices) {
  rule.require(weight.rank() == 2, "the weight must be a matrix, got {}", weight);
  require_index_dtype(rule, indices);
  Sizes sizes = indices.sizes;
  sizes.push_back(weight.size(1));
  return rule.contiguous(sizes, weight.dtype);
}

Tensor embedding_dense_backward(RuleContext& rule, const Tensor& grad, const Tensor& indices,
                                Size rows) {
  require_index_dtype(rule, indices);
  rule.require_equal(grad.numel(), indices.numel() * grad.size(-1),
                     "the gradient {} does not fit the indices {}", grad, indices);
  return rule.contiguous({rows, grad.size(-1)}, grad.dtype);
}

Tensor embedding_backward(RuleContext& rule, const Tensor& grad, const Tensor& indices, Size rows,
                          Unused /*padding_idx*/, Unused /*scale_grad_by_freq*/, bool sparse) {
  if (sparse) rule.unsupported("the gradient is a sparse tensor");
  return embedding_dense_backward(rule, grad, indices, rows);
}

Tensor embedding_renorm(RuleContext& rule, const Tensor& self, const Tensor& indices) {
  rule.require_rank(self, 2);
  require_index_dtype(rule, indices);
  return rule.like(self, self.dtype);
}

enum class BagMode : uint8_t { sum, mean, max };

struct Bags {
  const Tensor& weight;
  const Tensor& indices;
  const Tensor& offsets;
  int64_t mode;
  const Tensor* sample_weights;
  bool include_last_offset;
  bool skips_padding;
};

/// The pooled rows, each index's bag, each bag's size, and where each maximum came from. The CPU
/// kernel leaves out or sizes differently what a backward pass will not read.
std::array<Tensor, 4> pool_bags(RuleContext& rule, const Bags& in, bool for_backward) {
  rule.require_rank(in.weight, 2);
  rule.require_rank(in.indices, 1, 2);
  rule.require_rank(in.offsets, 1);
  require_floating(rule, in.weight);
  rule.require(in.mode >= 0 && in.mode <= 2, "mode must be 0, 1 or 2, got {}", in.mode);
  const auto mode = static_cast<BagMode>(in.mode);
  const Tensor counts =
      rule.contiguous({}, promote_types(rule, in.indices.dtype, in.offsets.dtype));
  require_index_dtype(rule, counts);
  if (in.sample_weights != nullptr) {
    rule.require(mode == BagMode::sum, "per_sample_weights need the mode sum");
    rule.same_dtype(in.weight, *in.sample_weights);
    rule.require_shape(*in.sample_weights, {in.indices.numel()});
  }
  const Size bags = in.offsets.size(0) - (in.include_last_offset ? 1 : 0);
  rule.require(bags >= 0, "include_last_offset needs an offset, got {}", in.offsets);

  Size mapped = in.indices.size(0);
  Size sized = bags;
  Sizes maxima{bags, in.weight.size(1)};
  if (in.weight.device.kind == DeviceKind::cpu) {
    const bool is_fast_sum = mode == BagMode::sum && in.weight.dtype != DType::float64 &&
                             !in.skips_padding && is_one(in.weight.stride(1)) &&
                             (in.sample_weights == nullptr || is_one(in.sample_weights->stride(0)));
    if (is_fast_sum) mapped = 0;
    if (mode == BagMode::sum && !for_backward) sized = in.offsets.size(0);
    if (mode != BagMode::max) maxima = {sized};
  } else if (mode != BagMode::max) {
    maxima = {0};
  }
  return {rule.contiguous({bags, in.weight.size(1)}, in.weight.dtype),
          rule.contiguous({mapped}, counts.dtype), rule.contiguous({sized}, counts.dtype),
          rule.contiguous(maxima, counts.dtype)};
}

template <bool for_backward>
std::array<Tensor, 4> embedding_bag_kernel(RuleContext& rule, const Tensor& weight,
                                           const Tensor& indices, const Tensor& offsets,
                                           Unused /*scale_grad_by_freq*/, int64_t mode,
                                           Unused /*sparse*/, const Tensor* sample_weights,
                                           bool include_last_offset, int64_t padding) {
  return pool_bags(
      rule, {weight, indices, offsets, mode, sample_weights, include_last_offset, padding >= 0},
      for_backward);
}

std::array<Tensor, 4> embedding_bag(RuleContext& rule, const Tensor& weight, const Tensor& indices,
                                    const Tensor& offsets, Unused /*scale_grad_by_freq*/,
                                    int64_t mode, Unused /*sparse*/, const Tensor* sample_weights,
                                    bool include_last_offset) {
  // Only one of the two overloads has a padding index.
  const Argument& padding = rule.arguments().back();
  const bool has_padding = padding.kind() == ArgumentKind::integer;
  if (has_padding) {
    rule.require((weight.size(0) > padding.integer()) & (-weight.size(0) <= padding.integer()),
                 "padding_idx {} is not a row of {}", padding, weight);
  }
  return pool_bags(
      rule, {weight, indices, offsets, mode, sample_weights, include_last_offset, has_padding},
      weight.requires_grad || (sample_weights != nullptr && sample_weights->requires_grad));
}

Tensor bag_dense_backward(RuleContext& rule, const Tensor& grad, Unused /*indices*/,
                          Unused /*offset2bag*/, Unused /*bag_size*/, Unused /*maxima*/,
                          Size rows) {
  rule.require_rank(grad, 2);
  return rule.contiguous({rows, grad.size(1)}, grad.dtype);
}

Tensor bag_backward(RuleContext& rule, const Tensor& grad, Unused indices, Unused /*offsets*/,
                    Unused offset2bag, Unused bag_size, Unused maxima, Size rows,
                    Unused /*scale_grad_by_freq*/, Unused /*mode*/, bool sparse) {
  if (sparse) rule.unsupported("the gradient is a sparse tensor");
  return bag_dense_backward(rule, grad, indices, offset2bag, bag_size, maxima, rows);
}

Tensor sample_weights_backward(RuleContext& rule, const Tensor& grad, const Tensor& weight,
                               const Tensor& indices) {
  rule.require_rank(indices, 1);
  return rule.contiguous(indices.sizes, rule.same_dtype(grad, weight));
}

Tensor one_hot(RuleContext& rule, const Tensor& self, Size classes) {
  require_dtype(rule, self, DType::int64);
  if (known(classes == -1)) {
    rule.require(!is_empty(self), "cannot infer the number of classes from the empty {}", self);
    classes = size_from_data(rule, std::nullopt);
  }
  rule.require(classes > 0, "num_classes must be positive or -1, got {}", classes);
  Sizes sizes = self.sizes;
  sizes.push_back(classes);
  return rule.contiguous(sizes, DType::int64);
}

}  // namespace

void add_embedding(Registry& registry) {
  registry.add(
      "embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, "
      "bool scale_grad_by_freq=False, bool sparse=False) -> Tensor",
      embedding);
  registry.add(
      "embedding_backward(Tensor grad, Tensor indices, SymInt num_weights, SymInt padding_idx, "
      "bool scale_grad_by_freq, bool sparse) -> Tensor",
      embedding_backward);
  registry.add(
      "embedding_dense_backward(Tensor grad_output, Tensor indices, SymInt num_weights, "
      "SymInt padding_idx, bool scale_grad_by_freq) -> Tensor",
      embedding_dense_backward);
  registry.add(
      "embedding_renorm(Tensor self, Tensor indices, float max_norm, float norm_type) -> Tensor",
      embedding_renorm, Also::in_place);

  const char* kernel =
      "(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False, int mode=0, "
      "bool sparse=False, Tensor? per_sample_weights=None, bool include_last_offset=False, "
      "int padding_idx=-1) -> (Tensor, Tensor, Tensor, Tensor)";
  registry.add({"_embedding_bag"}, kernel, embedding_bag_kernel<true>);
  registry.add({"_embedding_bag_forward_only"}, kernel, embedding_bag_kernel<false>);
  registry.add(
      "embedding_bag(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False, "
      "int mode=0, bool sparse=False, Tensor? per_sample_weights=None, "
      "bool include_last_offset=False) -> (Tensor, Tensor, Tensor, Tensor)",
      embedding_bag);
  registry.add(
      "embedding_bag.padding_idx(Tensor weight, Tensor indices, Tensor offsets, "
      "bool scale_grad_by_freq, int mode, bool sparse, Tensor? per_sample_weights, "
      "bool include_last_offset, int? padding_idx) -> (Tensor, Tensor, Tensor, Tensor)",
      embedding_bag);
  registry.add(
      "_embedding_bag_backward(Tensor grad, Tensor indices, Tensor offsets, Tensor offset2bag, "
      "Tensor bag_size, Tensor maximum_indices, SymInt num_weights, bool scale_grad_by_freq, "
      "int mode, bool sparse, Tensor? per_sample_weights, int padding_idx=-1) -> Tensor",
      bag_backward);
  registry.add(
      "_embedding_bag_dense_backward(Tensor grad, Tensor indices, Tensor offset2bag, "
      "Tensor bag_size, Tensor maximum_indices, SymInt num_weights, bool scale_grad_by_freq, "
      "int mode, Tensor? per_sample_weights, int padding_idx=-1) -> Tensor",
      bag_dense_backward);
  registry.add(
      "_embedding_bag_per_sample_weights_backward(Tensor grad, Tensor weight, Tensor indices, "
      "Tensor offsets, Tensor offset2bag, int mode, int padding_idx=-1) -> Tensor",
      sample_weights_backward);

  registry.add("one_hot(Tensor self, int num_classes=-1) -> Tensor", one_hot);
}

}  // namespace refold::ops
