// Sums of products, while they are being worked on. Nothing here depends on ranges, and every
// coefficient is checked for overflow.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "symbolic/expr_table.h"

namespace refold::detail {

struct Polynomial {
  int64_t constant = 0;
  /// In the order of `ExprTable::before`, with no coefficient of zero.
  std::vector<Term> terms;

  bool is_constant() const { return terms.empty(); }
  bool is_zero() const { return terms.empty() && constant == 0; }
  bool leads_negative() const { return (terms.empty() ? constant : terms[0].coefficient) < 0; }
};

/// A polynomial as `scale * body + constant`. The body has coprime coefficients, the first of them
/// positive, so all the multiples and shifts of an expression share one.
struct Scaled {
  int64_t scale;
  ExprId body;
  int64_t constant;
};

struct Division {
  Polynomial quotient;
  Polynomial remainder;
};

/// A polynomial as `cofactor * factor + rest`, where `rest` is free of the factor.
struct Split {
  Polynomial cofactor;
  Polynomial rest;
};

/// The greatest common divisor of the coefficients and `other`, or 1 if that is 2^63.
int64_t common_divisor(const Polynomial& p, int64_t other = 0);
Polynomial operator*(Polynomial p, int64_t scale);
/// Divides the coefficients, which `divisor` must divide, and rounds the constant down.
Polynomial divide_coefficients(Polynomial p, int64_t divisor);

class Algebra {
 public:
  explicit Algebra(ExprTable& table) : table_(table) {}

  Polynomial expand(ExprId id) const;
  ExprId intern(const Polynomial& p) const;
  /// `p` must not be constant.
  Scaled scaled(Polynomial p) const;

  /// The factors of a term's expression. They may point into `term`.
  std::span<const Term> factors(const Term& term) const;
  /// Each factor of `p` once, the most deeply nested first.
  std::vector<ExprId> distinct_factors(const Polynomial& p) const;
  /// Whether each term has the factor. The constant is left out.
  bool divides_terms(ExprId factor, const Polynomial& p) const;

  /// `a + scale * b`.
  Polynomial add(const Polynomial& a, const Polynomial& b, int64_t scale = 1) const;
  Polynomial subtract(const Polynomial& a, const Polynomial& b) const { return add(a, b, -1); }
  Polynomial multiply(const Polynomial& a, const Polynomial& b) const;
  /// Long division: `a == quotient * b + remainder`. `b` must not be zero.
  Division divide(Polynomial a, const Polynomial& b) const;
  /// Takes out one power of `factor`.
  Split split(const Polynomial& p, ExprId factor) const;

  /// Puts `replace(factor)` for each factor.
  template <class Replace>
  Polynomial substitute(const Polynomial& p, const Replace& replace) const {
    Polynomial result{p.constant};
    for (const Term& term : p.terms) {
      Polynomial product{term.coefficient};
      for (const Term& factor : factors(term)) product = multiply(product, replace(factor.expr));
      result = add(result, product);
    }
    return result;
  }

 private:
  /// `coefficient` times the sorted `factors`, of which there may be none.
  Polynomial monomial(int64_t coefficient, std::span<const Term> factors) const;
  std::optional<Polynomial> divide_term(const Term& term, const Term& divisor) const;
  auto order() const {
    return [this](const Term& a, const Term& b) { return table_.before(a.expr, b.expr); };
  }

  ExprTable& table_;
};

}  // namespace refold::detail
