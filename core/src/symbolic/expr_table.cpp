// Interning and ordering of expressions.
#include "symbolic/expr_table.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <string>
#include <tuple>

#include "refold/logging/error.h"

namespace refold::detail {
namespace {

uint64_t mix_into_expr_hash(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 29);
}

bool sorts_before(const Expr& a, const Expr& b) {
  if (a.kind != b.kind) return a.kind < b.kind;
  return std::tie(a.value, a.weight, a.hash, a.id) < std::tie(b.value, b.weight, b.hash, b.id);
}

}  // namespace

void throw_expression_too_large() {
  throw LimitError("a size expression is larger than the limit of " +
                   std::to_string(ExprTable::max_weight) + " nodes");
}

bool ExprTable::SameStructure::operator()(const Expr* a, const Expr* b) const {
  return a->hash == b->hash && a->kind == b->kind && a->value == b->value &&
         std::equal(a->operands.begin(), a->operands.end(), b->operands.begin(), b->operands.end());
}

ExprId ExprTable::intern(ExprKind kind, int64_t value, std::span<const Term> operands) {
  Expr expr{.kind = kind, .value = value, .operands = operands};
  expr.hash = mix_into_expr_hash(mix_into_expr_hash(1, static_cast<uint64_t>(kind)), value);
  if (expr.is_symbol()) expr.symbol_bits = symbol_bit(value);
  size_t depth = 1;
  size_t weight = 1;
  for (const Term& term : operands) {
    const Expr& operand = (*this)[term.expr];
    expr.hash = mix_into_expr_hash(mix_into_expr_hash(expr.hash, operand.hash), term.coefficient);
    expr.symbol_bits |= operand.symbol_bits;
    depth = std::max<size_t>(depth, operand.depth + 1);
    weight += operand.weight;
  }
  if (auto found = by_structure_.find(&expr); found != by_structure_.end()) return (*found)->id;

  if (weight > max_weight) throw_expression_too_large();
  if (depth > max_depth) {
    throw LimitError("a size expression is nested deeper than the limit of " +
                     std::to_string(max_depth) + " levels");
  }
  expr.depth = static_cast<uint8_t>(depth);
  expr.weight = static_cast<uint16_t>(weight);
  expr.id = static_cast<ExprId>(by_id_.size());
  std::pmr::polymorphic_allocator<> allocator(&arena_);
  if (!operands.empty()) {
    Term* copy = allocator.allocate_object<Term>(operands.size());
    std::uninitialized_copy(operands.begin(), operands.end(), copy);
    expr.operands = {copy, operands.size()};
  }
  arena_bytes_ += sizeof(Expr) + operands.size_bytes();
  by_id_.push_back(allocator.new_object<Expr>(expr));
  by_structure_.insert(by_id_.back());
  return expr.id;
}

ExprId ExprTable::floating(double value) {
  return intern(ExprKind::float_constant, std::bit_cast<int64_t>(value));
}

bool ExprTable::before(ExprId a, ExprId b) const {
  if (a == b) return false;
  const Expr& left = (*this)[a];
  const Expr& right = (*this)[b];
  const size_t left_degree = left.kind == ExprKind::product ? left.operands.size() : 1;
  const size_t right_degree = right.kind == ExprKind::product ? right.operands.size() : 1;
  if (left_degree != right_degree) return left_degree > right_degree;
  if (left_degree == 1) return sorts_before(left, right);
  const auto [x, y] =
      std::mismatch(left.operands.begin(), left.operands.end(), right.operands.begin());
  return sorts_before((*this)[x->expr], (*this)[y->expr]);
}

size_t ExprTable::bytes() const {
  // A bucket holds a pointer and its distance from home.
  return arena_bytes_ + (by_id_.capacity() + 2 * by_structure_.bucket_count()) * sizeof(void*);
}

}  // namespace refold::detail
