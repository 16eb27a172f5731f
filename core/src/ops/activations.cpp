// Activation functions and their gradients.
#include "ops/broadcast.h"
#include "ops/family.h"
#include "ops/gradients.h"
#include "ops/options.h"
#include "ops/strides.h"
#include "ops/views.h"

namespace refold::ops {
namespace {

Tensor activation(RuleContext& rule, const Tensor& self) {
  require_inexact(rule, self);
  return elementwise(rule, {&self}, self.dtype);
}

// These only compare and select, so they take integers too.
Tensor clipping(RuleContext& rule, const Tensor& self) {
  rule.require(self.dtype != DType::boolean && !is_complex(self.dtype),
               "the dtype {} is not supported", self.dtype);
  return elementwise(rule, {&self}, self.dtype);
}

Tensor gelu(RuleContext& rule, const Tensor& self, std::string_view approximate) {
  rule.require(approximate == "none" || approximate == "tanh",
               "approximate must be none or tanh, but is {}", approximate);
  return activation(rule, self);
}

Tensor softshrink(RuleContext& rule, const Tensor& self, const Scalar& lambda) {
  const bool is_negative = (lambda.kind() == ArgumentKind::floating && lambda.floating() < 0) ||
                           (lambda.kind() == ArgumentKind::integer && lambda.integer() < 0);
  rule.require(!is_negative, "lambda must not be negative, but is {}", lambda);
  return activation(rule, self);
}

Tensor glu(RuleContext& rule, const Tensor& self, int64_t dim) {
  rule.require(self.rank() > 0, "expected a tensor with dimensions");
  const Size size = self.size(rule.wrap_dim(dim, self.rank()));
  rule.require_equal(mod(size, 2), 0, "dimension {} of {} must be even", dim, self);
  return activation(rule, narrow(rule, self, dim, 0, floor_div(size, 2)));
}

Tensor prelu_kernel(RuleContext& rule, const Tensor& self, const Tensor& weight) {
  require_floating(rule, self);
  return elementwise(rule, {&self, &weight}, rule.same_dtype(self, weight));
}

Tensor prelu(RuleContext& rule, const Tensor& self, const Tensor& weight) {
  rule.require_rank(weight, 0, 1);
  if (!is_one(weight.numel())) {
    rule.require(self.rank() > 0, "{} weights do not suit a tensor without dimensions", weight);
    rule.require_equal(weight.numel(), self.rank() > 1 ? self.size(1) : 1,
                       "the weight {} does not match the channels of {}", weight, self);
  }
  rule.same_dtype(self, weight);
  return activation(rule, self);
}

Tensor log_sigmoid(RuleContext& rule, const Tensor& self) {
  require_floating(rule, self);
  return rule.device().kind == DeviceKind::cpu ? rule.contiguous(self.sizes, self.dtype)
                                               : rule.like(self, self.dtype);
}

TensorPair log_sigmoid_forward(RuleContext& rule, const Tensor& self) {
  const bool has_buffer = rule.device().kind != DeviceKind::cuda;
  return {log_sigmoid(rule, self),
          without_grad(rule.contiguous(has_buffer ? self.sizes : Sizes{0}, self.dtype))};
}

Tensor rrelu(RuleContext& rule, const Tensor& self) {
  // The composite checks its bounds, and the kernel its noise.
  if (rule.tensors().size() == 1) {
    require_ordered(rule, argument_named(rule, "lower"), argument_named(rule, "upper"));
  } else {
    rule.require_shape(rule.tensors()[1], self.sizes);
  }
  require_floating(rule, self);
  return rule.contiguous(self.sizes, self.dtype);
}

Tensor activation_backward(RuleContext& rule) {
  return arithmetic(rule, rule.tensors()[0], rule.tensors()[1]);
}

}  // namespace

void add_activations(Registry& registry) {
  const auto add = [&](const char* schema, Rule rule) {
    registry.add(schema, rule, Also::in_place);
  };
  registry.add({"silu", "mish", "selu", "hardsigmoid", "hardswish"}, "(Tensor self) -> Tensor",
               activation, Also::in_place);
  add("gelu(Tensor self, *, str approximate='none') -> Tensor", gelu);
  add("elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor",
      activation);
  add("celu(Tensor self, Scalar alpha=1.0) -> Tensor", activation);
  add("leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor", activation);
  add("relu6(Tensor self) -> Tensor", clipping);
  add("hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor", clipping);
  add("threshold(Tensor self, Scalar threshold, Scalar value) -> Tensor", clipping);
  registry.add("softplus(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor", activation);
  registry.add("hardshrink(Tensor self, Scalar lambd=0.5) -> Tensor", activation);
  registry.add("softshrink(Tensor self, Scalar lambd=0.5) -> Tensor", softshrink);
  registry.add("glu(Tensor self, int dim=-1) -> Tensor", glu);
  registry.add("prelu(Tensor self, Tensor weight) -> Tensor", prelu);
  registry.add("_prelu_kernel(Tensor self, Tensor weight) -> Tensor", prelu_kernel);
  registry.add("log_sigmoid(Tensor self) -> Tensor", log_sigmoid);
  registry.add("log_sigmoid_forward(Tensor self) -> (Tensor, Tensor)", log_sigmoid_forward);
  registry.add(
      "rrelu(Tensor self, Scalar lower=0.125, Scalar upper=0.3333333333333333, bool "
      "training=False, Generator? generator=None) -> Tensor",
      rrelu, Also::in_place);
  registry.add(
      "rrelu_with_noise(Tensor self, Tensor(b!) noise, Scalar lower=0.125, Scalar "
      "upper=0.3333333333333333, bool training=False, Generator? generator=None) -> Tensor",
      rrelu);

  registry.add({"silu_backward", "mish_backward", "hardsigmoid_backward", "hardswish_backward"},
               "(Tensor grad_output, Tensor self) -> Tensor", activation_backward);
  registry.add({"sigmoid_backward", "tanh_backward"},
               "(Tensor grad_output, Tensor output) -> Tensor", activation_backward);
  for (const char* schema :
       {"gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor",
        "hardtanh_backward(Tensor grad_output, Tensor self, Scalar min_val, Scalar max_val) -> "
        "Tensor",
        "softplus_backward(Tensor grad_output, Tensor self, Scalar beta, Scalar threshold) -> "
        "Tensor",
        "elu_backward(Tensor grad_output, Scalar alpha, Scalar scale, Scalar input_scale, bool "
        "is_result, Tensor self_or_result) -> Tensor"}) {
    registry.add(schema, activation_backward);
  }
  const Rule input_first = [](RuleContext& rule, const Tensor& grad, const Tensor& self) {
    return arithmetic(rule, self, grad);
  };
  registry.add("threshold_backward(Tensor grad_output, Tensor self, Scalar threshold) -> Tensor",
               input_first);
  registry.add(
      "leaky_relu_backward(Tensor grad_output, Tensor self, Scalar negative_slope, bool "
      "self_is_result) -> Tensor",
      input_first);
}

}  // namespace refold::ops
