// Operators that draw random numbers.
#include "ops/broadcast.h"
#include "ops/factories.h"
#include "ops/family.h"
#include "ops/gradients.h"
#include "ops/options.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace refold::ops {
namespace {

Tensor drawn_floats(RuleContext& rule, List<Size> sizes) {
  Tensor result = new_tensor(rule, sizes);
  require_inexact(rule, result);
  return result;
}

Tensor drawn_integers(RuleContext& rule, Size low, Size high, List<Size> sizes) {
  rule.require(low < high, "there is no integer from {} up to {}", low, high);
  return with_options(rule, rule.contiguous(sizes, dtype_option(rule).value_or(DType::int64)));
}

Tensor integers_like(RuleContext& rule, const Tensor& self, Size low, Size high) {
  rule.require(low < high, "there is no integer from {} up to {}", low, high);
  return new_tensor_like(rule, self);
}

Tensor redrawn(RuleContext& rule, const Tensor& self) { return rule.like(self, self.dtype); }

/// For a distribution whose parameter at `position` is a scale.
template <size_t position, bool may_be_zero>
Tensor redrawn_with_scale(RuleContext& rule, const Tensor& self) {
  require_inexact(rule, self);
  const Argument& given = rule.arguments()[position];
  const double scale = real_value(given).value_or(1);
  rule.require(scale > 0 || (may_be_zero && scale == 0), "the scale {} is out of range", given);
  return redrawn(rule, self);
}

Tensor dropout(RuleContext& rule, const Tensor& input, double p, bool train) {
  require_probability(rule, "p");
  if (p == 0 || !train || known(input.numel() == 0)) return input;
  return elementwise(rule, {&input}, input.dtype);
}

Tensor feature_dropout(RuleContext& rule, const Tensor& input, double p, bool train) {
  Tensor result = dropout(rule, input, p, train);
  if (result.storage != input.storage && p < 1) rule.require_rank(input, 2, INT64_MAX);
  return result;
}

TensorPair native_dropout(RuleContext& rule, const Tensor& input) {
  // The CPU kernel hands an empty input back, with a mask of its own dtype.
  if (input.device.kind == DeviceKind::cpu && has_zero(input.sizes))
    return {input, without_grad(rule.like(input, input.dtype))};
  if (!(argument_named(rule, "train") == Argument(false))) require_probability(rule, "p");
  return {rule.like(input, input.dtype), rule.like(input, DType::boolean)};
}

Tensor multinomial(RuleContext& rule, const Tensor& self, Size samples, bool replacement) {
  require_floating(rule, self);
  rule.require_rank(self, 1, 2);
  rule.require(samples > 0, "cannot draw {} samples", samples);
  rule.require(Condition(replacement) | (samples <= self.size(-1)),
               "cannot draw {} samples from {} without replacement", samples, self);
  rule.require(self.size(-1) <= int64_t{1} << 24, "{} has more than 2^24 categories", self);
  Sizes sizes = self.sizes;
  sizes.back() = samples;
  return rule.contiguous(sizes, DType::int64);
}

Tensor normal_of_tensors(RuleContext& rule) {
  require_at_least(rule, "std", 0);
  const List<Tensor> given = rule.tensors();
  return rule.contiguous(broadcast(rule, given[0].sizes, given.back().sizes), given[0].dtype);
}

}  // namespace

#define REFOLD_DRAWN REFOLD_TENSOR_OPTIONS ") -> Tensor"
#define REFOLD_DRAWN_LIKE \
  "*, " REFOLD_TENSOR_OPTIONS ", MemoryFormat? memory_format=None) -> Tensor"
#define REFOLD_DRAWN_INTEGERS                                                                    \
  "*, ScalarType? dtype=long, Layout? layout=None, Device? device=None, bool? pin_memory=None) " \
  "-> Tensor"
#define REFOLD_GENERATOR "*, Generator? generator=None) -> Tensor"

void add_random(Registry& registry) {
  const auto add = [&](std::initializer_list<const char*> names, const char* signature, Rule rule,
                       Also also = Also::none) {
    // Autograd records a draw from a tensor, with a gradient of zero.
    registry.add(names, signature, rule, Traits::random, also);
  };
  add({"rand", "randn"}, "(SymInt[] size, *, " REFOLD_DRAWN, drawn_floats);
  add({"rand.generator", "randn.generator"},
      "(SymInt[] size, *, Generator? generator, " REFOLD_DRAWN, drawn_floats);
  registry.add({"rand_like", "randn_like"}, "(Tensor self, " REFOLD_DRAWN_LIKE, new_tensor_like,
               Traits::random | Traits::no_grad);
  add({"randint_like"}, "(Tensor self, SymInt high, " REFOLD_DRAWN_LIKE,
      [](RuleContext& rule, const Tensor& self, Size high) {
        return integers_like(rule, self, 0, high);
      });
  add({"randint_like.low_dtype"}, "(Tensor self, SymInt low, SymInt high, " REFOLD_DRAWN_LIKE,
      integers_like);
  add({"randint"}, "(SymInt high, SymInt[] size, " REFOLD_DRAWN_INTEGERS,
      [](RuleContext& rule, Size high, List<Size> sizes) {
        return drawn_integers(rule, 0, high, sizes);
      });
  add({"randint.low"}, "(SymInt low, SymInt high, SymInt[] size, " REFOLD_DRAWN_INTEGERS,
      drawn_integers);
  add({"randperm"}, "(SymInt n, " REFOLD_DRAWN_INTEGERS,
      [](RuleContext& rule, Size count) { return drawn_integers(rule, 0, 1, {count}); });
  add({"multinomial"},
      "(Tensor self, SymInt num_samples, bool replacement=False, " REFOLD_GENERATOR, multinomial);
  add({"normal.Tensor_Tensor"}, "(Tensor mean, Tensor std, " REFOLD_GENERATOR, normal_of_tensors);
  add({"normal.Tensor_float"}, "(Tensor mean, float std=1, " REFOLD_GENERATOR, normal_of_tensors);
  add({"normal.float_Tensor"}, "(float mean, Tensor std, " REFOLD_GENERATOR, normal_of_tensors);
  add({"normal.float_float"},
      "(float mean, float std, SymInt[] size, *, Generator? generator=None, " REFOLD_DRAWN,
      [](RuleContext& rule, Unused, Unused, List<Size> sizes) {
        require_at_least(rule, "std", 0);
        return drawn_floats(rule, sizes);
      });
  const Rule drawn_contiguous = [](RuleContext& rule, const Tensor& self) {
    return rule.contiguous(self.sizes, self.dtype);
  };
  add({"bernoulli"}, "(Tensor self, " REFOLD_GENERATOR, drawn_contiguous);
  add({"bernoulli.p"}, "(Tensor self, float p, " REFOLD_GENERATOR, drawn_contiguous);
  add(
      {"bernoulli.Tensor"}, "(Tensor self, Tensor p, " REFOLD_GENERATOR,
      [](RuleContext& rule, const Tensor& self, const Tensor& p) {
        if (!has_zero(self.sizes)) require_expandable(rule, p, self.sizes);
        return redrawn(rule, self);
      },
      Also::in_place);
  add({"bernoulli_.float"},
      "(Tensor(a!) self, float p=0.5, *, Generator? generator=None) -> Tensor(a!)",
      [](RuleContext& rule, const Tensor& self) {
        require_probability(rule, "p");
        return self;
      });
  add({"poisson"}, "(Tensor self, Generator? generator=None) -> Tensor", drawn_contiguous);
  add(
      {"uniform"}, "(Tensor self, float from=0, float to=1, " REFOLD_GENERATOR,
      [](RuleContext& rule, const Tensor& self, double from, double to) {
        rule.require(from <= to, "there is no number from {} up to {}", from, to);
        return redrawn(rule, self);
      },
      Also::in_place);
  const char* const normal = "(Tensor self, float mean=0, float std=1, " REFOLD_GENERATOR;
  add({"normal_functional"}, normal, redrawn_with_scale<2, true>);
  add({"normal_"},
      "(Tensor(a!) self, float mean=0, float std=1, *, Generator? generator=None) -> Tensor(a!)",
      [](RuleContext& rule, const Tensor& self) {
        redrawn_with_scale<2, true>(rule, self);
        return self;
      });
  add({"log_normal"}, "(Tensor self, float mean=1, float std=2, " REFOLD_GENERATOR,
      redrawn_with_scale<2, false>, Also::in_place);
  add({"cauchy"}, "(Tensor self, float median=0, float sigma=1, " REFOLD_GENERATOR,
      redrawn_with_scale<2, false>, Also::in_place);
  add({"exponential"}, "(Tensor self, float lambd=1, " REFOLD_GENERATOR,
      redrawn_with_scale<1, false>, Also::in_place);
  add(
      {"geometric"}, "(Tensor self, float p, " REFOLD_GENERATOR,
      [](RuleContext& rule, const Tensor& self, double p) {
        rule.require(p > 0 && p < 1, "the probability must lie between 0 and 1, but is {}", p);
        return redrawn(rule, self);
      },
      Also::in_place);

  // The in-place forms call their first argument `self`.
  const char* const dropped = "(Tensor input, float p, bool train) -> Tensor";
  registry.add({"dropout", "alpha_dropout"}, dropped, dropout);
  registry.add({"feature_dropout", "feature_alpha_dropout"}, dropped, feature_dropout);
  const char* const dropped_in_place = "(Tensor self, float p, bool train) -> Tensor";
  registry.add_in_place({"dropout_", "alpha_dropout_"}, dropped_in_place, dropout);
  registry.add_in_place({"feature_dropout_", "feature_alpha_dropout_"}, dropped_in_place,
                        feature_dropout);
  registry.add("native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)",
               native_dropout);
  registry.add("native_dropout_backward(Tensor grad_output, Tensor mask, float scale) -> Tensor",
               [](RuleContext& rule, const Tensor& grad, const Tensor& mask) {
                 const Tensor masked = arithmetic(rule, grad, mask);
                 return rule.like(masked, to_inexact(rule, masked.dtype));
               });
}

}  // namespace refold::ops
