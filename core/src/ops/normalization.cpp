// Layer, RMS, group, batch, instance and weight normalisation, and their gradients.
#include "ops/broadcast.h"
#include "ops/copies.h"
#include "ops/family.h"
#include "ops/gradients.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace refold::ops {
namespace {

/// Checks the dtypes of a norm's parameters, and gives that of its saved statistics. Parameters
/// have the input's dtype, or are all float32 beside a half-precision input.
DType statistics_dtype(RuleContext& rule, const Tensor& input, List<const Tensor*> parameters) {
  require_floating(rule, input);
  const Tensor* first = nullptr;
  for (const Tensor* parameter : parameters) {
    if (parameter == nullptr) continue;
    if (first == nullptr) first = parameter;
    if (parameter->dtype != accumulation_dtype(input.dtype)) rule.same_dtype(input, *parameter);
    if (input.device.kind == DeviceKind::cpu) rule.same_dtype(*first, *parameter);
  }
  if (input.device.kind != DeviceKind::cpu) return accumulation_dtype(input.dtype);
  return first != nullptr ? first->dtype : input.dtype;
}

TensorTriple with_statistics(RuleContext& rule, const Tensor& output, List<Size> sizes,
                             DType dtype) {
  return {output, without_grad(rule.contiguous(sizes, dtype)),
          without_grad(rule.contiguous(sizes, dtype))};
}

TensorTriple norm_gradients(RuleContext& rule, const Tensor& of_input, List<Size> parameter_sizes,
                            const Tensor* weight, List<bool> wanted) {
  const DType dtype = weight != nullptr ? weight->dtype : of_input.dtype;
  return {if_wanted(wanted[0], of_input),
          if_wanted(wanted[1], rule.contiguous(parameter_sizes, dtype)),
          if_wanted(wanted[2], rule.contiguous(parameter_sizes, dtype))};
}

// Layer and RMS norm.

void require_normalized_shape(RuleContext& rule, const Tensor& input, List<Size> shape,
                              List<const Tensor*> parameters) {
  const char* mismatch = "the input {} does not end in normalized_shape {}";
  rule.require(!shape.empty(), "normalized_shape must have a dimension");
  rule.require(input.rank() >= shape.size(), mismatch, input, shape);
  for (int64_t i = 0; i < shape.size(); ++i)
    rule.require_equal(input.size(i - shape.size()), shape[i], mismatch, input, shape);
  for (const Tensor* parameter : parameters)
    if (parameter != nullptr) rule.require_shape(*parameter, shape);
}

Sizes row_statistics_sizes(const Tensor& input, int64_t normalized_rank) {
  Sizes sizes = input.sizes;
  for (int64_t i = 1; i <= normalized_rank; ++i) sizes[sizes.size() - i] = 1;
  return sizes;
}

Tensor layer_norm(RuleContext& rule, const Tensor& input, List<Size> shape, const Tensor* weight,
                  const Tensor* bias) {
  require_normalized_shape(rule, input, shape, {weight, bias});
  statistics_dtype(rule, input, {weight, bias});
  return rule.contiguous(input.sizes, input.dtype);
}

TensorTriple native_layer_norm(RuleContext& rule, const Tensor& input, List<Size> shape,
                               const Tensor* weight, const Tensor* bias) {
  const Tensor output = layer_norm(rule, input, shape, weight, bias);
  return with_statistics(rule, output, row_statistics_sizes(input, shape.size()),
                         statistics_dtype(rule, input, {weight, bias}));
}

TensorTriple layer_norm_backward(RuleContext& rule, Unused /*grad*/, const Tensor& input,
                                 List<Size> shape, Unused /*mean*/, Unused /*rstd*/,
                                 const Tensor* weight, const Tensor* bias, List<bool> wanted) {
  return norm_gradients(rule, layer_norm(rule, input, shape, weight, bias), shape,
                        weight != nullptr ? weight : bias, wanted);
}

TensorPair fused_rms_norm(RuleContext& rule, const Tensor& input, List<Size> shape,
                          const Tensor* weight) {
  require_normalized_shape(rule, input, shape, {weight});
  require_inexact(rule, input);
  const DType wide = accumulation_dtype(input.dtype);
  const Tensor scale = rule.contiguous(row_statistics_sizes(input, shape.size()), wide);
  const bool has_kernel = input.device.kind == DeviceKind::cuda && is_floating(input.dtype) &&
                          (weight == nullptr || weight->dtype == input.dtype);
  if (has_kernel) return {rule.contiguous(input.sizes, input.dtype), without_grad(scale)};
  return {in_format(rule, input.sizes, input.dtype, suggest_memory_format(input)),
          with_grad_from(scale, {&input})};
}

Tensor rms_norm(RuleContext& rule, const Tensor& input, List<Size> shape, const Tensor* weight) {
  return fused_rms_norm(rule, input, shape, weight)[0];
}

TensorPair rms_norm_backward(RuleContext& rule, Unused /*grad*/, const Tensor& input,
                             List<Size> shape, Unused /*rstd*/, const Tensor* weight,
                             List<bool> wanted) {
  const TensorTriple all = norm_gradients(rule, layer_norm(rule, input, shape, weight, nullptr),
                                          shape, weight, {wanted[0], wanted[1], false});
  return {all[0], all[1]};
}

// Group norm.

void require_per_channel(RuleContext& rule, const Tensor& input, List<const Tensor*> parameters) {
  rule.require(input.rank() >= 2, "the input needs a batch and channels, got {}", input);
  for (const Tensor* parameter : parameters) {
    if (parameter == nullptr) continue;
    rule.require_equal(parameter->numel(), input.size(1),
                       "expected one value for each channel of {}, got {}", input, *parameter);
  }
}

Tensor group_norm(RuleContext& rule, const Tensor& input, int64_t groups, const Tensor* weight,
                  const Tensor* bias) {
  require_per_channel(rule, input, {weight, bias});
  rule.require(groups > 0, "the number of groups must be positive, got {}", groups);
  rule.require(mod(input.size(1), groups) == 0, "the channels of {} do not divide into {} groups",
               input, groups);
  rule.require(input.size(1) > 0, "the input {} has no channels", input);
  rule.require(product(input.sizes.drop_first(2)) > 0, "the spatial sizes of {} are empty", input);
  for (const Tensor* parameter : {weight, bias})
    if (parameter != nullptr) rule.require_rank(*parameter, 1);
  statistics_dtype(rule, input, {weight, bias});
  const bool keeps_format = input.device.kind == DeviceKind::cpu;
  return in_format(rule, input.sizes, input.dtype,
                   keeps_format ? suggest_memory_format(input) : MemoryFormat::contiguous_format);
}

TensorTriple native_group_norm(RuleContext& rule, const Tensor& input, const Tensor* weight,
                               const Tensor* bias, Size batch, Size channels, Size area,
                               int64_t groups) {
  const Tensor output = group_norm(rule, input, groups, weight, bias);
  rule.require_equal(input.numel(), batch * channels * area,
                     "the input {} does not have N={}, C={} and HxW={}", input, batch, channels,
                     area);
  const DType dtype = statistics_dtype(rule, input, {weight, bias});
  const DType saved = input.device.kind == DeviceKind::cpu ? dtype : input.dtype;
  return {output, rule.contiguous({batch, groups}, saved), rule.contiguous({batch, groups}, saved)};
}

TensorTriple group_norm_backward(RuleContext& rule, Unused /*grad*/, const Tensor& input,
                                 Unused /*mean*/, Unused /*rstd*/, const Tensor* weight,
                                 Unused /*batch*/, Size channels, Unused /*area*/, int64_t groups,
                                 List<bool> wanted) {
  return norm_gradients(rule, group_norm(rule, input, groups, weight, nullptr), {channels}, weight,
                        wanted);
}

// Batch and instance norm.

/// The CPU kernel tries the contiguous formats in turn; the others keep the input's order.
Tensor batch_norm_output(RuleContext& rule, const Tensor& input) {
  if (input.device.kind != DeviceKind::cpu) return rule.like(input, input.dtype);
  if (is_contiguous(input)) return rule.contiguous(input.sizes, input.dtype);
  const MemoryFormat last =
      input.rank() == 5 ? MemoryFormat::channels_last_3d : MemoryFormat::channels_last;
  return in_format(rule, input.sizes, input.dtype,
                   is_contiguous(input, last) ? last : suggest_memory_format(input));
}

/// Checks the arguments, and gives the dtype of the saved statistics.
DType check_statistics(RuleContext& rule, const Tensor& input, const Tensor* weight,
                       const Tensor* bias, const Tensor* mean, const Tensor* variance,
                       bool training) {
  require_per_channel(rule, input, {weight, bias, mean, variance});
  rule.require(training || (mean != nullptr && variance != nullptr),
               "running_mean and running_var are needed when not training");
  return statistics_dtype(rule, input, {weight, bias, mean, variance});
}

TensorTriple native_batch_norm(RuleContext& rule, const Tensor& input, const Tensor* weight,
                               const Tensor* bias, const Tensor* mean, const Tensor* variance,
                               bool training) {
  const DType dtype = check_statistics(rule, input, weight, bias, mean, variance, training);
  if (training) rule.require(input.numel() > 0, "cannot train on the empty input {}", input);
  const bool saves = training || input.device.kind != DeviceKind::cpu;
  return with_statistics(rule, batch_norm_output(rule, input), {saves ? input.size(1) : 0}, dtype);
}

bool cudnn_takes_batch_norm(const Tensor& input, const Tensor* weight, const Tensor* bias,
                            bool training) {
  if (input.device.kind != DeviceKind::cuda || input.rank() < 3) return false;
  if (weight == nullptr || bias == nullptr) return false;
  if (input.dtype == DType::bfloat16 || is_half_precision(weight->dtype)) return false;
  // A batch of unknown size is taken to be within cuDNN's limit, which saves a guard.
  return !known(input.size(0) > (training ? 880801 : 65535));
}

Tensor batch_norm(RuleContext& rule, const Tensor& input, const Tensor* weight, const Tensor* bias,
                  const Tensor* mean, const Tensor* variance, bool training) {
  if (is_empty(input)) return with_grad_from(rule.like(input, input.dtype), {&input, weight, bias});
  check_statistics(rule, input, weight, bias, mean, variance, training);
  if (cudnn_takes_batch_norm(input, weight, bias, training))
    return in_format(rule, input.sizes, input.dtype, suggest_memory_format(input));
  return batch_norm_output(rule, input);
}

/// The forms that fix `training`. They differ in what follows the first three results.
template <bool training, bool has_reserve, bool returns_statistics>
void fixed_batch_norm(RuleContext& rule, const Tensor& input, const Tensor* weight,
                      const Tensor* bias, const Tensor* mean, const Tensor* variance) {
  const bool writes = training && !returns_statistics;
  const bool reads = writes || !training;
  require_per_channel(rule, input, {mean, variance});
  rule.emit(native_batch_norm(rule, input, weight, bias, reads ? mean : nullptr,
                              reads ? variance : nullptr, training));
  if (has_reserve) rule.emit(rule.contiguous({0}, DType::uint8));
  if (!returns_statistics) return;
  for (const Tensor* running : {mean, variance})
    rule.emit(without_grad(rule.like(*running, running->dtype)));
}

void functional_batch_norm(RuleContext& rule, const Tensor& input, const Tensor* weight,
                           const Tensor* bias, const Tensor& mean, const Tensor& variance,
                           bool training) {
  (training ? fixed_batch_norm<true, false, true>
            : fixed_batch_norm<false, false, true>)(rule, input, weight, bias, &mean, &variance);
}

TensorTriple untracked_batch_norm(RuleContext& rule, const Tensor& input, const Tensor* weight,
                                  const Tensor* bias, bool training) {
  return native_batch_norm(rule, input, weight, bias, nullptr, nullptr, training);
}

TensorTriple batch_norm_backward(RuleContext& rule, const Tensor& grad, const Tensor& input,
                                 const Tensor* weight, Unused /*mean*/, Unused /*variance*/,
                                 Unused /*saved_mean*/, Unused /*saved_invstd*/, Unused /*train*/,
                                 Unused /*eps*/, List<bool> wanted) {
  require_per_channel(rule, input, {weight});
  require_floating(rule, input);
  rule.require_shape(grad, input.sizes);
  const Tensor of_input =
      input.device.kind == DeviceKind::cpu
          ? in_format(rule, input.sizes, input.dtype, suggest_memory_format(input))
          : rule.like(input, input.dtype);
  return norm_gradients(rule, of_input, {input.size(1)}, weight, wanted);
}

Tensor instance_norm(RuleContext& rule, const Tensor& input, const Tensor* weight,
                     const Tensor* bias, const Tensor* mean, const Tensor* variance,
                     bool use_input_stats) {
  check_statistics(rule, input, weight, bias, mean, variance, use_input_stats);
  return rule.contiguous(input.sizes, input.dtype);
}

// Weight norm.

TensorPair fused_weight_norm(RuleContext& rule, const Tensor& v, const Tensor& g) {
  require_floating(rule, v);
  return {rule.contiguous(v.sizes, rule.same_dtype(v, g)),
          without_grad(rule.strided(g.sizes, g.strides, accumulation_dtype(g.dtype)))};
}

Tensor weight_norm(RuleContext& rule, const Tensor& v, const Tensor& g, int64_t dim) {
  if (dim == 0 || dim == v.rank() - 1) return fused_weight_norm(rule, v, g)[0];
  require_inexact(rule, v);
  // A `dim` of -1 stands for the norm of the whole tensor.
  Sizes norm_sizes(dim == -1 ? 0 : v.rank(), 1);
  if (dim != -1) norm_sizes[rule.wrap_dim(dim, v.rank())] = v.size(dim);
  const Tensor norm = rule.contiguous(norm_sizes, to_real(v.dtype));
  return arithmetic(rule, contiguous(rule, v), arithmetic(rule, contiguous(rule, g), norm));
}

TensorPair weight_norm_backward(RuleContext& rule, Unused /*grad*/, const Tensor& v,
                                const Tensor& g) {
  return {rule.contiguous(v.sizes, v.dtype), rule.contiguous(g.sizes, g.dtype)};
}

}  // namespace

#define REFOLD_AFFINE "(Tensor input, Tensor? weight, Tensor? bias, "

void add_normalization(Registry& registry) {
  registry.add(
      "layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
      "float eps=1e-05, bool cudnn_enable=True) -> Tensor",
      layer_norm);
  registry.add(
      "native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, "
      "float eps) -> (Tensor, Tensor, Tensor)",
      native_layer_norm);
  registry.add(
      "native_layer_norm_backward(Tensor grad_out, Tensor input, SymInt[] normalized_shape, "
      "Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias, bool[3] output_mask) "
      "-> (Tensor, Tensor, Tensor)",
      layer_norm_backward);
  registry.add(
      "rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None) "
      "-> Tensor",
      rms_norm);
  registry.add(
      "_fused_rms_norm(Tensor input, int[] normalized_shape, Tensor? weight, float? eps) "
      "-> (Tensor, Tensor)",
      fused_rms_norm);
  registry.add(
      "_fused_rms_norm_backward(Tensor grad_out, Tensor input, int[] normalized_shape, Tensor "
      "rstd, "
      "Tensor? weight, bool[2] output_mask) -> (Tensor, Tensor)",
      rms_norm_backward);

  registry.add(
      "group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, "
      "float eps=1e-05, bool cudnn_enabled=True) -> Tensor",
      group_norm);
  registry.add("native_group_norm" REFOLD_AFFINE
               "SymInt N, SymInt C, SymInt HxW, int group, float eps) -> (Tensor, Tensor, Tensor)",
               native_group_norm);
  registry.add(
      "native_group_norm_backward(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, "
      "Tensor? weight, SymInt N, SymInt C, SymInt HxW, int group, bool[3] output_mask) "
      "-> (Tensor, Tensor, Tensor)",
      group_norm_backward);

  registry.add("batch_norm" REFOLD_AFFINE
               "Tensor? running_mean, Tensor? running_var, bool training, float momentum, "
               "float eps, bool cudnn_enabled) -> Tensor",
               batch_norm);
  registry.add("instance_norm" REFOLD_AFFINE
               "Tensor? running_mean, Tensor? running_var, bool use_input_stats, float momentum, "
               "float eps, bool cudnn_enabled) -> Tensor",
               instance_norm);
  registry.add("native_batch_norm" REFOLD_AFFINE
               "Tensor? running_mean, Tensor? running_var, bool training, float momentum, "
               "float eps) -> (Tensor, Tensor, Tensor)",
               native_batch_norm);
  registry.add("_native_batch_norm_legit" REFOLD_AFFINE
               "Tensor(a!) running_mean, Tensor(b!) running_var, bool training, float momentum, "
               "float eps) -> (Tensor, Tensor, Tensor)",
               native_batch_norm);
  registry.add("_native_batch_norm_legit.no_stats" REFOLD_AFFINE
               "bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
               untracked_batch_norm);
  registry.add("_native_batch_norm_legit_functional" REFOLD_AFFINE
               "Tensor running_mean, Tensor running_var, bool training, float momentum, float eps) "
               "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
               functional_batch_norm);
  registry.add("_native_batch_norm_legit_no_training" REFOLD_AFFINE
               "Tensor running_mean, Tensor running_var, float momentum, float eps) "
               "-> (Tensor, Tensor, Tensor)",
               fixed_batch_norm<false, false, false>);
  registry.add("_batch_norm_no_update" REFOLD_AFFINE
               "Tensor? running_mean, Tensor? running_var, float momentum, float eps) "
               "-> (Tensor, Tensor, Tensor, Tensor)",
               fixed_batch_norm<false, true, false>);
  registry.add("_batch_norm_with_update" REFOLD_AFFINE
               "Tensor(a!) running_mean, Tensor(b!) running_var, float momentum, float eps) "
               "-> (Tensor, Tensor, Tensor, Tensor)",
               fixed_batch_norm<true, true, false>);
  registry.add("_batch_norm_with_update_functional" REFOLD_AFFINE
               "Tensor running_mean, Tensor running_var, float momentum, float eps) "
               "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
               fixed_batch_norm<true, true, true>);
  registry.add(
      "native_batch_norm_backward(Tensor grad_out, Tensor input, Tensor? weight, "
      "Tensor? running_mean, Tensor? running_var, Tensor? save_mean, Tensor? save_invstd, "
      "bool train, float eps, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
      batch_norm_backward);
  registry.add(
      "batch_norm_backward(Tensor grad_out, Tensor input, Tensor? weight, Tensor? running_mean, "
      "Tensor? running_var, Tensor? save_mean, Tensor? save_var, bool update, float eps, "
      "bool[3] output_mask, Tensor reserve) -> (Tensor, Tensor, Tensor)",
      batch_norm_backward);

  registry.add("_weight_norm(Tensor v, Tensor g, int dim=0) -> Tensor", weight_norm);
  registry.add("_weight_norm_interface(Tensor v, Tensor g, int dim=0) -> (Tensor, Tensor)",
               fused_weight_norm);
  registry.add(
      "_weight_norm_interface_backward(Tensor grad_w, Tensor saved_v, Tensor saved_g, "
      "Tensor saved_norms, int dim) -> (Tensor, Tensor)",
      weight_norm_backward);
}

#undef REFOLD_AFFINE

}  // namespace refold::ops
