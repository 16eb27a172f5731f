// Scaled dot-product attention and its kernels.
//
// The kernels agree on the shape and differ in strides, so the rule makes PyTorch's choice among
// them. docs/operators.md says what is assumed where that choice depends on the hardware.
#include "ops/broadcast.h"
#include "ops/family.h"
#include "ops/gradients.h"
#include "ops/matmul.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "ops/views.h"

namespace refold::ops {
namespace {

/// Each is [batch, heads, sequence, features] for a fused kernel.
struct AttentionInputs {
  const Tensor& query;
  const Tensor& key;
  const Tensor& value;
};

void require_dropout(RuleContext& rule, double dropout) {
  rule.require(dropout >= 0 && dropout <= 1, "dropout_p must lie in [0, 1], got {}", dropout);
}

void require_attention_inputs(RuleContext& rule, const AttentionInputs& in) {
  rule.require(in.query.rank() >= 2 && in.key.rank() >= 2 && in.value.rank() >= 2,
               "query, key and value need 2 dimensions, got {}, {} and {}", in.query, in.key,
               in.value);
  rule.same_dtype(in.query, in.key);
  rule.same_dtype(in.query, in.value);
  require_floating(rule, in.query);
  rule.require_equal(in.query.size(-1), in.key.size(-1),
                     "query and key differ in features: {} and {}", in.query, in.key);
  rule.require_equal(in.key.size(-2), in.value.size(-2),
                     "key and value differ in length: {} and {}", in.key, in.value);
}

void require_fused_inputs(RuleContext& rule, const AttentionInputs& in) {
  for (const Tensor* input : {&in.query, &in.key, &in.value}) rule.require_rank(*input, 4);
  require_attention_inputs(rule, in);
}

bool sizes_agree(Size a, Size b) { return decide_or(a == b, false); }

/// What every fused kernel asks of its inputs.
bool can_fuse(const AttentionInputs& in, bool grouped) {
  for (const Tensor* input : {&in.query, &in.key, &in.value}) {
    if (input->rank() != 4 || !is_one(input->stride(3)) || is_zero(input->size(2))) return false;
    if (!sizes_agree(input->size(0), in.query.size(0))) return false;
  }
  const Size heads = in.key.size(1);
  if (!sizes_agree(heads, in.value.size(1))) return false;
  const bool shares_one_head = in.query.device.kind == DeviceKind::cpu && known(heads == 1);
  return shares_one_head || sizes_agree(heads, in.query.size(1)) ||
         (grouped && !is_zero(heads) && is_zero(mod(in.query.size(1), heads)));
}

bool cpu_kernel_takes_mask(const AttentionInputs& in, const Tensor& mask) {
  if (mask.requires_grad || (mask.rank() != 2 && mask.rank() != 4)) return false;
  for (int64_t dim = -mask.rank(); dim < 0; ++dim) {
    const Size wanted = dim == -1 ? in.key.size(2) : in.query.size(dim);
    if (!known(mask.size(dim) == 1) && !sizes_agree(mask.size(dim), wanted)) return false;
  }
  return true;
}

/// A new tensor that is stored with its dimensions 1 and 2 swapped.
Tensor sequence_major(RuleContext& rule, List<Size> sizes, DType dtype) {
  Dims order{1, 2, 0};
  if (sizes.size() == 4) order.insert(0, 3);
  return rule.strided(sizes, strides_in_order(sizes, order), dtype);
}

Tensor efficient_output(RuleContext& rule, const AttentionInputs& in) {
  Sizes sizes = in.query.sizes;
  sizes.back() = in.value.size(-1);
  return sequence_major(rule, sizes, in.query.dtype);
}

/// Keys or values with each head repeated for its group of query heads.
Tensor ungrouped(RuleContext& rule, const Tensor& query, const Tensor& shared) {
  rule.require(query.rank() >= 3 && shared.rank() >= 3,
               "enable_gqa needs a dimension of heads, got {} and {}", query, shared);
  if (sizes_agree(query.size(-3), shared.size(-3))) return shared;
  rule.require(mod(query.size(-3), shared.size(-3)) == 0,
               "the heads of {} must divide those of the query {}", shared, query);
  Sizes sizes = shared.sizes;
  sizes[sizes.size() - 3] = query.size(-3);
  return rule.contiguous(sizes, shared.dtype);
}

/// The output and the weights, from the two products that define attention.
TensorPair unfused_attention(RuleContext& rule, const AttentionInputs& in, const Tensor* mask,
                             bool is_causal, bool grouped) {
  rule.require(mask == nullptr || !is_causal, "attn_mask cannot be given with is_causal");
  const Tensor key = grouped ? ungrouped(rule, in.query, in.key) : in.key;
  const Tensor weights = matmul(rule, in.query, transpose(rule, key, -2, -1));
  if (mask != nullptr) require_expandable(rule, *mask, weights.sizes);
  return {matmul(rule, weights, grouped ? ungrouped(rule, in.query, in.value) : in.value),
          with_grad_from(weights, {&in.query, &in.key, mask})};
}

// Flash attention pads the features to a multiple of 8, and its output is cut back from that.
Tensor flash_output(RuleContext& rule, const Tensor& query) {
  if (is_zero(mod(query.size(3), 8))) return rule.like(query, query.dtype);
  Sizes padded = query.sizes;
  padded.back() = ceil_div(padded.back(), 8) * 8;
  return narrow(rule, rule.contiguous(padded, query.dtype), 3, 0, query.size(3));
}

// In PyTorch's default order, on a GPU that has both kernels. Empty if neither takes the call.
std::optional<Tensor> fused_cuda_attention(RuleContext& rule, const AttentionInputs& in,
                                           const Tensor* mask, bool is_causal) {
  const auto& [query, key, value] = in;
  if (is_half_precision(query.dtype) && mask == nullptr &&
      sizes_agree(query.size(3), value.size(3)) && decide_or(query.size(3) <= 256, true) &&
      (!is_causal || sizes_agree(query.size(2), key.size(2)))) {
    return flash_output(rule, query);
  }
  if (query.dtype == DType::float64 || (mask != nullptr && !is_one(mask->stride(-1))))
    return std::nullopt;
  if (mask != nullptr)
    require_expandable(rule, *mask, {query.size(0), query.size(1), query.size(2), key.size(2)});
  const int64_t alignment = 16 / element_bytes(query.dtype);
  if (!is_zero(mod(query.size(3), alignment)) || !is_zero(mod(value.size(3), alignment)))
    return std::nullopt;
  return efficient_output(rule, in);
}

Tensor attention(RuleContext& rule, const Tensor& query, const Tensor& key, const Tensor& value,
                 const Tensor* mask, double dropout, bool is_causal, Unused /*scale*/,
                 bool grouped) {
  const AttentionInputs in{query, key, value};
  require_attention_inputs(rule, in);
  // Heads without a batch get a batch of one, so that a fused kernel can take them.
  if (query.rank() == 3 && key.rank() == 3 && value.rank() == 3) {
    Tensor batched_mask = mask != nullptr ? *mask : Tensor();
    while (mask != nullptr && batched_mask.rank() < 4)
      batched_mask = unsqueeze(rule, batched_mask, 0);
    const Tensor batched = attention(
        rule, unsqueeze(rule, query, 0), unsqueeze(rule, key, 0), unsqueeze(rule, value, 0),
        mask != nullptr ? &batched_mask : nullptr, dropout, is_causal, {}, grouped);
    return select(rule, batched, 0, 0);
  }
  require_dropout(rule, dropout);
  if (mask != nullptr) {
    rule.require(mask->dtype == DType::boolean || mask->dtype == DType::float32 ||
                     mask->dtype == query.dtype,
                 "attn_mask must be bool, float32 or {}, got {}", query.dtype, mask->dtype);
  }
  const DeviceKind device = query.device.kind;
  if (device > DeviceKind::meta)
    rule.unsupported("the choice of kernel on {} is not known", query.device);

  if (device != DeviceKind::meta && can_fuse(in, grouped)) {
    if (device == DeviceKind::cuda) {
      if (const auto fused = fused_cuda_attention(rule, in, mask, is_causal)) return *fused;
    } else if (sizes_agree(query.size(3), value.size(3)) && dropout == 0 &&
               (mask == nullptr || cpu_kernel_takes_mask(in, *mask))) {
      return rule.like(query, query.dtype);
    }
  }
  return unfused_attention(rule, in, mask, is_causal, grouped)[0];
}

TensorPair math_attention(RuleContext& rule, const Tensor& query, const Tensor& key,
                          const Tensor& value, const Tensor* mask, double dropout, bool is_causal,
                          Unused /*dropout_mask*/, Unused /*scale*/, bool grouped) {
  require_attention_inputs(rule, {query, key, value});
  require_dropout(rule, dropout);
  return unfused_attention(rule, {query, key, value}, mask, is_causal, grouped);
}

Tensor log_sum_exp(RuleContext& rule, List<Size> sizes) {
  return without_grad(rule.contiguous(sizes, DType::float32));
}

/// PyTorch's fake kernels keep the state of the random generator on the meta device.
Tensor generator_state(RuleContext& rule, List<Size> sizes, DType dtype) {
  Tensor state = rule.contiguous(sizes, dtype);
  state.device = {DeviceKind::meta};
  return state;
}

TensorPair cpu_flash_attention(RuleContext& rule, const Tensor& query, const Tensor& key,
                               const Tensor& value, double dropout, Unused /*is_causal*/,
                               const Tensor* mask) {
  require_fused_inputs(rule, {query, key, value});
  rule.require(dropout == 0, "the CPU kernel has no dropout, got {}", dropout);
  rule.require_equal(query.size(3), value.size(3), "query and value differ in features: {} and {}",
                     query, value);
  if (mask != nullptr) {
    rule.require(mask->rank() == 2 || mask->rank() == 4, "attn_mask must have rank 2 or 4, got {}",
                 *mask);
    if (mask->dtype != DType::float32) rule.same_dtype(query, *mask);
  }
  return {
      rule.like(query, query.dtype),
      without_grad(sequence_major(rule, query.sizes.first(3), accumulation_dtype(query.dtype)))};
}

/// The results that flash and cuDNN attention share, up to the generator's state.
void emit_dense_results(RuleContext& rule, const AttentionInputs& in, const Tensor& output,
                        const Tensor& sums) {
  rule.emit({output, sums, Tensor(), Tensor()});
  rule.emit(in.query.size(2));
  rule.emit(in.key.size(2));
}

void flash_attention(RuleContext& rule, const Tensor& query, const Tensor& key, const Tensor& value,
                     double dropout, Unused /*is_causal*/, bool return_debug_mask) {
  const AttentionInputs in{query, key, value};
  require_fused_inputs(rule, in);
  require_dropout(rule, dropout);
  if (return_debug_mask) rule.unsupported("the debug mask's shape depends on the GPU");
  emit_dense_results(rule, in, rule.like(query, query.dtype),
                     log_sum_exp(rule, query.sizes.first(3)));
  rule.emit({generator_state(rule, {2}, DType::uint64), generator_state(rule, {}, DType::uint64),
             without_grad(rule.contiguous({0}, query.dtype))});
}

void cudnn_attention(RuleContext& rule, const Tensor& query, const Tensor& key, const Tensor& value,
                     Unused /*bias*/, Unused /*compute_log_sumexp*/, double dropout) {
  const AttentionInputs in{query, key, value};
  require_fused_inputs(rule, in);
  require_dropout(rule, dropout);
  Sizes sizes = query.sizes;
  sizes.back() = value.size(3);
  const Dims order = iteration_order(query.sizes, {&query});
  const Tensor output = same_sizes(sizes, query.sizes)
                            ? rule.like(query, query.dtype)
                            : rule.strided(sizes, strides_in_order(sizes, order), query.dtype);
  sizes.back() = 1;
  emit_dense_results(rule, in, output, log_sum_exp(rule, sizes));
  rule.emit(
      {generator_state(rule, {}, DType::int64), generator_state(rule, {}, DType::int64), Tensor()});
}

std::array<Tensor, 4> efficient_attention(RuleContext& rule, const Tensor& query, const Tensor& key,
                                          const Tensor& value, Unused /*bias*/,
                                          bool compute_log_sumexp, double dropout) {
  require_fused_inputs(rule, {query, key, value});
  require_dropout(rule, dropout);
  const Size padded = compute_log_sumexp ? ceil_div(query.size(2), 32) * 32 : 0;
  return {efficient_output(rule, {query, key, value}),
          log_sum_exp(rule, {query.size(0), query.size(1), padded}),
          generator_state(rule, {}, DType::int64), generator_state(rule, {}, DType::int64)};
}

TensorTriple gradients_like_inputs(RuleContext& rule, Unused /*grad*/, const Tensor& query,
                                   const Tensor& key, const Tensor& value) {
  require_fused_inputs(rule, {query, key, value});
  return {rule.like(query, query.dtype), rule.like(key, key.dtype), rule.like(value, value.dtype)};
}

TensorTriple sequence_major_gradients(RuleContext& rule, Unused /*grad*/, const Tensor& query,
                                      const Tensor& key, const Tensor& value) {
  require_fused_inputs(rule, {query, key, value});
  return {sequence_major(rule, query.sizes, query.dtype),
          sequence_major(rule, key.sizes, key.dtype),
          sequence_major(rule, value.sizes, value.dtype)};
}

void efficient_attention_backward(RuleContext& rule, Unused grad, const Tensor& query,
                                  const Tensor& key, const Tensor& value, const Tensor* bias,
                                  Unused /*out*/, Unused /*logsumexp*/, Unused /*seed*/,
                                  Unused /*offset*/, Unused /*dropout*/, List<bool> wanted) {
  rule.emit(sequence_major_gradients(rule, grad, query, key, value));
  if (bias == nullptr || !wanted[3]) return rule.emit(Tensor());
  // The rows of the bias's gradient are aligned to 16 elements.
  Sizes padded = bias->sizes;
  padded.back() = ceil_div(padded.back(), 16) * 16;
  rule.emit(rule.strided(bias->sizes, contiguous_strides(padded), bias->dtype));
}

}  // namespace

void add_attention(Registry& registry) {
  registry.add(
      "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? "
      "attn_mask=None, "
      "float dropout_p=0.0, bool is_causal=False, *, float? scale=None, bool enable_gqa=False) "
      "-> Tensor",
      attention);
  registry.add(
      "_scaled_dot_product_attention_math(Tensor query, Tensor key, Tensor value, "
      "Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, Tensor? "
      "dropout_mask=None, "
      "*, float? scale=None, bool enable_gqa=False) -> (Tensor, Tensor)",
      math_attention);
  registry.add(
      "_scaled_dot_product_flash_attention_for_cpu(Tensor query, Tensor key, Tensor value, "
      "float dropout_p=0.0, bool is_causal=False, *, Tensor? attn_mask=None, float? scale=None) "
      "-> (Tensor, Tensor)",
      cpu_flash_attention);
  registry.add(
      "_scaled_dot_product_flash_attention(Tensor query, Tensor key, Tensor value, "
      "float dropout_p=0.0, bool is_causal=False, bool return_debug_mask=False, *, "
      "float? scale=None) -> (Tensor, Tensor, Tensor, Tensor, SymInt, SymInt, Tensor, Tensor, "
      "Tensor)",
      flash_attention);
  registry.add(
      "_scaled_dot_product_cudnn_attention(Tensor query, Tensor key, Tensor value, "
      "Tensor? attn_bias, bool compute_log_sumexp, float dropout_p=0.0, bool is_causal=False, "
      "bool return_debug_mask=False, *, float? scale=None) "
      "-> (Tensor, Tensor, Tensor, Tensor, SymInt, SymInt, Tensor, Tensor, Tensor)",
      cudnn_attention);
  registry.add(
      "_scaled_dot_product_efficient_attention(Tensor query, Tensor key, Tensor value, "
      "Tensor? attn_bias, bool compute_log_sumexp, float dropout_p=0.0, bool is_causal=False, *, "
      "float? scale=None) -> (Tensor, Tensor, Tensor, Tensor)",
      efficient_attention);

  // The backward kernels replay the forward's draws from its state, and draw nothing themselves.
  registry.add(
      "_scaled_dot_product_flash_attention_for_cpu_backward(Tensor grad_out, Tensor query, "
      "Tensor key, Tensor value, Tensor out, Tensor logsumexp, float dropout_p, bool is_causal, *, "
      "Tensor? attn_mask=None, float? scale=None) -> (Tensor, Tensor, Tensor)",
      sequence_major_gradients);
  registry.add(
      "_scaled_dot_product_flash_attention_backward(Tensor grad_out, Tensor query, Tensor key, "
      "Tensor value, Tensor out, Tensor logsumexp, Tensor? cum_seq_q, Tensor? cum_seq_k, "
      "SymInt max_q, SymInt max_k, float dropout_p, bool is_causal, Tensor philox_seed, "
      "Tensor philox_offset, *, float? scale=None) -> (Tensor, Tensor, Tensor)",
      gradients_like_inputs, Traits::mixed_devices);
  registry.add(
      "_scaled_dot_product_cudnn_attention_backward(Tensor grad_out, Tensor query, Tensor key, "
      "Tensor value, Tensor out, Tensor logsumexp, Tensor philox_seed, Tensor philox_offset, "
      "Tensor? attn_bias, Tensor? cum_seq_q, Tensor? cum_seq_k, SymInt max_q, SymInt max_k, "
      "float dropout_p, bool is_causal, *, float? scale=None) -> (Tensor, Tensor, Tensor)",
      gradients_like_inputs, Traits::mixed_devices);
  registry.add(
      "_scaled_dot_product_efficient_attention_backward(Tensor grad_out_, Tensor query, Tensor "
      "key, "
      "Tensor value, Tensor? attn_bias, Tensor out, Tensor logsumexp, Tensor philox_seed, "
      "Tensor philox_offset, float dropout_p, bool[4] grad_input_mask, bool is_causal=False, *, "
      "float? scale=None) -> (Tensor, Tensor, Tensor, Tensor)",
      efficient_attention_backward, Traits::mixed_devices);
}

}  // namespace refold::ops
