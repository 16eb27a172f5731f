// Python's arithmetic on integers, booleans and floats, each of which may be symbolic.
#pragma once

#include <string_view>

#include "refold/core/shape_env.h"
#include "symbolic/evaluate.h"

namespace refold::detail {

/// An expression as a value, which is plain if the expression is a constant.
Size as_size(ExprId id, ShapeEnv& shapes);
Condition as_condition(ExprId id, ShapeEnv& shapes);
Argument as_argument(ExprId id, ShapeEnv& shapes, Origin origin = Origin::none);

inline Argument as_argument(Size size) {
  return size.is_symbolic() ? Argument(size.sym_int()) : Argument(size.integer());
}
inline Argument as_argument(Condition condition) {
  return condition.is_symbolic() ? Argument(SymBool{condition.expr()}) : condition.boolean();
}

inline bool is_float_scalar(const Argument& a) {
  return a.kind() == ArgumentKind::floating || a.kind() == ArgumentKind::sym_float;
}
inline bool is_bool_scalar(const Argument& a) {
  return a.kind() == ArgumentKind::boolean || a.kind() == ArgumentKind::sym_bool;
}

/// Whether an expression that names a symbol so can be read back.
bool is_symbol_name(std::string_view name);

/// Each operation throws `ShapeError` where Python raises, and if an integer overflows.
class Scalars {
 public:
  using Unary = Argument (Scalars::*)(const Argument&) const;
  using Binary = Argument (Scalars::*)(const Argument&, const Argument&) const;

  explicit Scalars(ShapeEnv& shapes) : shapes_(shapes) {}

  /// Of an integer, or of a boolean as 0 or 1.
  Size size(const Argument& a) const;
  /// `bool(a)`.
  Condition truth(const Argument& a) const;

  Argument add(const Argument& a, const Argument& b) const;
  Argument subtract(const Argument& a, const Argument& b) const;
  Argument multiply(const Argument& a, const Argument& b) const;
  Argument divide(const Argument& a, const Argument& b) const;
  Argument floor_divide(const Argument& a, const Argument& b) const;
  Argument modulo(const Argument& a, const Argument& b) const;
  Argument power(const Argument& a, const Argument& b) const;
  /// A float if either is, as for `torch.sym_min`.
  Argument minimum(const Argument& a, const Argument& b) const;
  Argument maximum(const Argument& a, const Argument& b) const;

  Argument bit_and(const Argument& a, const Argument& b) const;
  Argument bit_or(const Argument& a, const Argument& b) const;
  Argument bit_xor(const Argument& a, const Argument& b) const;
  Argument shift_left(const Argument& a, const Argument& b) const;
  Argument shift_right(const Argument& a, const Argument& b) const;

  Argument equal(const Argument& a, const Argument& b) const;
  Argument not_equal(const Argument& a, const Argument& b) const { return invert(equal(a, b)); }
  Argument less(const Argument& a, const Argument& b) const;
  Argument at_most(const Argument& a, const Argument& b) const;
  Argument greater(const Argument& a, const Argument& b) const { return less(b, a); }
  Argument at_least(const Argument& a, const Argument& b) const { return at_most(b, a); }

  Argument negate(const Argument& a) const { return multiply(-1, a); }
  Argument absolute(const Argument& a) const;
  /// `not a`.
  Argument invert(const Argument& a) const { return as_argument(!truth(a)); }
  Argument to_float(const Argument& a) const { return as_argument(real(a), shapes_); }
  Argument floor(const Argument& a) const;
  Argument ceil(const Argument& a) const { return negate(floor(negate(a))); }
  Argument truncate(const Argument& a) const;
  /// To the nearest integer, and to the even one at a tie.
  Argument round(const Argument& a) const;
  /// Python's `round(a, digits)` of a float.
  Argument round_to_digits(const Argument& a, const Argument& digits) const {
    return digits == Argument(0)
               ? call(FloatFunction::round, a)
               : call(FloatFunction::round_to_digits, a, as_argument(size(digits)));
  }
  Argument square_root(const Argument& a) const { return power(a, 0.5); }
  /// A function of one float.
  Argument call(FloatFunction function, const Argument& a) const;

  /// `a if condition else b`.
  Argument choose(const Argument& condition, const Argument& a, const Argument& b) const;

 private:
  struct Ratio {
    Size numerator;
    Size denominator;
  };

  ExprId whole(const Argument& a) const;
  ExprId real(const Argument& a) const;
  Argument node(ExprKind kind, std::initializer_list<Term> operands, int64_t value = 0) const;
  Argument call(FloatFunction function, const Argument& a, const Argument& b) const;
  Argument bitwise(ExprKind kind, const Argument& a, const Argument& b) const;
  std::optional<Ratio> exact_ratio(ExprId id, bool may_round) const;

  ShapeEnv& shapes_;
};

}  // namespace refold::detail
