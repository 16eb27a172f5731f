// Convolutions, their transposes and their gradients.
#include <algorithm>

#include "ops/copies.h"
#include "ops/family.h"
#include "ops/gradients.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "ops/views.h"
#include "ops/windows.h"

namespace refold::ops {
namespace {

// oneDNN takes a float32 volume unless it is one small sample. Only it keeps channels last in 3D.
bool uses_onednn(const Tensor& input, const Tensor& weight, Size groups) {
  // A complex convolution is made of real ones.
  const DType dtype = to_real(input.dtype);
  if (dtype != DType::float32) return is_half_precision(dtype);
  return decide_or((groups > 1) | ((weight.size(-1) > 3) & (weight.size(-2) > 3)) |
                       (input.size(0) > 1) | (product(input.sizes.first(4)) > 20480),
                   true);
}

// oneDNN does not transpose a volume whose output padding reaches the stride.
bool is_beyond_onednn(RuleContext& rule, const Tensor& weight, bool transposed, List<Size> stride,
                      List<Size> output_padding) {
  if (!transposed || weight.rank() != 5 || rule.device().kind != DeviceKind::cpu) return false;
  return !std::ranges::equal(per_dimension(rule, output_padding, 3, 0, "output_padding"),
                             per_dimension(rule, stride, 3, 1, "stride"),
                             [](Size extra, Size step) { return !known(extra >= step); });
}

// The result is channels-last if either operand is. One dimension is run as two.
Tensor convolved(RuleContext& rule, List<Size> sizes, const Tensor& input, const Tensor& weight,
                 Size groups) {
  if (input.rank() == 3) {
    // The parts of complex numbers have gaps, so they are always copied.
    const Tensor dense = is_complex(input.dtype) ? rule.contiguous(input.sizes, input.dtype)
                                                 : contiguous(rule, input);
    const Tensor flat = unsqueeze(rule, dense, 2);
    const Tensor result = convolved(rule, {sizes[0], sizes[1], 1, sizes[2]}, flat,
                                    unsqueeze(rule, weight, 2), groups);
    return select(rule, result, 2, 0);
  }
  MemoryFormat format = suggest_memory_format(input);
  if (format == MemoryFormat::contiguous_format) format = suggest_memory_format(weight);
  const DeviceKind device = rule.device().kind;
  const bool keeps_format =
      device == DeviceKind::cpu
          ? format != MemoryFormat::channels_last_3d || uses_onednn(input, weight, groups)
          : device != DeviceKind::meta && input.dtype != DType::float64;
  return in_format(rule, sizes, input.dtype,
                   keeps_format ? format : MemoryFormat::contiguous_format);
}

Size output_channels(RuleContext& rule, const Tensor& input, const Tensor& weight, bool transposed,
                     Size groups) {
  rule.require(groups > 0, "groups must be positive, but is {}", groups);
  rule.require((weight.size(0) >= groups) & (mod(weight.size(0), groups) == 0),
               "the weight {} does not divide into {} groups", weight, groups);
  rule.require_equal(input.size(1), transposed ? weight.size(0) : weight.size(1) * groups,
                     "the channels of {} do not match the weight {} in {} groups", input, weight,
                     groups);
  return transposed ? weight.size(1) * groups : weight.size(0);
}

Tensor convolution(RuleContext& rule, const Tensor& input, const Tensor& weight, const Tensor* bias,
                   List<Size> stride, List<Size> padding, List<Size> dilation, bool transposed,
                   List<Size> output_padding, Size groups) {
  rule.require_rank(weight, 3, 5);
  rule.require(input.rank() == weight.rank(), "the input {} and the weight {} differ in rank",
               input, weight);
  rule.same_dtype(input, weight);
  const int64_t dims = weight.rank() - 2;
  if (!has_zero(input.sizes.first(2))) {
    rule.require(!has_zero(input.sizes), "only the batch or the channels of {} may be empty",
                 input);
    rule.require(!has_zero(weight.sizes), "the weight {} is empty", weight);
  }
  const Sizes extras = per_dimension(rule, output_padding, dims, 0, "output_padding");
  const Sizes steps = per_dimension(rule, stride, dims, 1, "stride");
  const Sizes pads = per_dimension(rule, padding, dims, 0, "padding");
  const Sizes gaps = per_dimension(rule, dilation, dims, 1, "dilation");
  Sizes sizes{input.size(0), output_channels(rule, input, weight, transposed, groups)};
  if (bias != nullptr) {
    rule.require_shape(*bias, {sizes[1]});
    rule.same_dtype(input, *bias);
  }
  for (int64_t d = 0; d < dims; ++d) {
    const Size span = window_span(weight.size(d + 2), gaps[d]);
    const Size size = input.size(d + 2);
    if (transposed) {
      const Size extra = extras[d];
      rule.require(extra < max(steps[d], gaps[d]),
                   "output_padding {} must be below the stride or the dilation", output_padding);
      sizes.push_back((size - 1) * steps[d] - 2 * pads[d] + span + extra);
    } else {
      rule.require(size + 2 * pads[d] >= span, "the kernel of {} is larger than {} with padding {}",
                   weight, input, padding);
      sizes.push_back(floor_div(size + 2 * pads[d] - span, steps[d]) + 1);
    }
  }
  return is_beyond_onednn(rule, weight, transposed, stride, output_padding)
             ? rule.contiguous(sizes, input.dtype)
             : convolved(rule, sizes, input, weight, groups);
}

/// Runs `batched` on the input, with a batch of one if it has none.
template <int64_t dims, class Batched>
Tensor with_batch(RuleContext& rule, const Tensor& input, const Batched& batched) {
  rule.require_rank(input, dims + 1, dims + 2);
  if (input.rank() == dims + 2) return batched(input);
  return select(rule, batched(unsqueeze(rule, input, 0)), 0, 0);
}

template <int64_t dims>
Tensor conv(RuleContext& rule, const Tensor& input, const Tensor& weight, const Tensor* bias,
            List<Size> stride, List<Size> padding, List<Size> dilation, Size groups) {
  return with_batch<dims>(rule, input, [&](const Tensor& batch) {
    return convolution(rule, batch, weight, bias, stride, padding, dilation, false, {0}, groups);
  });
}

template <int64_t dims>
Tensor conv_padded(RuleContext& rule, const Tensor& input, const Tensor& weight, const Tensor* bias,
                   List<Size> stride, std::string_view padding, List<Size> dilation, Size groups) {
  if (padding == "valid")
    return conv<dims>(rule, input, weight, bias, stride, {0}, dilation, groups);
  rule.require(padding == "same", "padding must be valid or same, but is {}", padding);
  for (const Size step : stride)
    rule.require_equal(step, 1, "padding 'same' needs a stride of 1, not {}", stride);
  rule.require_rank(weight, dims + 2);
  const Sizes gaps = per_dimension(rule, dilation, dims, 1, "dilation");
  return with_batch<dims>(rule, input, [&](const Tensor& batch) {
    Sizes sizes = batch.sizes;
    for (int64_t d = 0; d < dims; ++d) sizes[d + 2] += window_span(weight.size(d + 2), gaps[d]) - 1;
    const Tensor padded = in_format(rule, sizes, batch.dtype, suggest_memory_format(batch));
    return convolution(rule, padded, weight, bias, stride, {0}, dilation, false, {0}, groups);
  });
}

template <int64_t dims>
Tensor conv_transpose(RuleContext& rule, const Tensor& input, const Tensor& weight,
                      const Tensor* bias, List<Size> stride, List<Size> padding,
                      List<Size> output_padding, Size groups, List<Size> dilation) {
  return with_batch<dims>(rule, input, [&](const Tensor& batch) {
    return convolution(rule, batch, weight, bias, stride, padding, dilation, true, output_padding,
                       groups);
  });
}

TensorTriple convolution_backward(RuleContext& rule, const Tensor& grad, const Tensor& input,
                                  const Tensor& weight, Unused, List<Size> stride,
                                  List<Size> padding, List<Size> dilation, bool transposed,
                                  List<Size> output_padding, Size groups, List<bool> wanted) {
  rule.require_shape(grad, convolution(rule, input, weight, nullptr, stride, padding, dilation,
                                       transposed, output_padding, groups)
                               .sizes);
  const auto gradient = [&](const Tensor& of) {
    return is_beyond_onednn(rule, weight, transposed, stride, output_padding)
               ? rule.contiguous(of.sizes, input.dtype)
               : convolved(rule, of.sizes, input, weight, groups);
  };
  return {if_wanted(wanted[0], gradient(input)), if_wanted(wanted[1], gradient(weight)),
          if_wanted(wanted[2], rule.contiguous({grad.size(1)}, grad.dtype))};
}

}  // namespace

#define REFOLD_CONV_OPERANDS "(Tensor input, Tensor weight, Tensor? bias=None, "
#define REFOLD_CONVOLUTIONS(n, transposed_overload)                                          \
  registry.add("conv" #n "d" REFOLD_CONV_OPERANDS "SymInt[" #n "] stride=1, SymInt[" #n      \
               "] padding=0, SymInt[" #n "] dilation=1, SymInt groups=1) -> Tensor",         \
               conv<n>);                                                                     \
  registry.add("conv" #n "d.padding" REFOLD_CONV_OPERANDS "SymInt[" #n                       \
               "] stride=1, str padding='valid', SymInt[" #n                                 \
               "] dilation=1, SymInt groups=1) -> Tensor",                                   \
               conv_padded<n>);                                                              \
  registry.add("conv_transpose" #n "d" transposed_overload REFOLD_CONV_OPERANDS "SymInt[" #n \
               "] stride=1, SymInt[" #n "] padding=0, SymInt[" #n                            \
               "] output_padding=0, SymInt groups=1, SymInt[" #n "] dilation=1) -> Tensor",  \
               conv_transpose<n>)
#define REFOLD_CONV_GEOMETRY                                                         \
  "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] " \
  "output_padding, SymInt groups"

void add_convolution(Registry& registry) {
  REFOLD_CONVOLUTIONS(1, "");
  REFOLD_CONVOLUTIONS(2, ".input");
  REFOLD_CONVOLUTIONS(3, ".input");
  registry.add("convolution(Tensor input, Tensor weight, Tensor? bias, " REFOLD_CONV_GEOMETRY
               ") -> Tensor",
               convolution);
  registry.add(
      "_convolution(Tensor input, Tensor weight, Tensor? bias, " REFOLD_CONV_GEOMETRY
      ", bool benchmark, bool deterministic, bool cudnn_enabled, bool allow_tf32) -> Tensor",
      convolution);
  registry.add(
      "convolution_backward(Tensor grad_output, Tensor input, Tensor weight, SymInt[]? "
      "bias_sizes, " REFOLD_CONV_GEOMETRY ", bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
      convolution_backward);
}

}  // namespace refold::ops
