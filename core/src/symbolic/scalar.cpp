// Scalar arithmetic. Integers go through `Size`. Floats are kept as written, because rounding
// breaks the identities; only the step back to an integer looks inside them.
#include "symbolic/scalar.h"

#include <bit>
#include <cmath>

#include "refold/logging/error.h"
#include "symbolic/solver.h"

namespace refold::detail {
namespace {

bool either_is_float(const Argument& a, const Argument& b) {
  return is_float_scalar(a) || is_float_scalar(b);
}
bool both_are_bool(const Argument& a, const Argument& b) {
  return is_bool_scalar(a) && is_bool_scalar(b);
}

}  // namespace

Size as_size(ExprId id, ShapeEnv& shapes) {
  const Expr& expr = shapes.solver().table()[id];
  return expr.kind == ExprKind::integer ? Size(expr.value) : Size(id, shapes);
}

Condition as_condition(ExprId id, ShapeEnv& shapes) {
  const Expr& expr = shapes.solver().table()[id];
  return expr.kind == ExprKind::truth ? Condition(expr.value != 0) : Condition(id, shapes);
}

Argument as_argument(ExprId id, ShapeEnv& shapes, Origin origin) {
  const Expr& expr = shapes.solver().table()[id];
  if (expr.kind == ExprKind::integer) return expr.value;
  if (expr.kind == ExprKind::truth) return expr.value != 0;
  if (expr.kind == ExprKind::float_constant) return std::bit_cast<double>(expr.value);
  if (is_integer(expr.kind)) return SymInt(id, origin);
  return is_float(expr.kind) ? Argument(SymFloat{id, origin}) : Argument(SymBool{id, origin});
}

Size Scalars::size(const Argument& a) const {
  switch (a.kind()) {
    case ArgumentKind::integer: return a.integer();
    case ArgumentKind::boolean: return a.boolean() ? 1 : 0;
    case ArgumentKind::sym_int: return shapes_.size(a.sym_int());
    case ArgumentKind::sym_bool:
      return size(node(ExprKind::indicator, {{shapes_.solver().simplify(a.expr())}}));
    default:
      throw ShapeError(is_float_scalar(a) ? "expected an integer, but got a float"
                                          : "expected an integer, a boolean or a float");
  }
}

Condition Scalars::truth(const Argument& a) const {
  if (a.kind() == ArgumentKind::sym_bool) return shapes_.condition(a.sym_bool());
  return is_float_scalar(a) ? truth(not_equal(a, 0.0)) : size(a) != 0;
}

ExprId Scalars::whole(const Argument& a) const {
  const Size value = size(a);
  return value.is_symbolic() ? value.expr() : shapes_.solver().table().integer(value.integer());
}

ExprId Scalars::real(const Argument& a) const {
  Solver& solver = shapes_.solver();
  if (a.kind() == ArgumentKind::sym_float) return solver.simplify(a.expr());
  if (a.kind() == ArgumentKind::floating) return solver.table().floating(a.floating());
  const Term operand{whole(a)};
  return solver.simplifier().apply(ExprKind::to_float, 0, {&operand, 1});
}

Argument Scalars::node(ExprKind kind, std::initializer_list<Term> operands, int64_t value) const {
  Simplifier& simplifier = shapes_.solver().simplifier();
  return as_argument(simplifier.apply(kind, value, {operands.begin(), operands.size()}), shapes_);
}

Argument Scalars::call(FloatFunction function, const Argument& a) const {
  return node(ExprKind::float_call, {{real(a)}}, static_cast<int64_t>(function));
}

Argument Scalars::call(FloatFunction function, const Argument& a, const Argument& b) const {
  return node(ExprKind::float_call, {{real(a)}, {real(b)}}, static_cast<int64_t>(function));
}

Argument Scalars::add(const Argument& a, const Argument& b) const {
  return either_is_float(a, b) ? call(FloatFunction::add, a, b) : as_argument(size(a) + size(b));
}

Argument Scalars::subtract(const Argument& a, const Argument& b) const {
  return either_is_float(a, b) ? add(a, negate(to_float(b))) : as_argument(size(a) - size(b));
}

Argument Scalars::multiply(const Argument& a, const Argument& b) const {
  if (!either_is_float(a, b)) return as_argument(size(a) * size(b));
  // A constant goes first, so that `2.0 * x` and `x * 2.0` are one expression.
  const bool swap = !b.is_symbolic_scalar();
  const Argument& first = swap ? b : a;
  const Argument& second = swap ? a : b;
  // unit: 1.0 * x == x
  if (first == Argument(1.0) || first == Argument(1)) return to_float(second);
  return call(FloatFunction::multiply, first, second);
}

Argument Scalars::divide(const Argument& a, const Argument& b) const {
  if (!b.is_symbolic_scalar() && !truth(b).boolean()) {
    throw ShapeError("arithmetic on sizes divides by zero");
  }
  return call(FloatFunction::divide, a, b);
}

Argument Scalars::floor_divide(const Argument& a, const Argument& b) const {
  if (!either_is_float(a, b)) return as_argument(refold::floor_div(size(a), size(b)));
  // As Python does it: `floor(a / b)` is one too many where the quotient rounds up to an integer.
  const Argument floored = call(FloatFunction::round, divide(subtract(a, modulo(a, b)), b));
  // A zero has the sign of the true quotient.
  const bool is_zero = floored.kind() == ArgumentKind::floating && floored.floating() == 0;
  return is_zero ? multiply(0.0, divide(a, b)) : floored;
}

Argument Scalars::modulo(const Argument& a, const Argument& b) const {
  if (either_is_float(a, b)) return call(FloatFunction::modulo, a, b);
  return as_argument(refold::mod(size(a), size(b)));
}

Argument Scalars::power(const Argument& a, const Argument& b) const {
  // The sign of the exponent decides the type of the result.
  if (either_is_float(a, b) || !refold::expect(size(b) >= 0)) {
    return call(FloatFunction::power, a, b);
  }
  return node(ExprKind::power, {{whole(a)}, {whole(b)}});
}

Argument Scalars::minimum(const Argument& a, const Argument& b) const {
  if (either_is_float(a, b)) return call(FloatFunction::min, a, b);
  return both_are_bool(a, b) ? bit_and(a, b) : as_argument(refold::min(size(a), size(b)));
}

Argument Scalars::maximum(const Argument& a, const Argument& b) const {
  if (either_is_float(a, b)) return call(FloatFunction::max, a, b);
  return both_are_bool(a, b) ? bit_or(a, b) : as_argument(refold::max(size(a), size(b)));
}

Argument Scalars::bitwise(ExprKind kind, const Argument& a, const Argument& b) const {
  return node(kind, {{whole(a)}, {whole(b)}});
}

Argument Scalars::bit_and(const Argument& a, const Argument& b) const {
  return both_are_bool(a, b) ? as_argument(truth(a) & truth(b)) : bitwise(ExprKind::bit_and, a, b);
}

Argument Scalars::bit_or(const Argument& a, const Argument& b) const {
  return both_are_bool(a, b) ? as_argument(truth(a) | truth(b)) : bitwise(ExprKind::bit_or, a, b);
}

Argument Scalars::bit_xor(const Argument& a, const Argument& b) const {
  return both_are_bool(a, b) ? not_equal(a, b) : bitwise(ExprKind::bit_xor, a, b);
}

Argument Scalars::shift_left(const Argument& a, const Argument& b) const {
  if (!refold::expect(size(b) >= 0)) throw ShapeError("a shift count must not be negative");
  return as_argument(size(a) * size(power(2, b)));
}

Argument Scalars::shift_right(const Argument& a, const Argument& b) const {
  // 2**63 does not fit, but by then only the sign is left.
  constexpr int64_t last_bit = 62;
  if (refold::known(size(b) > last_bit)) return negate(less(a, 0));
  return as_argument(refold::floor_div(size(a), size(shift_left(1, b))));
}

Argument Scalars::equal(const Argument& a, const Argument& b) const {
  if (either_is_float(a, b)) return node(ExprKind::float_equal, {{real(a)}, {real(b)}});
  if (!both_are_bool(a, b)) return as_argument(size(a) == size(b));
  return as_argument((truth(a) & truth(b)) | ((!truth(a)) & (!truth(b))));
}

Argument Scalars::less(const Argument& a, const Argument& b) const {
  if (either_is_float(a, b)) return node(ExprKind::float_less, {{real(a)}, {real(b)}});
  return as_argument(size(a) < size(b));
}

Argument Scalars::at_most(const Argument& a, const Argument& b) const {
  if (either_is_float(a, b)) return node(ExprKind::float_at_most, {{real(a)}, {real(b)}});
  return as_argument(size(a) <= size(b));
}

Argument Scalars::absolute(const Argument& a) const {
  return is_float_scalar(a) ? call(FloatFunction::abs, a)
                            : maximum(as_argument(size(a)), negate(a));
}

// A float that is computed from sizes and short binary fractions is exact, provided that the sizes
// are far below 2^53, as those of real tensors are. Then one last division may round, since that
// never carries a quotient across an integer.
std::optional<Scalars::Ratio> Scalars::exact_ratio(ExprId id, bool may_round) const {
  constexpr int64_t short_limit = 1 << 12;
  const Expr& expr = shapes_.solver().table()[id];
  if (expr.kind == ExprKind::to_float) {
    // An integer read from a tensor can be anything; a size at least is bounded below.
    const Size value(expr.a(), shapes_);
    const bool is_unbounded =
        shapes_.depends_on_data(expr.a()) && shapes_.range(value).min < -(int64_t{1} << 40);
    return is_unbounded ? std::nullopt : std::optional(Ratio{value, 1});
  }
  if (expr.kind == ExprKind::float_constant) {
    for (int64_t scale = 1; scale <= short_limit; scale *= 2) {
      const double scaled = std::bit_cast<double>(expr.value) * static_cast<double>(scale);
      if (std::fabs(scaled) <= short_limit && scaled == std::floor(scaled)) {
        return Ratio{static_cast<int64_t>(scaled), scale};
      }
    }
  }
  const auto function = static_cast<FloatFunction>(expr.value);
  if (expr.kind != ExprKind::float_call || function > FloatFunction::divide) return std::nullopt;

  const auto a = exact_ratio(expr.a(), false);
  const bool negates =
      function == FloatFunction::multiply && a && a->numerator.is(-1) && a->denominator.is(1);
  const auto b = exact_ratio(expr.b(), may_round && negates);
  if (!a || !b) return std::nullopt;
  Ratio result{a->numerator * b->numerator, a->denominator * b->denominator};
  if (function == FloatFunction::add) {
    result.numerator = a->numerator * b->denominator + b->numerator * a->denominator;
  } else if (function == FloatFunction::divide) {
    result = {a->numerator * b->denominator, a->denominator * b->numerator};
  }
  const Size below = result.denominator;
  const bool is_exact = !below.is_symbolic() && below.integer() > 0 &&
                        below.integer() <= short_limit &&
                        std::has_single_bit(static_cast<uint64_t>(below.integer()));
  const bool rounds_last = may_round && (negates || function == FloatFunction::divide);
  return is_exact || rounds_last ? std::optional(result) : std::nullopt;
}

Argument Scalars::floor(const Argument& a) const {
  if (!is_float_scalar(a)) return as_argument(size(a));
  if (a.is_symbolic_scalar()) {
    // exact-quotient: floor(float(a) / float(b)) == a // b
    const auto ratio = attempt([&] { return exact_ratio(real(a), true); });
    if (ratio && *ratio) {
      return as_argument(refold::floor_div((*ratio)->numerator, (*ratio)->denominator));
    }
  }
  return node(ExprKind::floor, {{real(a)}});
}

Argument Scalars::truncate(const Argument& a) const {
  const Size down = size(floor(a));
  if (!is_float_scalar(a) || refold::known(down >= 0)) return as_argument(down);
  return as_argument(refold::max(down, 0) + refold::min(size(ceil(a)), 0));
}

Argument Scalars::round(const Argument& a) const {
  return floor(is_float_scalar(a) ? call(FloatFunction::round, a) : a);
}

Argument Scalars::choose(const Argument& condition, const Argument& a, const Argument& b) const {
  const Condition holds = truth(condition);
  if (a == b) return a;
  if (!holds.is_symbolic() || either_is_float(a, b)) return refold::decide(holds) ? a : b;
  if (both_are_bool(a, b)) return as_argument((holds & truth(a)) | ((!holds) & truth(b)));
  return as_argument(size(b) + size(as_argument(holds)) * (size(a) - size(b)));
}

}  // namespace refold::detail

namespace refold {

Size scale_size(Size size, double factor) {
  if (size.is_symbolic()) {
    const detail::Scalars scalars(*size.shapes());
    return scalars.size(scalars.floor(scalars.multiply(factor, size.sym_int())));
  }
  const double scaled = std::floor(static_cast<double>(size.integer()) * factor);
  if (!(scaled >= -0x1p63 && scaled < 0x1p63)) throw ShapeError("a scaled size overflows 64 bits");
  return static_cast<int64_t>(scaled);
}

}  // namespace refold
