// Learning from a guard. A comparison narrows the range of its body, an equality replaces a symbol
// where one can be solved for, and then the earlier guards about the same symbols are restated,
// since each may now say more.
#include "symbolic/solver.h"

#include <limits>
#include <utility>

namespace refold::detail {

void Solver::declare(Range range, bool depends_on_data) {
  if (depends_on_data) data_symbols_ |= symbol_bit(facts_.symbols.size());
  if (range.is_point()) nothing_to_apply_ = false;
  facts_.symbols.push_back({.declared = range, .depends_on_data = depends_on_data});
}

void Solver::restart(size_t symbol_count) {
  const Facts old = std::exchange(facts_, {});
  assumed_.clear();
  changed_symbols_ = data_symbols_ = 0;
  nothing_to_apply_ = true;
  simplifier_.forget();
  for (const SymbolFacts& symbol : std::span(old.symbols).first(symbol_count)) {
    declare(symbol.declared, symbol.depends_on_data);
  }
}

bool Solver::depends_on_data(ExprId id) const {
  return (table_[id].symbol_bits & data_symbols_) != 0 && table_.any_symbol(id, [&](size_t symbol) {
    return facts_.symbol(symbol).depends_on_data;
  });
}

void Solver::assume(ExprId condition) {
  nothing_to_apply_ = false;
  // Stopping early loses only knowledge.
  constexpr int max_rounds = 8;
  const size_t first_new = assumed_.size();
  assumed_.push_back(simplify(condition));
  learn(assumed_.back(), true);
  for (int round = 0; round < max_rounds && changed_symbols_ != 0; ++round) {
    const uint64_t stale = std::exchange(changed_symbols_, 0);
    for (size_t i = 0, count = assumed_.size(); i < count; ++i) {
      if ((table_[assumed_[i]].symbol_bits & stale) == 0) continue;
      const auto restated = attempt([&] { return simplify(assumed_[i]); });
      if (!restated || table_[*restated].kind == ExprKind::truth || restated == assumed_[i])
        continue;
      assumed_[i] = *restated;
      learn(*restated, true);
    }
  }
  changed_symbols_ = 0;
  // A bound on a lone symbol is all in its range, which a replacement carries over.
  const auto is_in_range = [&](ExprId id) {
    const Expr* expr = &table_[id];
    if (expr->kind == ExprKind::negation) expr = &table_[expr->a()];
    return expr->kind == ExprKind::at_most && table_[expr->a()].is_symbol();
  };
  assumed_.erase(std::remove_if(assumed_.begin() + first_new, assumed_.end(), is_in_range),
                 assumed_.end());
}

void Solver::changed(ExprId about) {
  changed_symbols_ |= table_[about].symbol_bits;
  simplifier_.forget();
}

void Solver::learn(ExprId condition, bool holds) {
  const Expr& expr = table_[condition];
  if (expr.kind == ExprKind::truth) return;
  if (expr.kind == ExprKind::negation) {
    learn(expr.a(), !holds);
  } else if (expr.kind == ExprKind::at_most) {
    narrow_body(expr.a(),
                holds ? Range::at_most(expr.value) : Range::at_least(Wide{expr.value} + 1));
  } else if (expr.kind == ExprKind::equal && holds) {
    narrow_body(expr.a(), Range::point(expr.value));
  } else if (expr.kind == ExprKind::conjunction && holds) {
    for (const Term& part : expr.operands) {
      // One part may have replaced a symbol of the next.
      assumed_.push_back(simplify(part.expr));
      learn(assumed_.back(), true);
    }
  } else {
    facts_.truths.emplace(condition, holds);
    changed(condition);
    if (expr.kind == ExprKind::equal) exclude(expr.a(), expr.value);
  }
}

void Solver::exclude(ExprId body, int64_t value) {
  const Range range = simplifier_.bounds().range(body);
  if (range.low == value) narrow_body(body, Range::at_least(Wide{value} + 1));
  if (range.high == value) narrow_body(body, Range::at_most(Wide{value} - 1));
}

void Solver::narrow(const Polynomial& p, Range range) {
  if (p.is_constant()) return;
  const Scaled parts = algebra_.scaled(p);
  narrow_body(parts.body, unscale(range + -Range::point(parts.constant), parts.scale));
}

void Solver::narrow_body(ExprId body, Range range) {
  const Range before = simplifier_.bounds().range(body);
  range = intersect(range, before);
  const auto is_excluded = [&](Wide value) {
    return !facts_.truths.empty() && fits_int64(value) &&
           facts_.truths.contains(table_.intern(ExprKind::equal, checked(value), {{body}}));
  };
  while (is_excluded(range.low)) ++range.low;
  while (is_excluded(range.high)) --range.high;
  // An empty range means that the program's asserts cannot all pass, and there is nothing to learn.
  if (range.is_empty() || range == before) return;

  const Expr& expr = table_[body];
  if (expr.kind == ExprKind::symbol) {
    facts_.symbols[expr.value].range = range;
  } else if (facts_.ranges.insert_or_assign(body, range).second && expr.kind == ExprKind::sum) {
    facts_.related.push_back(body);
  }
  changed(body);

  if (expr.kind == ExprKind::floor_div && table_[expr.b()].kind == ExprKind::integer) {
    const int64_t divisor = table_[expr.b()].value;
    narrow(algebra_.expand(expr.a()), range * Range::point(divisor) + Range(0, divisor - 1));
  } else if (expr.kind == ExprKind::min || expr.kind == ExprKind::max) {
    const Range each =
        expr.kind == ExprKind::min ? Range::at_least(range.low) : Range::at_most(range.high);
    for (const Term& operand : expr.operands) narrow(algebra_.expand(operand.expr), each);
  } else if (expr.kind == ExprKind::sum && range.is_point()) {
    note_exact_divisions(body, checked(range.low));
    solve(body, checked(range.low));
  }
}

void Solver::note_exact_divisions(ExprId body, int64_t value) {
  for (const ExprId id : algebra_.distinct_factors(algebra_.expand(body))) {
    const Expr& division = table_[id];
    if (division.kind != ExprKind::floor_div) continue;
    const auto is_remainder = attempt([&] {
      const Scaled remainder = algebra_.scaled(
          algebra_.subtract(algebra_.expand(division.a()),
                            algebra_.multiply(algebra_.expand(division.b()), algebra_.expand(id))));
      return remainder.body == body && Wide{remainder.scale} * value + remainder.constant == 0;
    });
    if (is_remainder.value_or(false)) facts_.exact.push_back(id);
  }
  changed(body);
}

void Solver::solve(ExprId body, int64_t value) {
  if (table_.any_symbol(body,
                        [&](size_t i) { return facts_.symbols[i].replacement.has_value(); })) {
    return;  // It will be restated, and solved then.
  }
  // Only the newest symbol that depends on data may go, so that no value comes to depend on data
  // that is computed after it, and no input on any.
  std::optional<size_t> newest_data;
  table_.any_symbol(body, [&](size_t i) {
    if (facts_.symbols[i].depends_on_data) newest_data = std::max(i, newest_data.value_or(0));
    return false;
  });
  const Polynomial p = algebra_.expand(body);
  const Term* best = nullptr;
  bool best_is_total = false;
  for (const Term& term : p.terms) {
    const Expr& expr = table_[term.expr];
    if (expr.kind != ExprKind::symbol || (term.coefficient != 1 && term.coefficient != -1))
      continue;
    const auto symbol = static_cast<size_t>(expr.value);
    if (newest_data && symbol != *newest_data) continue;
    bool appears_again = false;
    bool is_total = true;
    for (const Term& other : p.terms) {
      if (&other == &term) continue;
      appears_again |= table_.any_symbol(other.expr, [&](size_t i) { return i == symbol; });
      is_total &= (other.coefficient < 0) != (term.coefficient < 0);
    }
    // Prefer `total = a + b` to `a = total - b`, and then the newest symbol.
    if (!appears_again && (is_total || !best_is_total)) {
      best = &term;
      best_is_total = is_total;
    }
  }
  if (best == nullptr) return;
  const Polynomial others = algebra_.subtract(p, {0, {*best}});
  replace(table_[best->expr].value, algebra_.subtract({value}, others) * best->coefficient);
}

void Solver::replace(size_t symbol, const Polynomial& value) {
  const ExprId replacement = algebra_.intern(value);
  const Range range = facts_.symbols[symbol].range;
  facts_.symbols[symbol].replacement = replacement;
  changed_symbols_ |= symbol_bit(symbol);
  changed(replacement);
  for (SymbolFacts& other : facts_.symbols) {
    if (other.replacement && (table_[*other.replacement].symbol_bits & symbol_bit(symbol)) != 0) {
      other.replacement = simplify(*other.replacement);
    }
  }
  const auto carry_over = [&](const Polynomial& p, Wide bound) {
    assumed_.push_back(simplify(simplifier_.compare(ExprKind::at_most, p, bound)));
    learn(assumed_.back(), true);
  };
  // Ends at the limits of `int64_t`, or one short as PyTorch writes them, stand for "unbounded".
  constexpr int64_t unbounded = std::numeric_limits<int64_t>::max() - 1;
  if (range.low > -unbounded) carry_over(value * -1, -range.low);
  if (range.high < unbounded) carry_over(value, range.high);
}

}  // namespace refold::detail
