// Inverses, solvers, determinants and singular values. LAPACK leaves its matrices in column-major
// order.
#include "ops/broadcast.h"
#include "ops/family.h"
#include "ops/gradients.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "ops/views.h"

namespace refold::ops {
namespace {

List<Size> batch_of_square(RuleContext& rule, const Tensor& matrices) {
  rule.require_rank(matrices, 2, INT64_MAX);
  require_inexact(rule, matrices);
  rule.require_equal(matrices.size(-2), matrices.size(-1), "expected square matrices, but got {}",
                     matrices);
  return matrices.sizes.drop_last(2);
}

Tensor column_major(RuleContext& rule, List<Size> batch, Size rows, Size columns, DType dtype) {
  Sizes sizes(batch);
  sizes.append({columns, rows});
  return transpose(rule, rule.contiguous(sizes, dtype), -2, -1);
}

Tensor factor(RuleContext& rule, const Tensor& self) {
  return column_major(rule, batch_of_square(rule, self), self.size(-1), self.size(-1), self.dtype);
}

TensorPair factor_with_status(RuleContext& rule, const Tensor& self) {
  return {factor(rule, self), rule.contiguous(self.sizes.drop_last(2), DType::int32)};
}

Tensor determinant(RuleContext& rule, const Tensor& self) {
  return rule.contiguous(batch_of_square(rule, self), self.dtype);
}

Tensor solve_with_factor(RuleContext& rule, const Tensor& right, const Tensor& matrices) {
  const List<Size> batch = batch_of_square(rule, matrices);
  rule.require_rank(right, 2, INT64_MAX);
  rule.require_equal(right.size(-2), matrices.size(-1), "cannot solve {} for {}", matrices, right);
  return column_major(rule, broadcast(rule, batch, right.sizes.drop_last(2)), right.size(-2),
                      right.size(-1), rule.same_dtype(right, matrices));
}

// From the right, it is the lazy adjoint of a solution from the left.
Tensor solve_with_lu(RuleContext& rule, const Tensor& lu, Unused /*pivots*/, const Tensor& right,
                     bool is_left) {
  if (is_left) return solve_with_factor(rule, right, lu);
  const Tensor result =
      transpose(rule, solve_with_factor(rule, transpose(rule, right, -2, -1), lu), -2, -1);
  return is_empty(result) ? result : conj(rule, result);
}

// V is the lazy adjoint of what the kernel gives. Without vectors, U and V are square zeros.
TensorTriple svd(RuleContext& rule, const Tensor& self, bool is_reduced, bool has_vectors) {
  rule.require_rank(self, 2, INT64_MAX);
  require_inexact(rule, self);
  const List<Size> batch = self.sizes.drop_last(2);
  const Size count = min(self.size(-2), self.size(-1));
  const auto vectors = [&](Size length, bool is_row_major) {
    const Size columns = is_reduced && has_vectors ? count : length;
    const Tensor result =
        is_row_major
            ? transpose(rule, column_major(rule, batch, columns, length, self.dtype), -2, -1)
            : column_major(rule, batch, length, columns, self.dtype);
    return has_vectors ? result : without_grad(result);
  };
  Sizes values(batch);
  values.push_back(count);
  return {
      vectors(self.size(-2), !has_vectors), rule.contiguous(values, to_real(self.dtype)),
      conj(rule, vectors(self.size(-1), has_vectors && rule.device().kind != DeviceKind::cuda))};
}

}  // namespace

void add_linalg(Registry& registry) {
  registry.add("inverse(Tensor self) -> Tensor", factor);
  registry.add("linalg_inv(Tensor A) -> Tensor", factor);
  registry.add("linalg_inv_ex(Tensor A, *, bool check_errors=False) -> (Tensor, Tensor)",
               factor_with_status);
  registry.add("linalg_cholesky(Tensor self, *, bool upper=False) -> Tensor", factor);
  registry.add(
      "linalg_cholesky_ex(Tensor self, *, bool upper=False, bool check_errors=False) -> (Tensor, "
      "Tensor)",
      factor_with_status);
  registry.add("cholesky_inverse(Tensor self, bool upper=False) -> Tensor", factor);
  registry.add("cholesky_solve(Tensor self, Tensor input2, bool upper=False) -> Tensor",
               solve_with_factor);
  registry.add("svd(Tensor self, bool some=True, bool compute_uv=True) -> (Tensor, Tensor, Tensor)",
               svd);
  registry.add(
      "linalg_lu_solve(Tensor LU, Tensor pivots, Tensor B, *, bool left=True, bool adjoint=False) "
      "-> Tensor",
      solve_with_lu);
  registry.add("linalg_det(Tensor A) -> Tensor", determinant);
  registry.add({"det", "logdet"}, "(Tensor self) -> Tensor", determinant);
}

}  // namespace refold::ops
