// Softmax and its kin. Their kernels work on contiguous copies, so the results are contiguous.
#include "ops/family.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace refold::ops {
namespace {

Tensor softmax(RuleContext& rule, const Tensor& self, int64_t dim, std::optional<DType> dtype) {
  rule.wrap_dim(dim, self.rank());
  Tensor result = rule.contiguous(self.sizes, dtype.value_or(self.dtype));
  if (!is_empty(self)) require_floating(rule, result);
  return result;
}

Tensor softmax_kernel(RuleContext& rule, const Tensor& self, int64_t dim, bool half_to_float) {
  if (!half_to_float) return softmax(rule, self, dim, std::nullopt);
  rule.require(self.device.kind != DeviceKind::cpu, "half_to_float is not supported on the CPU");
  require_dtype(rule, self, DType::float16);
  return softmax(rule, self, dim, DType::float32);
}

Tensor softmax_backward(RuleContext& rule, const Tensor& grad, const Tensor& output, int64_t dim,
                        DType input_dtype) {
  rule.wrap_dim(dim, grad.rank());
  rule.require_shape(grad, output.sizes);
  const bool was_widened = grad.dtype == DType::float32 && input_dtype == DType::float16;
  return rule.contiguous(grad.sizes, was_widened ? input_dtype : grad.dtype);
}

}  // namespace

void add_softmax(Registry& registry) {
  registry.add({"softmax.int", "log_softmax.int", "_safe_softmax", "special_softmax"},
               "(Tensor self, int dim, ScalarType? dtype=None) -> Tensor", softmax);
  registry.add("special_log_softmax(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
               softmax);
  registry.add({"_softmax", "_log_softmax"}, "(Tensor self, int dim, bool half_to_float) -> Tensor",
               softmax_kernel);
  registry.add({"_softmax_backward_data", "_log_softmax_backward_data"},
               "(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) -> Tensor",
               softmax_backward);
}

}  // namespace refold::ops
