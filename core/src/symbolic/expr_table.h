// The interned expressions of a `Context`. The table knows structure only: whatever depends on a
// symbol's range or name belongs to a `ShapeEnv`.
#pragma once

#include <tsl/robin_set.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory_resource>
#include <span>
#include <vector>

#include "refold/core/sym_int.h"

namespace refold::detail {

/// Grouped by the type of the value. `a` and `b` are the operands.
enum class ExprKind : uint8_t {
  integer,  // `value`
  sum,      // `value` plus the terms, each a product or a factor
  product,  // two or more factors, sorted, with repeats
  // Factors.
  symbol,  // number `value` of its environment
  floor_div,
  min,  // two or more operands, sorted
  max,
  power,
  bit_and,
  bit_or,
  bit_xor,
  indicator,  // 1 if the condition `a` holds, else 0
  floor,      // of the float `a`
  // Conditions.
  truth,    // `value`
  at_most,  // a <= `value`, where `a` is the body of a `Polynomial`
  equal,    // a == `value`, likewise
  negation,
  conjunction,  // two or more operands, sorted
  float_less,
  float_at_most,
  float_equal,
  // Floats.
  float_constant,  // with the bits `value`
  float_symbol,
  to_float,
  float_call,  // of the `FloatFunction` `value`
};

constexpr bool is_integer(ExprKind kind) { return kind < ExprKind::truth; }
constexpr bool is_float(ExprKind kind) { return kind >= ExprKind::float_constant; }

/// An operand. Only a sum has coefficients other than 1.
struct Term {
  ExprId expr;
  int64_t coefficient = 1;
  friend bool operator==(const Term&, const Term&) = default;
};

struct Expr {
  ExprKind kind;
  uint8_t depth = 1;
  /// The number of nodes when written out as a tree, which bounds the cost of any walk.
  uint16_t weight = 1;
  ExprId id{};
  int64_t value = 0;
  std::span<const Term> operands;
  /// Of the structure alone, so the same in every table.
  uint64_t hash = 0;
  /// The `symbol_bit` of each symbol within.
  uint64_t symbol_bits = 0;

  ExprId a() const { return operands[0].expr; }
  ExprId b() const { return operands[1].expr; }
  bool is_symbol() const { return kind == ExprKind::symbol || kind == ExprKind::float_symbol; }
};

constexpr uint64_t symbol_bit(size_t symbol) { return uint64_t{1} << (symbol % 64); }

class ExprTable {
 public:
  static constexpr size_t max_depth = 64;
  static constexpr size_t max_weight = 4096;

  /// Takes the operands as they are. Throws `LimitError` past `max_depth` or `max_weight`.
  ExprId intern(ExprKind kind, int64_t value, std::span<const Term> operands = {});
  ExprId intern(ExprKind kind, int64_t value, std::initializer_list<Term> operands) {
    return intern(kind, value, std::span(operands.begin(), operands.size()));
  }
  ExprId integer(int64_t value) { return intern(ExprKind::integer, value); }
  ExprId truth(bool value) { return intern(ExprKind::truth, value ? 1 : 0); }
  ExprId floating(double value);

  /// The reference lasts as long as the table.
  const Expr& operator[](ExprId id) const { return *by_id_[static_cast<uint32_t>(id)]; }

  /// The order of operands. It does not depend on what was interned first, and on products it is
  /// graded lexicographic, as long division needs.
  bool before(ExprId a, ExprId b) const;

  /// Whether `test` accepts the number of some symbol within `id`.
  template <class Test>
  bool any_symbol(ExprId id, const Test& test) const {
    const Expr& expr = (*this)[id];
    if (expr.is_symbol()) return test(static_cast<size_t>(expr.value));
    for (const Term& operand : expr.operands) {
      if (any_symbol(operand.expr, test)) return true;
    }
    return false;
  }

  size_t bytes() const;

 private:
  struct Hash {
    size_t operator()(const Expr* expr) const { return expr->hash; }
  };
  struct SameStructure {
    bool operator()(const Expr* a, const Expr* b) const;
  };

  std::pmr::monotonic_buffer_resource arena_;
  size_t arena_bytes_ = 0;
  std::vector<const Expr*> by_id_;
  tsl::robin_set<const Expr*, Hash, SameStructure> by_structure_;
};

[[noreturn]] void throw_expression_too_large();

}  // namespace refold::detail
