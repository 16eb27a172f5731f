// Builds expressions in normal form, as short as the facts allow.
#pragma once

#include <vector>

#include "symbolic/bounds.h"

namespace refold::detail {

/// Operands must be simplified already, and results are. A result has the value of the operation
/// wherever that is defined, so it may be defined where the operation divides by zero.
class Simplifier {
 public:
  Simplifier(ExprTable& table, const Facts& facts)
      : table_(table), algebra_(table), facts_(facts), bounds_(table, facts) {}

  /// Rebuilds any expression under the present facts.
  ExprId simplify(ExprId id);

  Polynomial add(const Polynomial& a, const Polynomial& b, int64_t scale = 1) {
    return apply_facts(algebra_.add(a, b, scale));
  }
  Polynomial multiply(const Polynomial& a, const Polynomial& b) {
    return apply_facts(algebra_.multiply(a, b));
  }
  Polynomial floor_div(const Polynomial& a, const Polynomial& b);
  Polynomial mod(const Polynomial& a, const Polynomial& b) {
    return add(a, algebra_.multiply(b, floor_div(a, b)), -1);
  }
  /// `kind` is `min` or `max`.
  Polynomial extremum(ExprKind kind, std::span<const Term> operands);

  /// `kind` is `at_most` or `equal`.
  ExprId compare(ExprKind kind, Polynomial a, Polynomial b);
  /// As above, between `p` and a bound.
  ExprId compare(ExprKind kind, Polynomial p, Wide bound);
  ExprId negate(ExprId condition);
  ExprId conjoin(std::span<const Term> conditions);

  /// Any other node: a power, a bitwise operation, an indicator, or one that involves floats.
  ExprId apply(ExprKind kind, int64_t value, std::span<const Term> operands);

  Bounds& bounds() { return bounds_; }
  /// Must be called when the facts change.
  void forget() {
    simplified_.clear();
    bounds_.forget();
  }

 private:
  ExprId rebuild(const Expr& expr);
  Polynomial apply_facts(Polynomial p);
  Polynomial factor(ExprId id);
  Polynomial divide_by_constant(const Polynomial& a, int64_t divisor);
  Polynomial divide_by_expression(const Polynomial& a, const Polynomial& b);
  Polynomial opaque_division(const Polynomial& a, const Polynomial& b);
  bool never_exceeds(ExprId a, ExprId b);
  ExprId with_known_truth(ExprId condition);
  ExprId fold_constant(ExprId id);
  ExprId intern_sorted(ExprKind kind, std::vector<Term> operands);

  ExprTable& table_;
  Algebra algebra_;
  const Facts& facts_;
  Bounds bounds_;
  tsl::robin_map<ExprId, ExprId> simplified_;
};

}  // namespace refold::detail
