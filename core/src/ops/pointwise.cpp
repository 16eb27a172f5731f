// Elementwise arithmetic. A family is a way to promote dtypes and a list of names; its `.Tensor`,
// `.Scalar` and in-place forms follow from that.
#include <string>

#include "ops/broadcast.h"
#include "ops/copies.h"
#include "ops/family.h"
#include "ops/options.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace refold::ops {
namespace {

/// How the result's dtype follows from the operands' common one, and which of those are refused.
enum class Promotion : uint8_t {
  same,
  not_boolean,
  real,
  real_not_boolean,
  integral,
  floating,
  int_to_float,
  real_to_float,
  complex_to_real,
  boolean,
  ordering,
  to_double,
};

Tensor promoted(RuleContext& rule, Promotion promotion, List<const Tensor*> operands) {
  DType common = result_type(rule, operands);
  const auto refuse_if = [&](bool refused) {
    rule.require(!refused, "the dtype {} is not supported", common);
  };
  std::optional<DType> result;
  switch (promotion) {
    case Promotion::same: break;
    case Promotion::not_boolean: refuse_if(common == DType::boolean); break;
    case Promotion::real: refuse_if(is_complex(common)); break;
    case Promotion::real_not_boolean:
      refuse_if(is_complex(common) || common == DType::boolean);
      break;
    case Promotion::integral: refuse_if(is_inexact(common)); break;
    case Promotion::floating: refuse_if(!is_inexact(common)); break;
    case Promotion::real_to_float: refuse_if(is_complex(common)); [[fallthrough]];
    case Promotion::int_to_float: common = to_inexact(rule, common); break;
    case Promotion::complex_to_real: result = to_real(common); break;
    case Promotion::ordering: refuse_if(is_complex(common)); [[fallthrough]];
    case Promotion::boolean: result = DType::boolean; break;
    case Promotion::to_double:
      common = is_complex(common) ? DType::complex128 : DType::float64;
      break;
  }
  return elementwise(rule, operands, common, result.value_or(common));
}

/// For an operator whose operands are its tensor arguments.
template <Promotion promotion>
Tensor of_tensors(RuleContext& rule) {
  SmallVector<const Tensor*> operands;
  for (const Tensor& tensor : rule.tensors()) operands.push_back(&tensor);
  return promoted(rule, promotion, operands);
}

/// `other` is a tensor or a number.
template <Promotion promotion>
Tensor binary(RuleContext& rule, const Tensor& self, const Argument& other) {
  if (rule.tensors().size() > 1) return promoted(rule, promotion, {&self, &rule.tensors()[1]});
  const Tensor wrapped = number(rule, other);
  return promoted(rule, promotion, {&self, &wrapped});
}

template <Promotion promotion>
Tensor number_first(RuleContext& rule, const Scalar& self, const Tensor& other) {
  const Tensor wrapped = number(rule, self);
  return promoted(rule, promotion, {&wrapped, &other});
}

// Floats are scaled by integer powers in one kernel. All else is `self * 2 ** exponent`.
Tensor load_exponent(RuleContext& rule, const Tensor& self, const Tensor& exponent) {
  if (is_floating(self.dtype) && !is_inexact(exponent.dtype)) {
    const Tensor result = elementwise(rule, {&self, &exponent}, self.dtype);
    return same_sizes(result.sizes, self.sizes) ? rule.like(self, self.dtype) : result;
  }
  if (!is_inexact(self.dtype) || self.dtype == DType::float32)
    return arithmetic(rule, self,
                      rule.contiguous(exponent.sizes, to_inexact(rule, exponent.dtype)));
  return arithmetic(rule, self, arithmetic(rule, rule.contiguous({}, self.dtype), exponent));
}

Tensor scaled_by_alpha(RuleContext& rule, const Tensor& result, const Scalar& alpha) {
  const DType given = number(rule, alpha).dtype;
  rule.require(given == DType::boolean ? result.dtype == given
                                       : given == DType::int64 || can_cast(given, result.dtype),
               "alpha {} does not suit a result of {}", alpha, result.dtype);
  return result;
}

Tensor plus(RuleContext& rule, const Tensor& self, const Argument& other, const Scalar& alpha) {
  return scaled_by_alpha(rule, binary<Promotion::same>(rule, self, other), alpha);
}

template <bool reversed>
Tensor minus(RuleContext& rule, const Tensor& self, const Argument& other, const Scalar& alpha) {
  const Tensor second = rule.tensors().size() > 1 ? rule.tensors()[1] : number(rule, other);
  rule.require(self.dtype != DType::boolean && second.dtype != DType::boolean,
               "booleans cannot be subtracted: {} and {}", self.dtype, second.dtype);
  return scaled_by_alpha(
      rule, reversed ? arithmetic(rule, second, self) : arithmetic(rule, self, second), alpha);
}

Tensor divide_rounding(RuleContext& rule, const Tensor& self, const Argument& other,
                       std::optional<std::string_view> mode) {
  if (!mode) return binary<Promotion::int_to_float>(rule, self, other);
  rule.require(*mode == "floor" || *mode == "trunc", "the rounding mode {} is unknown", *mode);
  return binary<Promotion::real_not_boolean>(rule, self, other);
}

Tensor power_of_number(RuleContext& rule, const Tensor& self, const Scalar& exponent) {
  rule.require(
      is_inexact(self.dtype) || exponent.kind() != ArgumentKind::integer || exponent.integer() >= 0,
      "integers cannot be raised to the negative power {}", exponent);
  return binary<Promotion::same>(rule, self, exponent);
}

Tensor angle(RuleContext& rule, const Tensor& self) {
  return is_complex(self.dtype) ? rule.contiguous(self.sizes, to_real(self.dtype))
                                : promoted(rule, Promotion::int_to_float, {&self});
}

Tensor clamp_to_numbers(RuleContext& rule, const Tensor& self) {
  Tensors bounds;
  for (const Argument& bound : rule.arguments().subspan(1)) {
    if (!bound.is_none()) bounds.push_back(number(rule, bound));
  }
  rule.require(!bounds.empty(), "min or max must be given");
  return promoted(rule, Promotion::real, {&self, &bounds.front(), &bounds.back()});
}

Tensor clamp_to_tensors(RuleContext& rule) {
  rule.require(rule.tensors().size() > 1, "min or max must be given");
  return of_tensors<Promotion::real>(rule);
}

Tensor where(RuleContext& rule, const Tensor& condition) {
  rule.require(condition.dtype == DType::boolean || condition.dtype == DType::uint8,
               "the condition must be bool, but is {}", condition.dtype);
  const auto branch = [&](size_t position, int64_t among_tensors) {
    const Argument& given = rule.arguments()[position];
    return given.is_tensor() ? rule.tensors()[among_tensors] : number(rule, given);
  };
  const Tensor a = branch(1, 1);
  const Tensor b = branch(2, rule.tensors().size() - 1);
  const DType dtype = result_type(rule, {&a, &b});
  const Tensor chosen = cast(rule, a, dtype);
  const Tensor other = cast(rule, b, dtype);
  return elementwise(rule, {&condition, &chosen, &other}, dtype);
}

Tensor masked_fill(RuleContext& rule, const Tensor& self, const Tensor& mask) {
  require_dtype(rule, mask, DType::boolean);
  if (rule.tensors().size() > 2) rule.require_rank(rule.tensors()[2], 0);
  return rule.contiguous(broadcast(rule, self.sizes, mask.sizes), self.dtype);
}

Tensor of_equal_dtypes(RuleContext& rule, const Tensor& self, const Tensor& other) {
  return elementwise(rule, {&self, &other}, rule.same_dtype(self, other));
}

Tensor lerp(RuleContext& rule, const Tensor& self, const Tensor& end) {
  require_inexact(rule, self);
  const Tensor* weight = rule.tensors().size() > 2 ? &rule.tensors()[2] : nullptr;
  if (weight != nullptr && weight->rank() > 0) rule.same_dtype(self, *weight);
  return elementwise(rule, {&self, &end, weight}, rule.same_dtype(self, end));
}

Tensor isclose(RuleContext& rule, const Tensor& self, const Tensor& other, double relative,
               double absolute) {
  rule.require(relative >= 0 && absolute >= 0, "the tolerances {} and {} must not be negative",
               relative, absolute);
  rule.same_dtype(self, other);
  return elementwise(rule, {&self, &other}, DType::boolean);
}

Tensor from_parts(RuleContext& rule, const Tensor& first, const Tensor& second) {
  require_floating(rule, first);
  return elementwise(rule, {&first, &second}, to_complex(rule, rule.same_dtype(first, second)));
}

using Names = std::initializer_list<const char*>;
constexpr const char* unary_signature = "(Tensor self) -> Tensor";
constexpr const char* binary_signature = "(Tensor self, Tensor other) -> Tensor";

/// `name.Tensor` and `name.Scalar` with their in-place forms.
void add_overloads(Registry& registry, Names names, Rule rule,
                   const char* with_tensor = binary_signature,
                   const char* with_number = "(Tensor self, Scalar other) -> Tensor") {
  for (const std::string name : names) {
    registry.add({(name + ".Tensor").c_str()}, with_tensor, rule, Also::in_place);
    registry.add({(name + ".Scalar").c_str()}, with_number, rule, Also::in_place);
  }
}

template <Promotion promotion>
void add_unary(Registry& registry, Names names, Also also = Also::in_place) {
  registry.add(names, unary_signature, of_tensors<promotion>, also);
}

void add_unary_operators(Registry& registry) {
  using enum Promotion;
  add_unary<int_to_float>(
      registry,
      {"sin",     "cos",     "tan",   "asin",       "acos",    "atan",   "sinh",   "cosh",
       "tanh",    "asinh",   "acosh", "atanh",      "arcsin",  "arccos", "arctan", "arcsinh",
       "arccosh", "arctanh", "exp",   "exp2",       "expm1",   "log",    "log2",   "log10",
       "log1p",   "sqrt",    "rsqrt", "reciprocal", "sigmoid", "sinc"});
  add_unary<real_to_float>(
      registry, {"erf", "erfc", "erfinv", "digamma", "lgamma", "i0", "deg2rad", "rad2deg"});
  add_unary<real_to_float>(
      registry,
      {"special_erf", "special_erfc", "special_erfcx", "special_erfinv", "special_ndtr",
       "special_ndtri", "special_log_ndtr", "special_entr", "special_i0", "special_i0e",
       "special_i1", "special_i1e", "special_gammaln", "special_digamma"},
      Also::none);
  add_unary<int_to_float>(
      registry, {"special_expit", "special_expm1", "special_exp2", "special_log1p"}, Also::none);
  add_unary<not_boolean>(registry, {"neg", "negative"});
  add_unary<same>(registry, {"sgn"});
  add_unary<real>(registry, {"sign"});
  add_unary<real_not_boolean>(registry, {"ceil", "floor", "round", "trunc", "fix", "relu"});
  add_unary<floating>(registry, {"frac"});
  add_unary<integral>(registry, {"bitwise_not"});
  add_unary<complex_to_real>(registry, {"abs", "absolute"});
  registry.add("angle(Tensor self) -> Tensor", angle);
  add_unary<boolean>(registry, {"logical_not"});
  add_unary<boolean>(registry, {"isnan", "isinf", "isfinite", "isreal"}, Also::none);
  add_unary<ordering>(registry, {"isposinf", "isneginf", "signbit"}, Also::none);
  registry.add(
      "square(Tensor self) -> Tensor",
      [](RuleContext& rule, const Tensor& self) { return binary<same>(rule, self, 2); },
      Also::in_place);
  registry.add("round.decimals(Tensor self, *, int decimals) -> Tensor",
               of_tensors<real_not_boolean>, Also::in_place);
  registry.add("logit(Tensor self, float? eps=None) -> Tensor", of_tensors<real_to_float>,
               Also::in_place);
  registry.add(
      "mvlgamma(Tensor self, int p) -> Tensor",
      [](RuleContext& rule, const Tensor& self) {
        require_at_least(rule, "p", 1);
        return rule.contiguous(self.sizes, to_inexact(rule, self.dtype));
      },
      Also::in_place);
  registry.add("polygamma(int n, Tensor self) -> Tensor", [](RuleContext& rule) {
    require_at_least(rule, "n", 0);
    return of_tensors<real_to_float>(rule);
  });
  registry.add(
      "nan_to_num(Tensor self, float? nan=None, float? posinf=None, float? neginf=None) -> Tensor",
      of_tensors<same>, Also::in_place);
  registry.add("frexp.Tensor(Tensor self) -> (Tensor, Tensor)",
               [](RuleContext& rule, const Tensor& self) {
                 require_floating(rule, self);
                 return TensorPair{rule.like(self, self.dtype), rule.like(self, DType::int32)};
               });
}

void add_binary_operators(Registry& registry) {
  using enum Promotion;
  const char* const tensor_and_alpha = "(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor";
  const char* const number_and_alpha = "(Tensor self, Scalar other, Scalar alpha=1) -> Tensor";
  add_overloads(registry, {"add"}, plus, tensor_and_alpha, number_and_alpha);
  add_overloads(registry, {"sub", "subtract"}, minus<false>, tensor_and_alpha, number_and_alpha);
  registry.add({"rsub.Tensor"}, tensor_and_alpha, minus<true>);
  registry.add({"rsub.Scalar"}, number_and_alpha, minus<true>);
  add_overloads(registry, {"mul", "multiply"}, binary<same>);
  add_overloads(registry, {"div", "divide", "true_divide"}, binary<int_to_float>);
  add_overloads(registry, {"fmod", "remainder"}, binary<real_not_boolean>);
  add_overloads(registry, {"copysign"}, binary<real_to_float>);
  add_overloads(registry, {"eq", "ne", "not_equal"}, binary<boolean>);
  add_overloads(registry,
                {"lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"},
                binary<ordering>);
  add_overloads(registry, {"bitwise_and", "bitwise_or", "bitwise_xor"}, binary<integral>);
  for (const std::string name : {"and", "or", "xor", "lshift", "rshift"}) {
    for (const auto& [overload, signature] :
         {std::pair{"__.Tensor", binary_signature},
          {"__.Scalar", "(Tensor self, Scalar other) -> Tensor"}}) {
      registry.add_with_in_place("__" + name + overload, "__i" + name + overload, signature,
                                 binary<integral>);
    }
  }
  const auto add = [&](Names names, Rule rule, Also also = Also::in_place) {
    registry.add(names, binary_signature, rule, also);
  };
  add({"bitwise_left_shift.Tensor", "bitwise_right_shift.Tensor", "gcd", "lcm"}, binary<integral>);
  registry.add_with_in_place("floor_divide", "floor_divide_.Tensor", binary_signature,
                             binary<real_not_boolean>);
  add({"atan2", "arctan2", "xlogy.Tensor"}, binary<real_to_float>);
  add({"hypot", "nextafter", "igamma", "igammac"}, binary<floating>);
  add({"logaddexp", "logaddexp2"}, binary<floating>, Also::none);
  registry.add({"logical_and", "logical_or", "logical_xor"}, binary_signature, binary<boolean>,
               Traits::no_grad, Also::in_place);
  add({"maximum", "minimum", "fmax", "fmin", "max.other", "min.other"}, binary<real>, Also::none);
  const char* const with_number = "(Tensor self, Scalar other) -> Tensor";
  registry.add({"floor_divide.Scalar"}, with_number, binary<real_not_boolean>, Also::in_place);
  registry.add({"xlogy.Scalar_Other"}, with_number, binary<real_to_float>, Also::in_place);
  registry.add({"bitwise_left_shift.Tensor_Scalar", "bitwise_right_shift.Tensor_Scalar"},
               with_number, binary<integral>, Also::in_place);
  const char* const number_left = "(Scalar self, Tensor other) -> Tensor";
  registry.add({"remainder.Scalar_Tensor"}, number_left, number_first<real_not_boolean>);
  registry.add({"xlogy.Scalar_Self"}, number_left, number_first<real_to_float>);
  registry.add(
      {"bitwise_and.Scalar_Tensor", "bitwise_or.Scalar_Tensor", "bitwise_xor.Scalar_Tensor",
       "bitwise_left_shift.Scalar_Tensor", "bitwise_right_shift.Scalar_Tensor"},
      number_left, number_first<integral>);
  registry.add({"div.Tensor_mode", "divide.Tensor_mode"},
               "(Tensor self, Tensor other, *, str? rounding_mode) -> Tensor", divide_rounding,
               Also::in_place);
  registry.add({"div.Scalar_mode", "divide.Scalar_mode"},
               "(Tensor self, Scalar other, *, str? rounding_mode) -> Tensor", divide_rounding,
               Also::in_place);
  registry.add("atan2.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)",
               [](RuleContext& rule, const Tensor& self, const Tensor& other, const Tensor& out) {
                 const Tensor result = promoted(rule, real_to_float, {&self, &other});
                 rule.require(can_cast(result.dtype, out.dtype), "cannot write {} to {}",
                              result.dtype, out.dtype);
                 if (!same_sizes(result.sizes, out.sizes))
                   rule.unsupported("resizing the output {} to {}", out, result);
                 return rule.write(out);
               });
  registry.add("heaviside(Tensor self, Tensor values) -> Tensor", of_equal_dtypes, Also::in_place);
  registry.add("complex(Tensor real, Tensor imag) -> Tensor", from_parts);
  registry.add("polar(Tensor abs, Tensor angle) -> Tensor", from_parts);
  registry.add(
      "isclose(Tensor self, Tensor other, float rtol=1e-05, float atol=1e-08, bool "
      "equal_nan=False) -> Tensor",
      isclose);
}

void add_powers(Registry& registry) {
  using enum Promotion;
  const char* const tensors = "(Tensor self, Tensor exponent) -> Tensor";
  const char* const with_number = "(Tensor self, Scalar exponent) -> Tensor";
  registry.add_with_in_place("pow.Tensor_Tensor", "pow_.Tensor", tensors, binary<not_boolean>);
  registry.add_with_in_place("pow.Tensor_Scalar", "pow_.Scalar", with_number, power_of_number);
  registry.add("pow.Scalar(Scalar self, Tensor exponent) -> Tensor",
               [](RuleContext& rule, const Scalar& base, const Tensor& exponent) {
                 return rule.contiguous(exponent.sizes,
                                        number_first<same>(rule, base, exponent).dtype);
               });
  registry.add_with_in_place("ldexp.Tensor", "ldexp_", "(Tensor self, Tensor other) -> Tensor",
                             load_exponent);
  registry.add({"float_power.Tensor_Tensor"}, tensors, binary<to_double>);
  registry.add({"float_power.Tensor_Scalar"}, with_number, binary<to_double>);
}

}  // namespace

void add_pointwise(Registry& registry) {
  add_unary_operators(registry);
  add_binary_operators(registry);
  add_powers(registry);
  const auto add = [&](Names names, const char* signature, Rule rule) {
    registry.add(names, signature, rule, Also::in_place);
  };
  add({"clamp", "clip"}, "(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor",
      clamp_to_numbers);
  add({"clamp_min"}, "(Tensor self, Scalar min) -> Tensor", clamp_to_numbers);
  add({"clamp_max"}, "(Tensor self, Scalar max) -> Tensor", clamp_to_numbers);
  add({"clamp.Tensor", "clip.Tensor"},
      "(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor", clamp_to_tensors);
  add({"clamp_min.Tensor"}, "(Tensor self, Tensor min) -> Tensor", clamp_to_tensors);
  add({"clamp_max.Tensor"}, "(Tensor self, Tensor max) -> Tensor", clamp_to_tensors);
  const char* const ternary =
      "(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor";
  add({"addcmul"}, ternary, of_tensors<Promotion::not_boolean>);
  add({"addcdiv"}, ternary, of_tensors<Promotion::floating>);
  add({"lerp.Scalar"}, "(Tensor self, Tensor end, Scalar weight) -> Tensor", lerp);
  add({"lerp.Tensor"}, "(Tensor self, Tensor end, Tensor weight) -> Tensor", lerp);
  add({"masked_fill.Scalar"}, "(Tensor self, Tensor mask, Scalar value) -> Tensor", masked_fill);
  add({"masked_fill.Tensor"}, "(Tensor self, Tensor mask, Tensor value) -> Tensor", masked_fill);
  registry.add("where.self(Tensor condition, Tensor self, Tensor other) -> Tensor", where);
  registry.add("where.ScalarSelf(Tensor condition, Scalar self, Tensor other) -> Tensor", where);
  registry.add("where.ScalarOther(Tensor condition, Tensor self, Scalar other) -> Tensor", where);
  registry.add("where.Scalar(Tensor condition, Scalar self, Scalar other) -> Tensor", where);
}

}  // namespace refold::ops
