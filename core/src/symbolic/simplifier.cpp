// The rewrites. Each is marked with its name and its identity, which holds for all integers,
// negative ones included, unless a condition follows it.
#include "symbolic/simplifier.h"

#include <limits>
#include <numeric>
#include <utility>

#include "symbolic/evaluate.h"

namespace refold::detail {

ExprId Simplifier::simplify(ExprId id) {
  if (table_[id].symbol_bits == 0) return id;
  if (const auto found = simplified_.find(id); found != simplified_.end()) return found->second;
  // One rewrite can expose another, but seldom twice.
  constexpr int max_rounds = 4;
  ExprId result = id;
  for (int round = 0; round < max_rounds; ++round) {
    const ExprId next = rebuild(table_[result]);
    if (std::exchange(result, next) == next) break;
  }
  simplified_.emplace(id, result);
  simplified_.emplace(result, result);
  return result;
}

ExprId Simplifier::rebuild(const Expr& expr) {
  if (expr.kind == ExprKind::symbol) {
    const auto replacement = facts_.symbol(expr.value).replacement;
    return replacement ? simplify(*replacement) : algebra_.intern(factor(expr.id));
  }
  if (expr.operands.empty()) return expr.id;
  if (expr.kind == ExprKind::sum || expr.kind == ExprKind::product) {
    return algebra_.intern(apply_facts(algebra_.substitute(
        algebra_.expand(expr.id), [&](ExprId part) { return algebra_.expand(simplify(part)); })));
  }
  std::vector<Term> operands;
  operands.reserve(expr.operands.size());
  for (const Term& operand : expr.operands) operands.push_back({simplify(operand.expr)});
  const ExprId a = operands[0].expr;
  switch (expr.kind) {
    case ExprKind::floor_div:
      return algebra_.intern(floor_div(algebra_.expand(a), algebra_.expand(operands[1].expr)));
    case ExprKind::min:
    case ExprKind::max: return algebra_.intern(extremum(expr.kind, operands));
    case ExprKind::at_most:
    case ExprKind::equal: return compare(expr.kind, algebra_.expand(a), Wide{expr.value});
    case ExprKind::negation: return negate(a);
    case ExprKind::conjunction: return conjoin(operands);
    default: return apply(expr.kind, expr.value, operands);
  }
}

Polynomial Simplifier::factor(ExprId id) {
  // only-value: x == k, if the range of x is [k, k]
  const Range range = bounds_.range(id);
  return range.is_point() ? Polynomial{checked(range.low)} : Polynomial{0, {{id}}};
}

Polynomial Simplifier::apply_facts(Polynomial p) {
  if (p.is_constant() || facts_.ranges.empty()) return p;
  for (const ExprId id : facts_.exact) {
    const Expr& division = table_[id];
    const auto shares_symbol = [&](const Term& term) {
      return (table_[term.expr].symbol_bits & division.symbol_bits) != 0;
    };
    if (std::none_of(p.terms.begin(), p.terms.end(), shares_symbol)) continue;
    // undo-division: b * (a // b) == a, if b divides a
    const Polynomial divisor = algebra_.expand(division.b());
    const Polynomial cofactor = algebra_.split(p, id).cofactor;
    Polynomial times = algebra_.divide(cofactor, divisor).quotient;
    if (divisor.is_constant() && cofactor.constant % divisor.constant != 0) times.constant = 0;
    if (times.is_zero()) continue;
    const Polynomial zero = algebra_.subtract(algebra_.expand(division.a()),
                                              algebra_.multiply(divisor, algebra_.expand(id)));
    p = algebra_.add(p, algebra_.multiply(times, zero));
  }
  if (p.is_constant()) return p;
  const Scaled parts = algebra_.scaled(p);
  const auto known = facts_.ranges.find(parts.body);
  if (known == facts_.ranges.end() || !known->second.is_point()) return p;
  return {checked(known->second.low * parts.scale + parts.constant)};
}

Polynomial Simplifier::floor_div(const Polynomial& a, const Polynomial& b) {
  if (b.is_zero()) throw ShapeError("arithmetic on sizes divides by zero");
  if (a.is_constant() && b.is_constant()) return {checked(divide_down(a.constant, b.constant))};
  // positive-divisor: a // b == -a // -b
  if (b.leads_negative() && (b.is_constant() || bounds_.range(b).low < 0)) {
    return floor_div(a * -1, b * -1);
  }
  // common-divisor: (g*a + k) // (g*b) == (a + k // g) // b, if g > 0 and either b > 0 or g | k
  int64_t common = common_divisor(a, common_divisor(b, b.constant));
  if (!b.is_constant()) common = std::gcd(common, a.constant % common);
  if (common > 1) return floor_div(divide_coefficients(a, common), divide_coefficients(b, common));
  return apply_facts(b.is_constant() ? divide_by_constant(a, b.constant)
                                     : divide_by_expression(a, b));
}

Polynomial Simplifier::divide_by_constant(const Polynomial& a, int64_t divisor) {
  // whole-part: (q*c + r) // c == q + r // c
  const auto [whole, rest] = algebra_.divide(a, {divisor});
  if (rest.is_constant()) return whole;
  if (!whole.is_zero()) return algebra_.add(whole, floor_div(rest, {divisor}));

  for (const Term& term : a.terms) {
    const Expr& inner = table_[term.expr];
    if (inner.kind != ExprKind::floor_div || term.coefficient != 1) continue;
    if (table_[inner.b()].kind != ExprKind::integer && a.terms.size() + (a.constant != 0) > 1) {
      continue;
    }
    // nested-division: (x // b + y) // c == (x + b*y) // (b*c), if c > 0
    const auto merged = attempt([&] {
      const Polynomial b = algebra_.expand(inner.b());
      const Polynomial y = algebra_.subtract(a, algebra_.expand(inner.id));
      return floor_div(algebra_.add(algebra_.expand(inner.a()), algebra_.multiply(b, y)),
                       b * divisor);
    });
    if (merged) return *merged;
  }

  // positive-numerator: x // c == -((c - 1 - x) // c), if c > 0
  // The flipped numerator is not simplified again, since that could flip it back.
  if (a.leads_negative()) {
    return opaque_division(algebra_.subtract({divisor - 1}, a), {divisor}) * -1;
  }
  return opaque_division(a, {divisor});
}

Polynomial Simplifier::divide_by_expression(const Polynomial& a, const Polynomial& b) {
  // whole-part: (q*b + r) // b == q + r // b
  if (const auto parts = attempt([&] { return algebra_.divide(a, b); })) {
    if (parts->remainder.is_zero()) return parts->quotient;
    if (parts->remainder.terms.size() < a.terms.size()) {
      return algebra_.add(parts->quotient, floor_div(parts->remainder, b));
    }
  }
  // common-factor: (f*a) // (f*b) == a // b
  if (a.constant == 0 && b.constant == 0) {
    for (const Term& shared : algebra_.factors(b.terms[0])) {
      if (algebra_.divides_terms(shared.expr, a) && algebra_.divides_terms(shared.expr, b)) {
        return floor_div(algebra_.split(a, shared.expr).cofactor,
                         algebra_.split(b, shared.expr).cofactor);
      }
    }
  }
  // proper-fraction: a // b == 0, if 0 <= a < b
  if (bounds_.range(a).low >= 0 &&
      attempt([&] { return bounds_.range(algebra_.subtract(b, a)).low > 0; }).value_or(false)) {
    return {};
  }
  // nested-division: (x // c) // b == x // (c*b), if b > 0
  const Expr& inner = table_[algebra_.intern(a)];
  if (inner.kind == ExprKind::floor_div && bounds_.range(b).low > 0) {
    return floor_div(algebra_.expand(inner.a()), algebra_.multiply(algebra_.expand(inner.b()), b));
  }
  return opaque_division(a, b);
}

Polynomial Simplifier::opaque_division(const Polynomial& a, const Polynomial& b) {
  if (b.is_constant()) {
    // Taking the largest divisor makes the form independent of the order of the guards.
    const Expr* best = nullptr;
    for (const ExprId id : facts_.exact) {
      const Expr& known = table_[id];
      const Expr& divisor = table_[known.b()];
      if (divisor.kind == ExprKind::integer && divisor.value % b.constant == 0 &&
          (best == nullptr || divisor.value > table_[best->b()].value) &&
          algebra_.expand(known.a()).terms == a.terms) {
        best = &known;
      }
    }
    // known-multiple: (x + k) // c == (d // c) * (x // d) + k // c, if c | d and d | x
    if (best != nullptr) {
      const Wide k = Wide{a.constant} - algebra_.expand(best->a()).constant;
      return algebra_.add({checked(divide_down(k, b.constant))}, factor(best->id),
                          table_[best->b()].value / b.constant);
    }
  }
  return factor(
      table_.intern(ExprKind::floor_div, 0, {{algebra_.intern(a)}, {algebra_.intern(b)}}));
}

bool Simplifier::never_exceeds(ExprId a, ExprId b) {
  const auto proof =
      attempt([&] { return compare(ExprKind::at_most, algebra_.expand(a), algebra_.expand(b)); });
  return proof == table_.truth(true);
}

ExprId Simplifier::intern_sorted(ExprKind kind, std::vector<Term> operands) {
  std::sort(operands.begin(), operands.end(),
            [&](const Term& a, const Term& b) { return table_.before(a.expr, b.expr); });
  operands.erase(std::unique(operands.begin(), operands.end()), operands.end());
  return operands.size() == 1 ? operands[0].expr : table_.intern(kind, 0, operands);
}

Polynomial Simplifier::extremum(ExprKind kind, std::span<const Term> operands) {
  const auto beats = [&](ExprId a, ExprId b) {
    return kind == ExprKind::min ? never_exceeds(a, b) : never_exceeds(b, a);
  };
  // flatten: min(min(a, b), c) == min(a, b, c)
  // dominated: min(a, b) == a, if a <= b
  std::vector<Term> kept;
  for (const Term& operand : operands) {
    const Expr& expr = table_[operand.expr];
    std::vector<Term> entering;
    for (const Term& part : expr.kind == kind ? expr.operands : std::span(&operand, 1)) {
      const auto wins = [&](const Term& rival) { return beats(rival.expr, part.expr); };
      if (std::none_of(kept.begin(), kept.end(), wins)) entering.push_back(part);
    }
    for (const Term& part : entering) {
      std::erase_if(kept, [&](const Term& rival) { return beats(part.expr, rival.expr); });
    }
    kept.insert(kept.end(), entering.begin(), entering.end());
  }
  const ExprId result = intern_sorted(kind, std::move(kept));
  return table_[result].kind == kind ? factor(result) : algebra_.expand(result);
}

ExprId Simplifier::compare(ExprKind kind, Polynomial a, Polynomial b) {
  // fits: a size is a 64-bit integer, which settles the bounds that stand for "to the end"
  using Limits = std::numeric_limits<int64_t>;
  if (kind == ExprKind::at_most && ((b.is_constant() && b.constant == Limits::max()) ||
                                    (a.is_constant() && a.constant == Limits::min()))) {
    return table_.truth(true);
  }
  const Wide bound = Wide{std::exchange(b.constant, 0)} - std::exchange(a.constant, 0);
  return compare(kind, add(a, b, -1), bound);
}

ExprId Simplifier::compare(ExprKind kind, Polynomial p, Wide bound) {
  const bool equality = kind == ExprKind::equal;
  bound -= std::exchange(p.constant, 0);
  if (p.is_constant()) return table_.truth(equality ? bound == 0 : bound >= 0);

  // lowest-terms: g*x <= k is x <= k // g for g > 0, and is not x <= ceil(k / g) - 1 for g < 0
  const Scaled parts = algebra_.scaled(std::move(p));
  if (equality && bound % parts.scale != 0) return table_.truth(false);
  const bool negated = !equality && parts.scale < 0;
  bound = negated ? divide_up(bound, parts.scale) - 1 : divide_down(bound, parts.scale);
  const auto signed_as_asked = [&](ExprId id) { return negated ? negate(id) : id; };

  const Polynomial body = algebra_.expand(parts.body);
  const Range range = bounds_.range(body);
  const bool below = range.has_low() && bound < range.low;
  const bool reaches_top = range.has_high() && bound >= range.high;
  if (equality ? !range.contains(bound) : below) return table_.truth(negated);
  if (equality ? range.is_point() : reaches_top) return table_.truth(!negated);

  // cancel-factor: f*x == 0 is x == 0 for f != 0; f*x <= 0 and f*x < 0 likewise for f > 0
  if ((bound == 0 || (!equality && bound == -1)) && algebra_.factors(body.terms[0]).size() > 1) {
    for (const Term& shared : algebra_.factors(body.terms[0])) {
      const Range sign = bounds_.range(shared.expr);
      if ((sign.low > 0 || (equality && sign.high < 0)) &&
          algebra_.divides_terms(shared.expr, body)) {
        return signed_as_asked(
            compare(kind, apply_facts(algebra_.split(body, shared.expr).cofactor), bound));
      }
    }
  }
  return signed_as_asked(with_known_truth(table_.intern(kind, checked(bound), {{parts.body}})));
}

ExprId Simplifier::with_known_truth(ExprId condition) {
  const auto found = facts_.truths.find(condition);
  return found == facts_.truths.end() ? condition : table_.truth(found->second);
}

ExprId Simplifier::negate(ExprId condition) {
  const Expr& expr = table_[condition];
  if (expr.kind == ExprKind::truth) return table_.truth(expr.value == 0);
  // double-negation: not not a == a
  if (expr.kind == ExprKind::negation) return expr.a();
  return table_.intern(ExprKind::negation, 0, {{condition}});
}

ExprId Simplifier::conjoin(std::span<const Term> conditions) {
  std::vector<Term> kept;
  for (const Term& condition : conditions) {
    const Expr& expr = table_[condition.expr];
    if (expr.kind == ExprKind::conjunction) {
      kept.insert(kept.end(), expr.operands.begin(), expr.operands.end());
    } else if (expr.kind != ExprKind::truth) {
      kept.push_back(condition);
    } else if (expr.value == 0) {
      return expr.id;
    }
  }
  if (kept.empty()) return table_.truth(true);
  // contradiction: (a and not a) == False
  for (const Term& condition : kept) {
    const Expr& expr = table_[condition.expr];
    if (expr.kind == ExprKind::negation &&
        std::find(kept.begin(), kept.end(), Term{expr.a()}) != kept.end()) {
      return table_.truth(false);
    }
  }
  return with_known_truth(intern_sorted(ExprKind::conjunction, std::move(kept)));
}

ExprId Simplifier::apply(ExprKind kind, int64_t value, std::span<const Term> operands) {
  const Expr& first = table_[operands[0].expr];
  // zero-or-one: int(x == 1) == x, if 0 <= x <= 1
  if (kind == ExprKind::indicator && first.kind == ExprKind::equal && first.value == 1 &&
      bounds_.range(first.a()) == Range(0, 1)) {
    return first.a();
  }
  const Expr& last = table_[operands.back().expr];
  // repeated-product: a ** n == a * ... * a, if n >= 0
  if (kind == ExprKind::power && first.symbol_bits != 0 && last.kind == ExprKind::integer &&
      last.value >= 0) {
    Polynomial result{1};
    Polynomial square = algebra_.expand(first.id);
    for (int64_t exponent = last.value; exponent != 0; exponent >>= 1) {
      if ((exponent & 1) != 0) result = multiply(result, square);
      if (exponent > 1) square = multiply(square, square);
    }
    return algebra_.intern(result);
  }
  const ExprId id = table_.intern(kind, value, operands);
  if (table_[id].symbol_bits == 0) return fold_constant(id);
  if (is_integer(kind)) return algebra_.intern(factor(id));
  return is_float(kind) ? id : with_known_truth(id);
}

ExprId Simplifier::fold_constant(ExprId id) {
  const ExprKind kind = table_[id].kind;
  const Evaluator evaluator{table_};
  if (is_float(kind)) {
    if (const auto value = evaluator.floating(id)) return table_.floating(*value);
  } else if (const auto value = evaluator.integer(id)) {
    return is_integer(kind) ? table_.integer(*value) : table_.truth(*value != 0);
  }
  throw ShapeError("arithmetic on sizes overflows, divides by zero or leaves a function's domain");
}

}  // namespace refold::detail
