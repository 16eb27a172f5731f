// Evaluates expressions. Intermediate integers have 128 bits, because a term of the normal form can
// overflow where the expression as it was written does not.
#include "symbolic/evaluate.h"

#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <iterator>

namespace refold::detail {
namespace {

double python_modulo(double a, double b) {
  const double rest = std::fmod(a, b);
  if (rest == 0) return std::copysign(0.0, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

// Python rounds the exact decimal expansion, which scaling by a power of ten would change.
double python_round(double a, double digits) {
  constexpr int most_digits = 323;
  constexpr int fewest_digits = -308;
  if (!std::isfinite(a) || !(digits <= most_digits)) return a;
  if (digits < fewest_digits) return 0.0 * a;
  if (digits < 0) {
    const double unit = std::pow(10.0, -digits);
    return std::copysign(a - std::remainder(a, unit), a);
  }
  std::array<char, most_digits - fewest_digits + 4> text{};
  const auto written = std::to_chars(text.data(), text.data() + text.size(), a,
                                     std::chars_format::fixed, static_cast<int>(digits));
  std::from_chars(text.data(), written.ptr, a);
  return a;
}

constexpr FloatFunctionInfo float_functions[] = {
    {"+", [](double a, double b) { return a + b; }},
    {"*", [](double a, double b) { return a * b; }},
    {"/", [](double a, double b) { return b == 0 ? std::nan("") : a / b; }},
    {"%", python_modulo},
    {"**", [](double a, double b) { return b == 0.5 ? std::sqrt(a) : std::pow(a, b); }},
    {"min", [](double a, double b) { return b < a ? b : a; }},
    {"max", [](double a, double b) { return b > a ? b : a; }},
    {"round", python_round},
    {"abs", [](double a, double) { return std::fabs(a); }},
    {"round", [](double a, double) { return std::nearbyint(a); }},
    {"math.sin", [](double a, double) { return std::sin(a); }},
    {"math.cos", [](double a, double) { return std::cos(a); }},
    {"math.tan", [](double a, double) { return std::tan(a); }},
    {"math.sinh", [](double a, double) { return std::sinh(a); }},
    {"math.cosh", [](double a, double) { return std::cosh(a); }},
    {"math.tanh", [](double a, double) { return std::tanh(a); }},
    {"math.asin", [](double a, double) { return std::asin(a); }},
    {"math.acos", [](double a, double) { return std::acos(a); }},
    {"math.atan", [](double a, double) { return std::atan(a); }},
    {"math.asinh", [](double a, double) { return std::asinh(a); }},
    {"math.exp", [](double a, double) { return std::exp(a); }},
    {"math.log", [](double a, double) { return std::log(a); }},
    {"math.log2", [](double a, double) { return std::log2(a); }},
};
static_assert(std::size(float_functions) == static_cast<size_t>(FloatFunction::log2) + 1);

std::optional<Wide> checked_product(Wide a, Wide b) {
  if (fits_int64(a) && fits_int64(b)) return a * b;
  // Well short of 2^127, so that sums of these cannot overflow unnoticed.
  if (std::fabs(static_cast<double>(a) * static_cast<double>(b)) > 0x1p126) return std::nullopt;
  return a * b;
}

// One step of folding a node's operands from the left.
std::optional<Wide> fold_operand(ExprKind kind, Wide a, Wide b) {
  switch (kind) {
    case ExprKind::product: return checked_product(a, b);
    case ExprKind::floor_div: return b == 0 ? std::nullopt : std::optional(divide_down(a, b));
    case ExprKind::min: return std::min(a, b);
    case ExprKind::max: return std::max(a, b);
    case ExprKind::bit_and: return a & b;
    case ExprKind::bit_or: return a | b;
    case ExprKind::bit_xor: return a ^ b;
    default:
      if (!fits_int64(a) || !fits_int64(b)) return std::nullopt;
      return integer_power(static_cast<int64_t>(a), static_cast<int64_t>(b));
  }
}

}  // namespace

const FloatFunctionInfo& describe(FloatFunction function) {
  return float_functions[static_cast<size_t>(function)];
}

std::optional<FloatFunction> find_float_function(std::string_view name) {
  for (auto i = static_cast<size_t>(FloatFunction::sin); i < std::size(float_functions); ++i) {
    const std::string_view known = float_functions[i].name;
    if (known.substr(known.find('.') + 1) == name) return static_cast<FloatFunction>(i);
  }
  return std::nullopt;
}

std::optional<int64_t> integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0) return std::nullopt;
  int64_t result = 1;
  while (true) {
    if ((exponent & 1) != 0 && __builtin_mul_overflow(result, base, &result)) return std::nullopt;
    exponent >>= 1;
    if (exponent == 0) return result;
    if (__builtin_mul_overflow(base, base, &base)) return std::nullopt;
  }
}

std::optional<int64_t> Evaluator::integer(ExprId id) const {
  const auto value = wide(id);
  if (!value || !fits_int64(*value)) return std::nullopt;
  return static_cast<int64_t>(*value);
}

std::optional<Wide> Evaluator::wide(ExprId id) const {
  const Expr& expr = table[id];
  switch (expr.kind) {
    case ExprKind::integer:
    case ExprKind::truth: return expr.value;
    case ExprKind::symbol: {
      const auto number = static_cast<size_t>(expr.value);
      if (number >= values.size()) return std::nullopt;
      if (!symbols.empty() && symbols[number].depends_on_data) return std::nullopt;
      return values[number];
    }
    case ExprKind::sum: {
      constexpr Wide limit = Wide{1} << 125;
      Wide total = expr.value;
      for (const Term& term : expr.operands) {
        const auto value = wide(term.expr);
        const auto scaled = value ? checked_product(*value, term.coefficient) : std::nullopt;
        if (!scaled) return std::nullopt;
        total += *scaled;
        if (total > limit || total < -limit) return std::nullopt;
      }
      return total;
    }
    case ExprKind::indicator:
    case ExprKind::negation:
    case ExprKind::at_most:
    case ExprKind::equal: {
      const auto a = wide(expr.a());
      if (!a || expr.kind == ExprKind::indicator) return a;
      // A negation has the value 0, so it is a comparison with that.
      return expr.kind == ExprKind::at_most ? *a <= expr.value : *a == expr.value;
    }
    case ExprKind::conjunction: {
      std::optional<Wide> all = 1;
      for (const Term& operand : expr.operands) {
        const auto value = wide(operand.expr);
        if (value == 0) return 0;
        if (!value) all.reset();
      }
      return all;
    }
    case ExprKind::floor: {
      const auto a = floating(expr.a());
      if (!a || !(*a >= -0x1p63 && *a < 0x1p63)) return std::nullopt;
      return static_cast<int64_t>(std::floor(*a));
    }
    case ExprKind::float_less:
    case ExprKind::float_at_most:
    case ExprKind::float_equal: {
      const auto a = floating(expr.a());
      const auto b = floating(expr.b());
      if (!a || !b) return std::nullopt;
      if (expr.kind == ExprKind::float_equal) return *a == *b;
      return expr.kind == ExprKind::float_less ? *a < *b : *a <= *b;
    }
    default: return is_float(expr.kind) ? std::nullopt : combine(expr);
  }
}

std::optional<Wide> Evaluator::combine(const Expr& expr) const {
  auto result = wide(expr.a());
  for (const Term& operand : expr.operands.subspan(1)) {
    const auto next = wide(operand.expr);
    if (!result || !next) return std::nullopt;
    result = fold_operand(expr.kind, *result, *next);
  }
  return result;
}

std::optional<double> Evaluator::floating(ExprId id) const {
  const Expr& expr = table[id];
  if (expr.kind == ExprKind::float_constant) return std::bit_cast<double>(expr.value);
  if (expr.kind == ExprKind::to_float) {
    const auto whole = integer(expr.a());
    return whole ? std::optional(static_cast<double>(*whole)) : std::nullopt;
  }
  if (expr.kind != ExprKind::float_call) return std::nullopt;
  const auto a = floating(expr.a());
  const auto b = expr.operands.size() > 1 ? floating(expr.b()) : a;
  if (!a || !b) return std::nullopt;
  const double result = describe(static_cast<FloatFunction>(expr.value)).compute(*a, *b);
  if (std::isnan(result) && std::isfinite(*a) && std::isfinite(*b)) return std::nullopt;
  return result;
}

}  // namespace refold::detail
