// Which operators autocast changes, for each kind of device. Besides PyTorch's own lists, these
// name the composites that are changed through the operators that they call.
#include "autocast.h"

#include <algorithm>
#include <string>

#include "call.h"
#include "ops/copies.h"
#include "ops/promotion.h"

namespace refold::detail {
namespace {

enum class CastPolicy : uint8_t {
  none,
  lower,
  float32,
  // As `float32`, unless the call names a dtype.
  float32_by_default,
  widest,
  refused,
  // A composite whose dtype depends on the path that it takes.
  not_covered,
};

// Names stand between spaces. One without an overload covers all of its overloads.
struct CastList {
  CastPolicy policy;
  std::string_view names;
};

constexpr CastList cpu_cast_lists[] = {
    {CastPolicy::lower,
     " _addmm_activation _euclidean_dist _native_multi_head_attention addbmm addmm"
     " affine_grid_generator baddbmm bmm conv1d"
     " conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d linalg_matmul"
     " linalg_multi_dot linalg_vecdot linear matmul mkldnn_rnn_layer mm prelu"
     " scaled_dot_product_attention "},
    {CastPolicy::float32,
     " _lu_with_info adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d binary_cross_entropy"
     " binary_cross_entropy_with_logits cdist cholesky_inverse cholesky_solve"
     " cosine_embedding_loss cross_entropy_loss ctc_loss fake_quantize_per_tensor_affine fft_fft"
     " fft_fft2 fft_fftn fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_ihfft2"
     " fft_ihfftn fft_irfft fft_irfft2"
     " fft_irfftn fft_rfft fft_rfft2 fft_rfftn fractional_max_pool2d fractional_max_pool3d geqrf"
     " grid_sampler grid_sampler_2d grid_sampler_3d hinge_embedding_loss huber_loss inverse kl_div"
     " l1_loss linalg_cholesky linalg_cholesky_ex linalg_cond linalg_eig linalg_eigh"
     " linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex"
     " linalg_lstsq linalg_matrix_rank linalg_qr linalg_solve linalg_svd linalg_svdvals"
     " linalg_tensorinv linalg_tensorsolve lu_solve margin_ranking_loss max_pool3d max_unpool2d"
     " max_unpool3d mse_loss multi_margin_loss multilabel_margin_loss"
     " multilabel_margin_loss_forward nanquantile nll_loss nll_loss2d nll_loss_nd orgqr ormqr"
     " pinverse poisson_nll_loss polar prod quantile reflection_pad1d reflection_pad2d"
     " replication_pad1d replication_pad2d replication_pad3d smooth_l1_loss soft_margin_loss stft"
     " svd trace triangular_solve triplet_margin_loss view_as_complex "},
    {CastPolicy::widest, " cat index_copy stack "},
    {CastPolicy::not_covered,
     " chain_matmul corrcoef cov gru gru_cell inner linalg_matrix_power linalg_pinv lstm lstm_cell"
     " matrix_power rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell tensordot "}};

constexpr CastList cuda_cast_lists[] = {
    {CastPolicy::lower,
     " _convolution _scaled_dot_product_flash_attention addbmm addmm addmv addr baddbmm bmm"
     " chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d"
     " conv_transpose3d convolution cudnn_convolution cudnn_convolution_transpose einsum gru_cell"
     " linalg_matmul linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu"
     " rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention "},
    {CastPolicy::float32,
     " _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d"
     " _upsample_nearest_exact2d _upsample_nearest_exact3d acos arccos arcsin asin"
     " binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity"
     " cross_entropy_loss dist erfinv exp expm1 frobenius_norm group_norm hinge_embedding_loss"
     " huber_loss kl_div l1_loss layer_norm log log10 log1p log2 logsumexp margin_ranking_loss"
     " mse_loss multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss nll_loss2d"
     " nll_loss_nd nuclear_norm pairwise_distance pdist poisson_nll_loss pow reciprocal renorm"
     " rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softplus special_erfinv special_expm1"
     " special_log1p special_logsumexp square tan triplet_margin_loss upsample_bicubic2d"
     " upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d"
     " upsample_nearest3d upsample_trilinear3d "},
    {CastPolicy::float32_by_default,
     " cumprod cumsum linalg_matrix_norm linalg_norm linalg_vector_norm log_softmax norm prod"
     " softmax special_log_softmax special_softmax sum "},
    {CastPolicy::widest,
     " addcdiv addcmul arctan2 atan2 bilinear cross dot grid_sampler index_put scatter_add"
     " tensordot vdot "},
    {CastPolicy::refused, " binary_cross_entropy "},
    {CastPolicy::not_covered,
     " _scaled_dot_product_attention_math corrcoef cov gru inner linalg_matrix_power linalg_pinv"
     " lstm matrix_power pinverse rnn_relu rnn_tanh "}};

// On the CPU, `einsum` is cast only through the `bmm` that contracts two operands.
CastPolicy cpu_einsum_policy(const Call& call) {
  if (call.tensors.count < 2) return CastPolicy::none;
  const std::string_view equation = call.arguments[0].text();
  const size_t arrow = equation.find("->");
  const size_t comma = equation.find(',');
  if (call.tensors.count > 2 || comma >= arrow) return CastPolicy::not_covered;
  const std::string_view right = equation.substr(comma, arrow - comma);
  const std::string_view output = arrow == std::string_view::npos ? "" : equation.substr(arrow);
  const bool contracts = std::ranges::any_of(equation.substr(0, comma), [&](char label) {
    return label >= 'A' && right.find(label) != std::string_view::npos &&
           output.find(label) == std::string_view::npos;
  });
  return contracts ? CastPolicy::lower : CastPolicy::none;
}

// On the CPU, `pad` is cast through the reflection or replication kernel that it picks.
CastPolicy cpu_pad_policy(const Call& call) {
  const std::string_view mode = call.arguments[2].text();
  const bool reflects_three = call.arguments[1].items().size() == 6;
  return mode == "replicate" || (mode == "reflect" && !reflects_three) ? CastPolicy::float32
                                                                       : CastPolicy::none;
}

CastPolicy cast_policy(const Call& call, bool on_cpu) {
  constexpr std::string_view prefix = "aten.";
  std::string_view name = call.op.name();
  if (!name.starts_with(prefix)) return CastPolicy::none;
  name.remove_prefix(prefix.size());
  name = name.substr(0, name.find('.'));
  if (on_cpu && name == "einsum") return cpu_einsum_policy(call);
  if (on_cpu && name == "pad") return cpu_pad_policy(call);

  const std::string spaced = std::string(" ").append(name) + ' ';
  using Lists = std::span<const CastList>;
  for (const CastList& list : on_cpu ? Lists(cpu_cast_lists) : Lists(cuda_cast_lists)) {
    if (list.names.find(spaced) != std::string_view::npos) return list.policy;
  }
  return CastPolicy::none;
}

}  // namespace

void apply_autocast(RuleContext& rule) {
  const Call& call = rule.call();
  const DeviceKind kind = call.device.kind;
  if (kind != DeviceKind::cpu && kind != DeviceKind::cuda) return;
  const std::optional<DType> lower =
      kind == DeviceKind::cpu ? rule.settings().autocast_cpu : rule.settings().autocast_cuda;
  const auto is_eligible = [kind](const Tensor& tensor) {
    return tensor.device.kind == kind && ops::is_floating(tensor.dtype) &&
           tensor.dtype != DType::float64;
  };
  if (!lower || std::ranges::none_of(call.tensors, is_eligible)) return;

  DType target = DType::float32;
  switch (cast_policy(call, kind == DeviceKind::cpu)) {
    case CastPolicy::none: return;
    case CastPolicy::refused: rule.fail("is unsafe under autocast; use the form that takes logits");
    case CastPolicy::not_covered: rule.unsupported("the rule does not cover autocast");
    case CastPolicy::lower: target = *lower; break;
    case CastPolicy::float32: break;
    case CastPolicy::float32_by_default:
      if (call.arguments.back().kind() == ArgumentKind::dtype) return;
      break;
    case CastPolicy::widest:
      if (std::ranges::none_of(call.tensors, [&](const Tensor& tensor) {
            return is_eligible(tensor) && tensor.dtype == DType::float32;
          })) {
        target = *lower;
      }
      break;
  }
  for (Tensor& tensor : call.tensors) {
    if (is_eligible(tensor)) tensor = ops::cast(rule, tensor, target);
  }
}

}  // namespace refold::detail
