// The reasoning of one environment: it turns conditions that are assumed into facts.
#pragma once

#include <vector>

#include "symbolic/simplifier.h"

namespace refold::detail {

/// Its state is a function of the declarations and of the assumptions in their order, so that
/// anything can be undone exactly by starting again.
class Solver {
 public:
  explicit Solver(ExprTable& table) : table_(table), algebra_(table), simplifier_(table, facts_) {}
  Solver(const Solver&) = delete;
  Solver& operator=(const Solver&) = delete;

  /// Adds the next symbol.
  void declare(Range range, bool depends_on_data);
  /// Takes the condition to hold. If this throws, `restart`.
  void assume(ExprId condition);
  /// Forgets all assumptions, and the symbols from `symbol_count` on.
  void restart(size_t symbol_count);

  ExprId simplify(ExprId id) { return nothing_to_apply_ ? id : simplifier_.simplify(id); }
  bool has_nothing_to_apply() const { return nothing_to_apply_; }
  bool depends_on_data(ExprId id) const;

  const Facts& facts() const { return facts_; }
  const Algebra& algebra() const { return algebra_; }
  Simplifier& simplifier() { return simplifier_; }
  ExprTable& table() const { return table_; }

 private:
  void learn(ExprId condition, bool holds);
  void narrow(const Polynomial& p, Range range);
  void narrow_body(ExprId body, Range range);
  void exclude(ExprId body, int64_t value);
  void note_exact_divisions(ExprId body, int64_t value);
  void solve(ExprId body, int64_t value);
  void replace(size_t symbol, const Polynomial& value);
  void changed(ExprId about);

  ExprTable& table_;
  Algebra algebra_;
  Facts facts_;
  Simplifier simplifier_;
  /// The assumptions that later ones may let us restate, each as it was last learnt.
  std::vector<ExprId> assumed_;
  uint64_t changed_symbols_ = 0;
  uint64_t data_symbols_ = 0;
  bool nothing_to_apply_ = true;
};

}  // namespace refold::detail
