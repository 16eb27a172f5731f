// Pooling with a sliding window or to a given size, unpooling, and their gradients.
#include "ops/family.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "ops/views.h"
#include "ops/windows.h"

namespace refold::ops {
namespace {

// The batch and channels, of which only the batch may be empty.
Sizes leading_sizes(RuleContext& rule, const Tensor& self, int64_t dims) {
  rule.require_rank(self, dims + 1, dims + 2);
  for (const Size size : self.sizes.last(dims + 1)) {
    rule.require(size > 0, "only the batch of {} may be empty", self);
  }
  return self.sizes.drop_last(dims);
}

Sizes windowed_sizes(RuleContext& rule, const Tensor& self, int64_t dims, List<Size> kernel,
                     List<Size> stride, List<Size> padding, List<Size> dilation, bool ceil_mode) {
  const Sizes kernels = per_dimension(rule, kernel, dims, 1, "kernel_size");
  const Sizes steps = stride.empty() ? kernels : per_dimension(rule, stride, dims, 1, "stride");
  const Sizes pads = per_dimension(rule, padding, dims, 0, "padding");
  const Sizes gaps = per_dimension(rule, dilation, dims, 1, "dilation");
  Sizes sizes = leading_sizes(rule, self, dims);
  for (int64_t d = 0; d < dims; ++d) {
    rule.require(pads[d] * 2 <= kernels[d], "the padding {} is more than half of the kernel {}",
                 padding, kernel);
    const Size size = self.size(d - dims);
    const Size room = size + 2 * pads[d] - window_span(kernels[d], gaps[d]);
    // The last window must start inside the input or its left padding.
    const Size count = ceil_mode
                           ? min(ceil_div(room, steps[d]) + 1, ceil_div(size + pads[d], steps[d]))
                           : floor_div(room, steps[d]) + 1;
    rule.require(count >= 1, "the kernel {} is larger than {} with padding {}", kernel, self,
                 padding);
    sizes.push_back(count);
  }
  return sizes;
}

// A batch of images keeps channels last; a sequence is pooled as an image of one row.
Tensor pooled(RuleContext& rule, const Tensor& self, int64_t dims, const Sizes& sizes,
              DType dtype) {
  if (self.rank() != dims + 2) return rule.contiguous(sizes, dtype);
  if (dims > 1) return in_format(rule, sizes, dtype, suggest_memory_format(self));
  return select(rule,
                pooled(rule, unsqueeze(rule, self, 2), 2, {sizes[0], sizes[1], 1, sizes[2]}, dtype),
                2, 0);
}

// Maximum pooling alone keeps the channels of a volume last when it has no batch.
bool is_unbatched_channels_last(RuleContext& rule, const Tensor& volume) {
  return volume.rank() == 4 && !is_contiguous(volume) &&
         is_contiguous(unsqueeze(rule, volume, 0), MemoryFormat::channels_last_3d);
}

Tensor unbatched_channels_last(RuleContext& rule, List<Size> sizes, DType dtype) {
  return rule.strided(sizes, strides_in_order(sizes, {0, 3, 2, 1}), dtype);
}

template <int64_t dims>
TensorPair max_pool_with_indices(RuleContext& rule, const Tensor& self, List<Size> kernel,
                                 List<Size> stride, List<Size> padding, List<Size> dilation,
                                 bool ceil_mode) {
  const Sizes sizes =
      windowed_sizes(rule, self, dims, kernel, stride, padding, dilation, ceil_mode);
  if (dims == 3 && is_unbatched_channels_last(rule, self)) {
    return {unbatched_channels_last(rule, sizes, self.dtype),
            unbatched_channels_last(rule, sizes, DType::int64)};
  }
  return {pooled(rule, self, dims, sizes, self.dtype),
          pooled(rule, self, dims, sizes, DType::int64)};
}

template <int64_t dims>
Tensor max_pool(RuleContext& rule, const Tensor& self, List<Size> kernel, List<Size> stride,
                List<Size> padding, List<Size> dilation, bool ceil_mode) {
  const Tensor result =
      max_pool_with_indices<dims>(rule, self, kernel, stride, padding, dilation, ceil_mode)[0];
  const bool has_own_kernel =
      dims == 1 && !result.requires_grad && rule.device().kind == DeviceKind::cpu;
  return has_own_kernel ? rule.contiguous(result.sizes, result.dtype) : result;
}

template <int64_t dims>
Tensor avg_pool(RuleContext& rule, const Tensor& self, List<Size> kernel, List<Size> stride,
                List<Size> padding, bool ceil_mode) {
  rule.require(dims == 1 || !(rule.arguments().back() == Argument(0)),
               "the divisor must not be zero");
  const Sizes sizes = windowed_sizes(rule, self, dims, kernel, stride, padding, {1}, ceil_mode);
  if (dims < 3) return pooled(rule, self, dims, sizes, self.dtype);
  for (int64_t d = 0; d < dims; ++d) {
    rule.require(self.size(d - dims) >= kernel[kernel.size() == 1 ? 0 : d],
                 "the kernel {} is larger than {}", kernel, self);
  }
  return rule.contiguous(sizes, self.dtype);
}

Sizes adaptive_sizes(RuleContext& rule, const Tensor& self, int64_t dims, List<Size> output) {
  rule.require(output.size() == dims, "expected {} output sizes, but got {}", dims, output);
  rule.require_rank(self, dims + 1, dims + 2);
  for (const Size size : self.sizes.last(dims))
    rule.require(size > 0, "cannot pool the empty {}", self);
  Sizes sizes(self.sizes.drop_last(dims));
  sizes.append(output);
  return sizes;
}

// The adaptive kernels for volumes know only the contiguous format.
Tensor adapted(RuleContext& rule, const Tensor& self, int64_t dims, List<Size> output,
               DType dtype) {
  const Sizes sizes = adaptive_sizes(rule, self, dims, output);
  return dims == 3 ? rule.contiguous(sizes, dtype) : pooled(rule, self, dims, sizes, dtype);
}

template <int64_t dims>
Tensor adaptive_avg_kernel(RuleContext& rule, const Tensor& self, List<Size> output) {
  if (dims == 3) {
    rule.require(self.rank() == 0 || !has_zero(self.sizes.drop_first(1)),
                 "only the batch of {} may be empty", self);
  }
  return adapted(rule, self, dims, output, self.dtype);
}

// To one element it is a mean, which takes any rank.
template <int64_t dims>
Tensor adaptive_avg_pool(RuleContext& rule, const Tensor& self, List<Size> output) {
  if (dims == 1 || output.size() != dims || !known(product(output) == 1) || self.rank() < dims) {
    return adaptive_avg_kernel<dims>(rule, self, output);
  }
  Sizes sizes(self.sizes.drop_last(dims));
  sizes.append(output);
  return pooled(rule, self, dims, sizes, self.dtype);
}

template <int64_t dims>
TensorPair adaptive_max_pool(RuleContext& rule, const Tensor& self, List<Size> output) {
  rule.require_rank(self, dims + 1, dims + 2);
  rule.require(!has_zero(self.sizes.drop_first(1)), "only the batch of {} may be empty", self);
  return {adapted(rule, self, dims, output, self.dtype),
          adapted(rule, self, dims, output, DType::int64)};
}

template <int64_t dims>
TensorPair fractional_max_pool(RuleContext& rule, const Tensor& self, List<Size> kernel,
                               List<Size> output, const Tensor& samples) {
  const Sizes sizes = adaptive_sizes(rule, self, dims, output);
  rule.require(!has_zero(self.sizes.drop_first(1)), "only the batch of {} may be empty", self);
  rule.require(kernel.size() == dims, "expected {} kernel sizes, but got {}", dims, kernel);
  if (!has_zero(sizes)) {
    rule.require_shape(samples, {samples.size(0), self.size(-dims - 1), dims});
    rule.require(samples.size(0) >= (self.rank() == dims + 2 ? self.size(0) : 1),
                 "the samples {} are too few for {}", samples, self);
  }
  for (int64_t d = 0; d < dims; ++d) {
    rule.require(kernel[d] > 0, "the kernel {} is empty", kernel);
    rule.require(output[d] + kernel[d] - 1 <= self.size(d - dims),
                 "the kernel {} is too large for {}", kernel, self);
  }
  return {rule.contiguous(sizes, self.dtype), rule.contiguous(sizes, DType::int64)};
}

template <int64_t dims>
Tensor max_unpool(RuleContext& rule, const Tensor& self, const Tensor& indices, List<Size> output) {
  require_dtype(rule, indices, DType::int64);
  rule.require_shape(indices, self.sizes);
  const Sizes sizes = adaptive_sizes(rule, self, dims, output);
  return dims == 2 ? pooled(rule, self, dims, sizes, self.dtype)
                   : rule.contiguous(sizes, self.dtype);
}

template <int64_t dims>
Tensor pool_backward(RuleContext& rule, const Tensor& grad, const Tensor& self) {
  rule.require_rank(self, dims + 1, dims + 2);
  rule.require_rank(grad, self.rank());
  return pooled(rule, self, dims, self.sizes, rule.same_dtype(grad, self));
}

template <int64_t dims>
Tensor adaptive_pool_backward(RuleContext& rule, const Tensor& grad, const Tensor& self) {
  const Tensor result = pool_backward<dims>(rule, grad, self);
  return dims == 3 ? rule.contiguous(result.sizes, result.dtype) : result;
}

template <int64_t dims>
Tensor max_pool_backward(RuleContext& rule, const Tensor& grad, const Tensor& self) {
  const Tensor result = pool_backward<dims>(rule, grad, self);
  return dims == 3 && is_unbatched_channels_last(rule, grad)
             ? unbatched_channels_last(rule, result.sizes, result.dtype)
             : result;
}

}  // namespace

#define REFOLD_WINDOW(n) \
  "(Tensor self, int[" #n "] kernel_size, int[" #n "] stride=[], int[" #n "] padding=0, "
#define REFOLD_POOLS(n, divisor)                                                                   \
  registry.add("max_pool" #n "d" REFOLD_WINDOW(n) "int[" #n                                        \
                                                  "] dilation=1, bool ceil_mode=False) -> Tensor", \
               max_pool<n>);                                                                       \
  registry.add("max_pool" #n "d_with_indices" REFOLD_WINDOW(                                       \
                   n) "int[" #n "] dilation=1, bool ceil_mode=False) -> (Tensor, Tensor)",         \
               max_pool_with_indices<n>);                                                          \
  registry.add("avg_pool" #n                                                                       \
               "d" REFOLD_WINDOW(n) "bool ceil_mode=False, bool count_include_pad=True" divisor    \
                                    ") -> Tensor",                                                 \
               avg_pool<n>);                                                                       \
  registry.add("adaptive_avg_pool" #n "d(Tensor self, SymInt[" #n "] output_size) -> Tensor",      \
               adaptive_avg_pool<n>);                                                              \
  registry.add("adaptive_max_pool" #n "d(Tensor self, int[" #n                                     \
               "] output_size) -> (Tensor, Tensor)",                                               \
               adaptive_max_pool<n>)
#define REFOLD_POOL_GRADIENT "(Tensor grad_output, Tensor self"
#define REFOLD_POOL_KERNELS(n)                                                                 \
  registry.add("_adaptive_avg_pool" #n "d(Tensor self, SymInt[" #n "] output_size) -> Tensor", \
               adaptive_avg_kernel<n>);                                                        \
  registry.add("fractional_max_pool" #n "d(Tensor self, int[" #n "] kernel_size, int[" #n      \
               "] output_size, Tensor random_samples) -> (Tensor, Tensor)",                    \
               fractional_max_pool<n>);                                                        \
  registry.add("_adaptive_avg_pool" #n "d_backward" REFOLD_POOL_GRADIENT ") -> Tensor",        \
               adaptive_pool_backward<n>);                                                     \
  registry.add("adaptive_max_pool" #n "d_backward" REFOLD_POOL_GRADIENT                        \
               ", Tensor indices) -> Tensor",                                                  \
               adaptive_pool_backward<n>);                                                     \
  registry.add("max_pool" #n "d_with_indices_backward" REFOLD_POOL_GRADIENT ", int[" #n        \
               "] kernel_size, int[" #n "] stride, int[" #n "] padding, int[" #n               \
               "] dilation, bool ceil_mode, Tensor indices) -> Tensor",                        \
               max_pool_backward<n>)

void add_pooling(Registry& registry) {
  REFOLD_POOLS(1, "");
  REFOLD_POOLS(2, ", int? divisor_override=None");
  REFOLD_POOLS(3, ", int? divisor_override=None");
  REFOLD_POOL_KERNELS(2);
  REFOLD_POOL_KERNELS(3);
  registry.add("avg_pool2d_backward" REFOLD_POOL_GRADIENT
               ", int[2] kernel_size, int[2] stride, int[2] padding, bool ceil_mode, bool "
               "count_include_pad, int? divisor_override) -> Tensor",
               pool_backward<2>);
  registry.add("max_unpool2d(Tensor self, Tensor indices, SymInt[2] output_size) -> Tensor",
               max_unpool<2>);
  registry.add(
      "max_unpool3d(Tensor self, Tensor indices, SymInt[3] output_size, int[3] stride, int[3] "
      "padding) -> Tensor",
      [](RuleContext& rule, const Tensor& self, const Tensor& indices, List<Size> output,
         List<Size> stride) {
        per_dimension(rule, stride, 3, 1, "stride");
        return max_unpool<3>(rule, self, indices, output);
      });
}

}  // namespace refold::ops
