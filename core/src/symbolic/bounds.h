// Bounds the value of an integer expression, from the facts.
#pragma once

#include "symbolic/facts.h"
#include "symbolic/polynomial.h"

namespace refold::detail {

class Bounds {
 public:
  Bounds(ExprTable& table, const Facts& facts) : table_(table), algebra_(table), facts_(facts) {}

  /// From the expression's structure and the facts about its parts.
  Range range(ExprId id);
  /// As above, and also through the facts that relate its terms to others.
  Range range(const Polynomial& p);

  /// Must be called when the facts change.
  void forget() {
    ranges_.clear();
    related_ranges_.clear();
  }

 private:
  Range compute(const Expr& expr);
  Range through_relations(ExprId body);
  Range with_fact(ExprId body, Range range) const;
  Range term_by_term(const Polynomial& p);
  Range shifted(const Polynomial& p);
  Range without_relaxing(const Polynomial& p);
  Range from_below(const Polynomial& p, int steps);
  std::optional<Range> relax(const Polynomial& p, const Expr& factor, int steps);
  Range floor_of(ExprId real);

  struct FloatRange {
    double low;
    double high;
  };
  std::optional<FloatRange> float_range(ExprId id);

  ExprTable& table_;
  Algebra algebra_;
  const Facts& facts_;
  tsl::robin_map<ExprId, Range> ranges_;
  tsl::robin_map<ExprId, Range> related_ranges_;
};

}  // namespace refold::detail
