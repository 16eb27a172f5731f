// The value of an expression at a point, as Python would compute it.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "symbolic/expr_table.h"
#include "symbolic/facts.h"

namespace refold::detail {

/// The functions of two floats come first. The rest, from `abs`, take one.
enum class FloatFunction : uint8_t {
  add,
  multiply,
  divide,
  modulo,
  power,
  min,
  max,
  round_to_digits,
  abs,
  round,
  sin,
  cos,
  tan,
  sinh,
  cosh,
  tanh,
  asin,
  acos,
  atan,
  asinh,
  exp,
  log,
  log2,
};

struct FloatFunctionInfo {
  /// Python's operator or function.
  std::string_view name;
  /// Gives NaN where Python raises an error. A function of one float ignores the second.
  double (*compute)(double, double);
};

const FloatFunctionInfo& describe(FloatFunction function);
/// The function of one float that has this name.
std::optional<FloatFunction> find_float_function(std::string_view name);

/// Empty for a negative exponent, and on overflow.
std::optional<int64_t> integer_power(int64_t base, int64_t exponent);

/// Each result is empty on overflow or division by zero, or if it needs a symbol without a value.
/// Nothing allocates.
struct Evaluator {
  const ExprTable& table;
  std::span<const int64_t> values;
  /// If given, the symbols that depend on data have no value.
  std::span<const SymbolFacts> symbols;

  /// For an integer, or a condition as 0 or 1.
  std::optional<int64_t> integer(ExprId id) const;
  std::optional<double> floating(ExprId id) const;

 private:
  std::optional<Wide> wide(ExprId id) const;
  std::optional<Wide> combine(const Expr& expr) const;
};

}  // namespace refold::detail
