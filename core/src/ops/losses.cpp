// Loss functions. Each has a value for every element or sample, unless it reduces them to one.
#include "ops/broadcast.h"
#include "ops/copies.h"
#include "ops/family.h"
#include "ops/gradients.h"
#include "ops/options.h"
#include "ops/reductions.h"
#include "ops/strides.h"

namespace refold::ops {
namespace {

// 0 is none, 1 the mean and 2 the sum.
Tensor reduced_loss(RuleContext& rule, const Tensor& each) {
  const Argument reduction = argument_named(rule, "reduction");
  rule.require(reduction == Argument(0) || reduction == Argument(1) || reduction == Argument(2),
               "the reduction {} is unknown", reduction);
  return reduction.integer() == 0 ? each : rule.contiguous({}, each.dtype);
}

Tensor elementwise_loss(RuleContext& rule, const Tensor& self, const Tensor& target) {
  require_at_least(rule, "beta", 0);
  const Tensor each = arithmetic(rule, self, target);
  require_floating(rule, each);
  return reduced_loss(rule, each);
}

// These start from the target, so its strides count first.
Tensor target_first_loss(RuleContext& rule, const Tensor& self, const Tensor& target) {
  return elementwise_loss(rule, target, self);
}

Tensor l1_loss(RuleContext& rule, const Tensor& self, const Tensor& target) {
  Tensor each = arithmetic(rule, self, target);
  each.dtype = to_real(each.dtype);
  return reduced_loss(rule, each);
}

// These are computed in place in a tensor like their input.
Tensor input_shaped_loss(RuleContext& rule, const Tensor& self) {
  require_floating(rule, self);
  // The target and the weights.
  for (const Tensor& other : rule.tensors()) require_expandable(rule, other, self.sizes);
  return reduced_loss(rule, rule.like(self, self.dtype));
}

Tensor huber_loss(RuleContext& rule, const Tensor& self, const Tensor& target, Unused,
                  double delta) {
  rule.require(delta > 0, "delta must be positive, but is {}", delta);
  const Tensor each = arithmetic(rule, self, target);
  return reduced_loss(rule,
                      same_sizes(each.sizes, self.sizes) ? rule.like(self, self.dtype) : each);
}

// The classes are in dimension 1, or in the only one.
Sizes sample_sizes(RuleContext& rule, const Tensor& self, const Tensor* weight) {
  rule.require(self.rank() > 0, "expected a tensor with dimensions");
  require_floating(rule, self);
  const int64_t classes = self.rank() == 1 ? 0 : 1;
  if (weight != nullptr) rule.require_shape(*weight, {self.size(classes)});
  Sizes sizes = self.sizes;
  sizes.erase(classes);
  return sizes;
}

Tensor nll_loss(RuleContext& rule, const Tensor& self, const Tensor& target, const Tensor* weight) {
  const Sizes samples = sample_sizes(rule, self, weight);
  rule.require(target.dtype == DType::int64 || target.dtype == DType::uint8,
               "the target must be int64, but is {}", target.dtype);
  if (self.rank() > 1 || !is_one(target.numel())) rule.require_shape(target, samples);
  return reduced_loss(rule, rule.contiguous(samples, self.dtype));
}

TensorPair nll_loss_forward(RuleContext& rule, const Tensor& self, const Tensor& target,
                            const Tensor* weight) {
  return {nll_loss(rule, self, target, weight), without_grad(rule.contiguous({}, self.dtype))};
}

Tensor cross_entropy(RuleContext& rule, const Tensor& self, const Tensor& target,
                     const Tensor* weight) {
  const double smoothing = real_value(argument_named(rule, "label_smoothing")).value_or(0);
  rule.require(smoothing <= 1, "label_smoothing must be at most 1, but is {}", smoothing);
  if (!is_floating(target.dtype)) return nll_loss(rule, self, target, weight);
  rule.require_shape(target, self.sizes);
  rule.require(real_value(argument_named(rule, "ignore_index")).value_or(-1) < 0,
               "probabilities as targets have no index to ignore");
  return reduced_loss(rule, rule.contiguous(sample_sizes(rule, self, weight),
                                            result_type(rule, {&self, &target, weight})));
}

Tensor margin_ranking_loss(RuleContext& rule, const Tensor& a, const Tensor& b,
                           const Tensor& target) {
  const Tensor each = arithmetic(rule, rule.like(target, target.dtype), arithmetic(rule, a, b));
  return reduced_loss(rule, cast(rule, each, to_inexact(rule, each.dtype)));
}

Tensor cosine_embedding_loss(RuleContext& rule, const Tensor& a, const Tensor& b,
                             const Tensor& target) {
  rule.require_rank(target, 0, 1);
  rule.require_rank(a, target.rank() + 1);
  rule.require_rank(b, target.rank() + 1);
  const Tensor products = arithmetic(rule, a, b);
  if (!is_floating(a.dtype) || a.dtype != b.dtype)
    rule.unsupported("the dtypes {} and {}", a.dtype, b.dtype);
  const Sizes sizes = broadcast(rule, products.sizes.drop_last(1), target.sizes);
  return with_grad_from(reduced_loss(rule, rule.contiguous(sizes, products.dtype)), {&a, &b});
}

Tensor triplet_margin_loss(RuleContext& rule, const Tensor& anchor, const Tensor& positive,
                           const Tensor& negative) {
  rule.require(anchor.rank() == positive.rank() && anchor.rank() == negative.rank(),
               "{}, {} and {} differ in rank", anchor, positive, negative);
  const auto distance = [&](const Tensor& other) {
    const Tensor difference = arithmetic(rule, anchor, other);
    return reduce(rule, difference, {-1}, false, to_real(to_inexact(rule, difference.dtype)));
  };
  return reduced_loss(rule, arithmetic(rule, distance(positive), distance(negative)));
}

Tensor poisson_loss(RuleContext& rule, const Tensor& input, const Tensor& target) {
  const Tensor rate = rule.like(input, to_inexact(rule, input.dtype));
  return reduced_loss(rule, arithmetic(rule, rate, arithmetic(rule, target, input)));
}

// The target only selects.
Tensor hinge_embedding_loss(RuleContext& rule, const Tensor& self, const Tensor& target) {
  const Tensor mask = rule.like(target, DType::boolean);
  const Tensor each = elementwise(rule, {&mask, &self}, to_inexact(rule, self.dtype));
  return with_grad_from(reduced_loss(rule, each), {&self});
}

// The scores are one row of classes, or a batch of rows.
void require_scores(RuleContext& rule, const Tensor& self, const Tensor& target) {
  rule.require_rank(self, 0, 2);
  require_floating(rule, self);
  require_dtype(rule, target, DType::int64);
  rule.require(self.rank() == 0 || expect(self.size(-1) > 0), "the scores {} have no class", self);
}

Tensor multi_margin_loss(RuleContext& rule, const Tensor& self, const Tensor& target,
                         const Scalar& power, Unused /*margin*/, const Tensor* weight) {
  require_scores(rule, self, target);
  const double exponent = real_value(power).value_or(1);
  rule.require(exponent >= 1 && exponent < 3, "p must be 1 or 2, but is {}", power);
  rule.require_rank(target, 0, 1);
  const Size rows = self.rank() == 2 ? self.size(0) : 1;
  rule.require_equal(target.numel(), rows, "the target {} does not match the scores {}", target,
                     self);
  if (weight != nullptr) {
    rule.require_rank(*weight, 0, 1);
    rule.require_equal(weight->numel(), self.rank() == 0 ? 1 : self.size(-1),
                       "the weight {} does not match the scores {}", *weight, self);
  }
  return reduced_loss(rule, rule.contiguous(target.sizes, self.dtype));
}

TensorPair multilabel_loss_forward(RuleContext& rule, const Tensor& self, const Tensor& target) {
  require_scores(rule, self, target);
  if (self.rank() == 2) {
    rule.require_shape(target, self.sizes);
  } else {
    rule.require_rank(target, 0, 1);
    rule.require_equal(target.numel(), self.numel(), "the target {} does not match the scores {}",
                       target, self);
  }
  const Tensor each = rule.contiguous(self.sizes.first(self.rank() == 2 ? 1 : 0), self.dtype);
  return {reduced_loss(rule, each), without_grad(rule.contiguous(target.sizes, self.dtype))};
}

Tensor loss_backward(RuleContext& rule, Unused, const Tensor& self) {
  return rule.contiguous(self.sizes, self.dtype);
}

}  // namespace

void add_losses(Registry& registry) {
  const char* const plain = "(Tensor self, Tensor target, int reduction=Mean) -> Tensor";
  registry.add({"mse_loss"}, plain, elementwise_loss);
  registry.add({"l1_loss"}, plain, l1_loss);
  registry.add({"soft_margin_loss"}, plain, input_shaped_loss);
  registry.add({"multilabel_margin_loss"}, plain,
               [](RuleContext& rule, const Tensor& self, const Tensor& target) {
                 return multilabel_loss_forward(rule, self, target)[0];
               });
  registry.add(
      "multilabel_margin_loss_forward(Tensor self, Tensor target, int reduction) -> (Tensor, "
      "Tensor)",
      multilabel_loss_forward);
  registry.add(
      "multi_margin_loss(Tensor self, Tensor target, Scalar p=1, Scalar margin=1, Tensor? "
      "weight=None, int reduction=Mean) -> Tensor",
      multi_margin_loss);
  registry.add(
      "hinge_embedding_loss(Tensor self, Tensor target, float margin=1.0, int reduction=Mean) -> "
      "Tensor",
      hinge_embedding_loss);
  registry.add(
      "poisson_nll_loss(Tensor input, Tensor target, bool log_input, bool full, float eps, int "
      "reduction) -> Tensor",
      poisson_loss);
  registry.add(
      "smooth_l1_loss(Tensor self, Tensor target, int reduction=Mean, float beta=1.0) -> Tensor",
      elementwise_loss);
  registry.add(
      "huber_loss(Tensor self, Tensor target, int reduction=Mean, float delta=1.0) -> Tensor",
      huber_loss);
  registry.add(
      "kl_div(Tensor self, Tensor target, int reduction=Mean, *, bool log_target=False) -> Tensor",
      target_first_loss);
  registry.add(
      "binary_cross_entropy(Tensor self, Tensor target, Tensor? weight=None, int reduction=Mean) "
      "-> Tensor",
      input_shaped_loss);
  registry.add(
      "binary_cross_entropy_with_logits(Tensor self, Tensor target, Tensor? weight=None, Tensor? "
      "pos_weight=None, int reduction=Mean) -> Tensor",
      [](RuleContext& rule, const Tensor& self, const Tensor& target) {
        // With pos_weight, the input is scaled in place too.
        if (argument_named(rule, "pos_weight").is_tensor()) rule.require_shape(self, target.sizes);
        return input_shaped_loss(rule, target);
      });
  registry.add(
      "margin_ranking_loss(Tensor input1, Tensor input2, Tensor target, float margin=0.0, int "
      "reduction=Mean) -> Tensor",
      margin_ranking_loss);
  registry.add(
      "cosine_embedding_loss(Tensor input1, Tensor input2, Tensor target, float margin=0.0, int "
      "reduction=Mean) -> Tensor",
      cosine_embedding_loss);
  registry.add(
      "triplet_margin_loss(Tensor anchor, Tensor positive, Tensor negative, float margin=1.0, "
      "float p=2, float eps=1e-06, bool swap=False, int reduction=Mean) -> Tensor",
      triplet_margin_loss);
  registry.add({"nll_loss", "nll_loss2d", "nll_loss_nd"},
               "(Tensor self, Tensor target, Tensor? weight=None, int reduction=Mean, SymInt "
               "ignore_index=-100) -> Tensor",
               nll_loss);
  registry.add({"nll_loss_forward", "nll_loss2d_forward"},
               "(Tensor self, Tensor target, Tensor? weight, int reduction, SymInt ignore_index) "
               "-> (Tensor, Tensor)",
               nll_loss_forward);
  registry.add(
      "cross_entropy_loss(Tensor self, Tensor target, Tensor? weight=None, int reduction=Mean, "
      "SymInt ignore_index=-100, float label_smoothing=0.0) -> Tensor",
      cross_entropy);
  registry.add({"nll_loss_backward", "nll_loss2d_backward"},
               "(Tensor grad_output, Tensor self, Tensor target, Tensor? weight, int reduction, "
               "SymInt ignore_index, Tensor total_weight) -> Tensor",
               loss_backward);
  registry.add(
      "mse_loss_backward(Tensor grad_output, Tensor self, Tensor target, int reduction) -> Tensor",
      loss_backward);
}

}  // namespace refold::ops
