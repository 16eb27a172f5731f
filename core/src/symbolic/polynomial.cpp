// Arithmetic on sums of products.
#include "symbolic/polynomial.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include "symbolic/range.h"

namespace refold::detail {

int64_t common_divisor(const Polynomial& p, int64_t other) {
  const auto magnitude = [](Wide value) {
    return static_cast<uint64_t>(value < 0 ? -value : value);
  };
  uint64_t divisor = magnitude(other);
  for (const Term& term : p.terms) divisor = std::gcd(divisor, magnitude(term.coefficient));
  return fits_int64(divisor) ? static_cast<int64_t>(divisor) : 1;
}

Polynomial operator*(Polynomial p, int64_t scale) {
  if (scale == 0) return {};
  p.constant = checked(Wide{p.constant} * scale);
  for (Term& term : p.terms) term.coefficient = checked(Wide{term.coefficient} * scale);
  return p;
}

Polynomial divide_coefficients(Polynomial p, int64_t divisor) {
  if (divisor == 1) return p;
  p.constant = checked(divide_down(p.constant, divisor));
  for (Term& term : p.terms) term.coefficient = checked(Wide{term.coefficient} / divisor);
  return p;
}

Polynomial Algebra::expand(ExprId id) const {
  const Expr& expr = table_[id];
  if (expr.kind != ExprKind::integer && expr.kind != ExprKind::sum) return {0, {{id}}};
  return {expr.value, {expr.operands.begin(), expr.operands.end()}};
}

ExprId Algebra::intern(const Polynomial& p) const {
  if (p.is_constant()) return table_.integer(p.constant);
  if (p.constant == 0 && p.terms.size() == 1 && p.terms[0].coefficient == 1) return p.terms[0].expr;
  return table_.intern(ExprKind::sum, p.constant, p.terms);
}

Scaled Algebra::scaled(Polynomial p) const {
  const int64_t constant = std::exchange(p.constant, 0);
  const int64_t scale = p.terms.size() == 1 ? p.terms[0].coefficient
                                            : common_divisor(p) * (p.leads_negative() ? -1 : 1);
  return {scale, intern(divide_coefficients(std::move(p), scale)), constant};
}

std::span<const Term> Algebra::factors(const Term& term) const {
  const Expr& expr = table_[term.expr];
  return expr.kind == ExprKind::product ? expr.operands : std::span(&term, 1);
}

std::vector<ExprId> Algebra::distinct_factors(const Polynomial& p) const {
  std::vector<ExprId> found;
  for (const Term& term : p.terms) {
    for (const Term& factor : factors(term)) found.push_back(factor.expr);
  }
  std::sort(found.begin(), found.end(), [&](ExprId a, ExprId b) {
    if (table_[a].depth != table_[b].depth) return table_[a].depth > table_[b].depth;
    return table_.before(b, a);
  });
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

bool Algebra::divides_terms(ExprId factor, const Polynomial& p) const {
  return std::all_of(p.terms.begin(), p.terms.end(), [&](const Term& term) {
    const auto all = factors(term);
    return std::any_of(all.begin(), all.end(), [&](const Term& one) { return one.expr == factor; });
  });
}

Polynomial Algebra::add(const Polynomial& a, const Polynomial& b, int64_t scale) const {
  Polynomial sum{checked(a.constant + Wide{b.constant} * scale)};
  sum.terms.reserve(a.terms.size() + b.terms.size());
  auto left = a.terms.begin();
  for (const Term& right : b.terms) {
    while (left != a.terms.end() && table_.before(left->expr, right.expr)) {
      sum.terms.push_back(*left++);
    }
    Wide coefficient = Wide{right.coefficient} * scale;
    if (left != a.terms.end() && left->expr == right.expr) coefficient += (left++)->coefficient;
    if (coefficient != 0) sum.terms.push_back({right.expr, checked(coefficient)});
  }
  sum.terms.insert(sum.terms.end(), left, a.terms.end());
  if (sum.terms.size() > ExprTable::max_weight) throw_expression_too_large();
  return sum;
}

Polynomial Algebra::monomial(int64_t coefficient, std::span<const Term> factors) const {
  if (factors.empty()) return {coefficient};
  const ExprId expr =
      factors.size() == 1 ? factors[0].expr : table_.intern(ExprKind::product, 0, factors);
  return {0, {{expr, coefficient}}};
}

Polynomial Algebra::multiply(const Polynomial& a, const Polynomial& b) const {
  if (a.is_constant()) return b * a.constant;
  if (b.is_constant()) return a * b.constant;
  const auto weight = [&](const Polynomial& p) {
    size_t total = 0;
    for (const Term& term : p.terms) total += table_[term.expr].weight;
    return total;
  };
  // Refused before anything is interned. The margin is for terms that would merge.
  if (weight(a) * b.terms.size() + weight(b) * a.terms.size() > 4 * ExprTable::max_weight) {
    throw_expression_too_large();
  }
  Polynomial product = b * a.constant;
  std::vector<Term> merged;
  for (const Term& left : a.terms) {
    // Multiplying by one term keeps the order of the others.
    Polynomial row;
    for (const Term& right : b.terms) {
      const auto x = factors(left);
      const auto y = factors(right);
      merged.clear();
      std::merge(x.begin(), x.end(), y.begin(), y.end(), std::back_inserter(merged), order());
      for (Term& factor : merged) factor.coefficient = 1;
      row.terms.push_back({table_.intern(ExprKind::product, 0, merged), right.coefficient});
    }
    if (b.constant != 0) row.terms.push_back({left.expr, b.constant});
    product = add(product, row, left.coefficient);
  }
  return product;
}

std::optional<Polynomial> Algebra::divide_term(const Term& term, const Term& divisor) const {
  if (Wide{term.coefficient} % divisor.coefficient != 0) return std::nullopt;
  const auto x = factors(term);
  const auto y = factors(divisor);
  std::vector<Term> left;
  std::set_difference(x.begin(), x.end(), y.begin(), y.end(), std::back_inserter(left), order());
  if (left.size() + y.size() != x.size()) return std::nullopt;
  return monomial(checked(Wide{term.coefficient} / divisor.coefficient), left);
}

Division Algebra::divide(Polynomial a, const Polynomial& b) const {
  Division result;
  if (b.is_constant()) {
    const int64_t whole = checked(divide_down(a.constant, b.constant));
    result = {{whole}, {checked(a.constant - Wide{whole} * b.constant)}};
    for (const Term& term : a.terms) {
      if (Wide{term.coefficient} % b.constant == 0) {
        result.quotient.terms.push_back({term.expr, checked(Wide{term.coefficient} / b.constant)});
      } else {
        result.remainder.terms.push_back(term);
      }
    }
    return result;
  }
  // A quotient that needs more steps is no simplification.
  constexpr size_t spare_steps = 16;
  for (size_t steps = 2 * a.terms.size() + spare_steps; steps > 0 && !a.is_constant(); --steps) {
    if (const auto step = divide_term(a.terms[0], b.terms[0])) {
      result.quotient = add(result.quotient, *step);
      a = subtract(a, multiply(*step, b));
    } else {
      result.remainder.terms.push_back(a.terms[0]);
      a.terms.erase(a.terms.begin());
    }
  }
  result.remainder = add(result.remainder, a);
  return result;
}

Split Algebra::split(const Polynomial& p, ExprId factor) const {
  Split result{{}, {p.constant}};
  for (const Term& term : p.terms) {
    if (const auto quotient = divide_term(term, {factor})) {
      result.cofactor = add(result.cofactor, *quotient);
    } else {
      result.rest.terms.push_back(term);
    }
  }
  return result;
}

}  // namespace refold::detail
