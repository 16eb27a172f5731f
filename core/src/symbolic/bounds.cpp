// Ranges of expressions. Plain interval arithmetic forgets that two terms share a symbol, so a sum
// is also bounded in three other ways, each sound by itself:
//
//   shift    write each factor as its lower bound plus an excess, which proves s0*s1 >= s0;
//   relax    put a bound in its operands for a division, min or max, which proves s0//2 <= s0;
//   relate   subtract a sum whose range a guard gave, which proves u0 <= 8 from u0 <= s0 <= 8.
#include "symbolic/bounds.h"

#include <bit>
#include <cmath>

#include "symbolic/evaluate.h"

namespace refold::detail {
namespace {

// These keep the cost of a proof small; past them the answer is "unknown".
constexpr int max_relaxations = 4;
constexpr size_t max_terms_in_proof = 64;
constexpr size_t max_shifted_degree = 6;
constexpr Wide max_shift = 1 << 16;
constexpr size_t max_cases = 4;

}  // namespace

Range Bounds::range(ExprId id) {
  const Expr& expr = table_[id];
  if (expr.kind == ExprKind::symbol) return facts_.symbol(expr.value).range;
  if (expr.kind == ExprKind::integer) return Range::point(expr.value);
  if (const auto found = ranges_.find(id); found != ranges_.end()) return found->second;
  const Range result = with_fact(id, compute(expr));
  ranges_.emplace(id, result);
  return result;
}

Range Bounds::range(const Polynomial& p) {
  if (p.is_constant()) return Range::point(p.constant);
  const Scaled parts = algebra_.scaled(p);
  return through_relations(parts.body) * Range::point(parts.scale) + Range::point(parts.constant);
}

Range Bounds::through_relations(ExprId body) {
  if (facts_.related.empty()) return range(body);
  if (const auto found = related_ranges_.find(body); found != related_ranges_.end()) {
    return found->second;
  }
  Range result = range(body);
  const Polynomial p = algebra_.expand(body);
  for (const ExprId other : facts_.related) {
    if ((table_[other].symbol_bits & table_[body].symbol_bits) == 0) continue;
    for (const Term& term : table_[other].operands) {
      const auto shared = std::find_if(p.terms.begin(), p.terms.end(), [&](const Term& own) {
        return own.expr == term.expr && Wide{own.coefficient} % term.coefficient == 0;
      });
      if (shared == p.terms.end()) continue;
      const auto bound = attempt([&] {
        const Wide times = Wide{shared->coefficient} / term.coefficient;
        const Polynomial rest = algebra_.add(p, algebra_.expand(other), checked(-times));
        return range(other) * Range::point(times) + without_relaxing(rest);
      });
      result = intersect(result, bound.value_or(Range()));
    }
  }
  related_ranges_.emplace(body, result);
  return result;
}

Range Bounds::with_fact(ExprId body, Range range) const {
  const auto found = facts_.ranges.find(body);
  return found == facts_.ranges.end() ? range : intersect(range, found->second);
}

Range Bounds::compute(const Expr& expr) {
  switch (expr.kind) {
    case ExprKind::sum: {
      const Polynomial p = algebra_.expand(expr.id);
      if (p.terms.size() == 1 || p.terms.size() > max_terms_in_proof) return term_by_term(p);
      const auto proved = attempt([&] {
        return intersect(from_below(p, max_relaxations), -from_below(p * -1, max_relaxations));
      });
      return proved ? *proved : term_by_term(p);
    }
    case ExprKind::product: {
      Range result = Range::point(1);
      for (size_t i = 0; i < expr.operands.size(); ++i) {
        Range factor = range(expr.operands[i].expr);
        if (i + 1 < expr.operands.size() && expr.operands[i + 1] == expr.operands[i]) {
          factor = intersect(factor * factor, Range::at_least(0));
          ++i;
        }
        result = result * factor;
      }
      return result;
    }
    case ExprKind::floor_div: return divide_down(range(expr.a()), range(expr.b()));
    case ExprKind::min:
    case ExprKind::max: {
      const auto pick = [&](Wide a, Wide b) {
        return (a < b) == (expr.kind == ExprKind::min) ? a : b;
      };
      Range result = range(expr.a());
      for (const Term& operand : expr.operands.subspan(1)) {
        const Range next = range(operand.expr);
        result = {pick(result.low, next.low), pick(result.high, next.high)};
      }
      return result;
    }
    case ExprKind::power: {
      const Wide base = range(expr.a()).low;
      return base < 0 ? Range() : Range::at_least(base == 0 ? 0 : 1);
    }
    case ExprKind::bit_and:
    case ExprKind::bit_or:
    case ExprKind::bit_xor: {
      const Range a = range(expr.a());
      const Range b = range(expr.b());
      if (a.low < 0 || b.low < 0) return {};
      return {0, expr.kind == ExprKind::bit_and ? std::min(a.high, b.high) : (a + b).high};
    }
    case ExprKind::indicator: return {0, 1};
    case ExprKind::floor: return floor_of(expr.a());
    default: return {};
  }
}

Range Bounds::term_by_term(const Polynomial& p) {
  Range result = Range::point(p.constant);
  for (const Term& term : p.terms) {
    result = result + range(term.expr) * Range::point(term.coefficient);
  }
  return result;
}

Range Bounds::shifted(const Polynomial& p) {
  const auto shift = [&](ExprId factor) {
    return static_cast<int64_t>(std::clamp<Wide>(range(factor).low, 0, max_shift));
  };
  // In `excess`, each factor stands for what it has above its shift.
  const Polynomial excess =
      algebra_.substitute(p, [&](ExprId factor) { return Polynomial{shift(factor), {{factor}}}; });
  Range result = Range::point(excess.constant);
  for (const Term& term : excess.terms) {
    Range product = Range::point(term.coefficient);
    for (const Term& factor : algebra_.factors(term)) {
      product = product * (range(factor.expr) + Range::point(-shift(factor.expr)));
    }
    result = result + product;
  }
  return result;
}

Range Bounds::without_relaxing(const Polynomial& p) {
  Range result = term_by_term(p);
  if (p.terms.size() < 2 || p.terms.size() > max_terms_in_proof) return result;
  if (!facts_.related.empty()) {
    const Scaled parts = algebra_.scaled(p);
    result = intersect(result, with_fact(parts.body, {}) * Range::point(parts.scale) +
                                   Range::point(parts.constant));
  }
  const size_t degree = algebra_.factors(p.terms[0]).size();
  const bool signs_differ = std::any_of(p.terms.begin(), p.terms.end(), [&](const Term& term) {
    return (term.coefficient < 0) != p.leads_negative();
  });
  if (signs_differ && degree > 1 && degree <= max_shifted_degree) {
    result = intersect(result, attempt([&] { return shifted(p); }).value_or(Range()));
  }
  return result;
}

// Only the low end of the result is bounded.
Range Bounds::from_below(const Polynomial& p, int steps) {
  const Range plain = Range::at_least(without_relaxing(p).low);
  if (steps == 0 || p.terms.size() < 2 || p.terms.size() > max_terms_in_proof) return plain;
  for (const ExprId id : algebra_.distinct_factors(p)) {
    const Expr& factor = table_[id];
    if (factor.kind < ExprKind::floor_div || factor.kind > ExprKind::max) continue;
    const auto relaxed = attempt([&] { return relax(p, factor, steps - 1); });
    if (relaxed && *relaxed) return intersect(plain, **relaxed);
  }
  return plain;
}

std::optional<Range> Bounds::relax(const Polynomial& p, const Expr& factor, int steps) {
  const Split parts = algebra_.split(p, factor.id);
  const Range slope = without_relaxing(parts.cofactor);
  const bool rises = slope.low >= 0;
  if (!rises && slope.high > 0) return std::nullopt;
  const auto bound = [&](const Polynomial& cofactor, const Polynomial& value, int64_t scale) {
    const Polynomial next = algebra_.add(algebra_.multiply(cofactor, value), parts.rest, scale);
    return unscale(from_below(next, steps), scale);
  };

  if (factor.kind != ExprKind::floor_div) {
    if (factor.operands.size() > max_cases) return std::nullopt;
    // A maximum is one of its operands, and at least each of them.
    const bool each_bounds = rises == (factor.kind == ExprKind::max);
    // Wide cases use up the steps sooner.
    if (factor.operands.size() > 2) steps /= 2;
    std::optional<Range> result;
    for (const Term& operand : factor.operands) {
      const Range next = bound(parts.cofactor, algebra_.expand(operand.expr), 1);
      result = !result ? next : each_bounds ? intersect(*result, next) : hull(*result, next);
    }
    return result;
  }

  // a - b + 1 <= b * (a // b) <= a, for b > 0.
  if (range(factor.b()).low < 1) return std::nullopt;
  const Polynomial a = algebra_.expand(factor.a());
  const Polynomial b = algebra_.expand(factor.b());
  const Polynomial multiple = rises ? algebra_.add(algebra_.subtract(a, b), {1}) : a;
  if (b.is_constant()) return bound(parts.cofactor, multiple, b.constant);
  const Division per_divisor = algebra_.divide(parts.cofactor, b);
  if (per_divisor.remainder.is_zero()) return bound(per_divisor.quotient, multiple, 1);
  // a // b <= a, for a >= 0 and b > 0.
  if (!rises && range(factor.a()).low >= 0) return bound(parts.cofactor, a, 1);
  return std::nullopt;
}

Range Bounds::floor_of(ExprId real) {
  const auto within = float_range(real);
  if (!within) return {};
  const auto floor = [](double value) {
    return static_cast<Wide>(std::floor(std::clamp(value, -0x1p64, 0x1p64)));
  };
  return {floor(within->low), floor(within->high)};
}

// Rounding is monotonic, so the ends can be computed as the values are. Empty unless finite.
std::optional<Bounds::FloatRange> Bounds::float_range(ExprId id) {
  const Expr& expr = table_[id];
  const auto spanning = [](std::initializer_list<double> values) -> std::optional<FloatRange> {
    for (const double value : values) {
      if (!std::isfinite(value)) return std::nullopt;
    }
    return FloatRange{std::min(values), std::max(values)};
  };
  if (expr.kind == ExprKind::float_constant) return spanning({std::bit_cast<double>(expr.value)});
  if (expr.kind == ExprKind::to_float) {
    // An integer that is converted fits 64 bits, so even an open end bounds it.
    const Range whole = range(expr.a());
    return spanning({static_cast<double>(whole.low), static_cast<double>(whole.high)});
  }
  if (expr.kind != ExprKind::float_call) return std::nullopt;

  const auto a = float_range(expr.a());
  const auto b = expr.operands.size() > 1 ? float_range(expr.b()) : a;
  if (!a || !b) return std::nullopt;
  const auto function = static_cast<FloatFunction>(expr.value);
  switch (function) {
    case FloatFunction::power:
      if (a->low < 0 || b->low != 0.5 || b->high != 0.5) return std::nullopt;
      break;
    case FloatFunction::divide:
      if (b->low <= 0 && b->high >= 0) return std::nullopt;
      break;
    case FloatFunction::add:
    case FloatFunction::multiply:
    case FloatFunction::min:
    case FloatFunction::max:
    case FloatFunction::round: break;
    default: return std::nullopt;
  }
  const auto at = describe(function).compute;
  return spanning(
      {at(a->low, b->low), at(a->low, b->high), at(a->high, b->low), at(a->high, b->high)});
}

}  // namespace refold::detail
