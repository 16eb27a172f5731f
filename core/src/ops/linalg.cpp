// Inverses, solvers, determinants and other functions of whole matrices.
#include "ops/broadcast.h"
#include "ops/family.h"
#include "ops/gradients.h"
#include "ops/matrices.h"
#include "ops/options.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "ops/views.h"

namespace refold::ops {
namespace {

Tensor factor(RuleContext& rule, const Tensor& self) {
  batch_of_square(rule, self);
  return column_major_copy(rule, self);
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
Tensor solve_with_lu(RuleContext& rule, const Tensor& lu, const Tensor& pivots, const Tensor& right,
                     bool is_left) {
  require_dtype(rule, pivots, DType::int32);
  require_pivots(rule, pivots, lu);
  if (is_left) return solve_with_factor(rule, right, lu);
  const Tensor result =
      transpose(rule, solve_with_factor(rule, transpose(rule, right, -2, -1), lu), -2, -1);
  return is_empty(result) ? result : conj(rule, result);
}

Tensor solve_with_ldl(RuleContext& rule, const Tensor& factors, const Tensor& pivots,
                      const Tensor& right) {
  rule.require(is_integer(pivots.dtype), "the pivots must be integers, but are {}", pivots.dtype);
  require_pivots(rule, pivots, factors);
  return solve_with_factor(rule, right, factors);
}

// The right-hand side holds vectors if it is one, or has one for each matrix.
Tensor solve_system(RuleContext& rule, const Tensor& matrices, const Tensor& right, bool is_left) {
  batch_of_square(rule, matrices);
  if (right.rank() == 1 || same_sizes(right.sizes, matrices.sizes.drop_last(1))) {
    rule.require(is_left, "the vectors {} can only be solved for from the left", right);
    const Tensor solved =
        select(rule, solve_with_factor(rule, unsqueeze(rule, right, -1), matrices), -1, 0);
    // A batch of vectors is stored as if it were a matrix.
    return solved.rank() > 1 ? column_major_copy(rule, solved) : solved;
  }
  if (is_left) return solve_with_factor(rule, right, matrices);
  return transpose(rule, solve_with_factor(rule, transpose(rule, right, -2, -1), matrices), -2, -1);
}

TensorPair solve_with_status(RuleContext& rule, const Tensor& matrices, const Tensor& right,
                             bool is_left) {
  return {solve_system(rule, matrices, right, is_left),
          rule.contiguous(matrices.sizes.drop_last(2), DType::int32)};
}

// A lazily conjugated column-major matrix is used as it is, by solving the transposed system.
Tensor solve_triangular(RuleContext& rule, const Tensor& matrices, const Tensor& right,
                        Unused /*upper*/, bool is_left) {
  const Tensor solved =
      solve_with_factor(rule, is_left ? right : transpose(rule, right, -2, -1), matrices);
  const List<Size> batch = solved.sizes.drop_last(2);
  Sizes sizes(batch);
  sizes.append(matrices.sizes.last(2));
  const bool is_transposed =
      matrices.conjugate && is_contiguous(transpose(rule, expand(rule, matrices, sizes), -2, -1));
  const auto layout = is_transposed ? row_major : column_major;
  return layout(rule, batch, right.size(-2), right.size(-1), solved.dtype);
}

TensorPair solve_with_copy(RuleContext& rule, const Tensor& right, const Tensor& matrices) {
  const Tensor solved = solve_with_factor(rule, right, matrices);
  const Size side = matrices.size(-1);
  return {solved, column_major(rule, solved.sizes.drop_last(2), side, side, solved.dtype)};
}

TensorPair sign_and_logarithm(RuleContext& rule, const Tensor& self) {
  return {determinant(rule, self), rule.contiguous(self.sizes.drop_last(2), to_real(self.dtype))};
}

void emit_saved_lu(RuleContext& rule, const Tensor& self) {
  rule.emit(
      {without_grad(factor(rule, self)), rule.contiguous(self.sizes.drop_last(1), DType::int32)});
}

void determinant_kernel(RuleContext& rule, const Tensor& self) {
  rule.emit(determinant(rule, self));
  emit_saved_lu(rule, self);
}

void logarithm_kernel(RuleContext& rule, const Tensor& self) {
  rule.emit(sign_and_logarithm(rule, self));
  emit_saved_lu(rule, self);
}

Tensor pseudo_inverse(RuleContext& rule, const Tensor& self) {
  const bool is_hermitian = argument_named(rule, "hermitian") == Argument(true) && !is_empty(self);
  Sizes batch = is_hermitian ? batch_of_square(rule, self) : batch_of(rule, self);
  for (const Tensor& tolerance : rule.tensors().drop_first(1)) {
    if (!is_empty(self)) batch = broadcast(rule, batch, tolerance.sizes);
  }
  return with_grad_from(row_major(rule, batch, self.size(-1), self.size(-2), self.dtype), {&self});
}

Tensor matrix_exponential(RuleContext& rule, const Tensor& self) {
  batch_of_square(rule, self);
  if (decide_or(self.size(-1) <= 1, false)) return rule.like(self, self.dtype);
  return rule.contiguous(self.sizes, self.dtype);
}

// Each element of `a` becomes a block, which is `b` scaled by it.
Tensor kronecker_product(RuleContext& rule, const Tensor& a, const Tensor& b) {
  Sizes sizes;
  Sizes outer;
  Sizes inner;
  for (int64_t d = -std::max(a.rank(), b.rank()); d < 0; ++d) {
    const Size blocks = -d <= a.rank() ? a.size(d) : 1;
    const Size block = -d <= b.rank() ? b.size(d) : 1;
    outer.append({blocks, 1});
    inner.append({1, block});
    sizes.push_back(blocks * block);
  }
  return reshape(rule, arithmetic(rule, view(rule, a, outer), view(rule, b, inner)), sizes);
}

// The rows are variables, and the columns are observations.
Tensor covariance(RuleContext& rule, const Tensor& self, Unused /*correction*/,
                  const Tensor* frequencies, const Tensor* weights) {
  rule.require_rank(self, 0, 2);
  rule.require(self.dtype != DType::boolean, "the observations may not be bool");
  for (const Tensor* each : {frequencies, weights}) {
    if (each == nullptr) continue;
    rule.require_rank(*each, 0, 1);
    rule.require_equal(each->numel(), self.rank() == 0 ? 1 : self.size(-1),
                       "expected a weight for each column of {}, but got {}", self, *each);
  }
  if (frequencies != nullptr) {
    rule.require(is_integer(frequencies->dtype), "fweights must be integers, but are {}",
                 frequencies->dtype);
  }
  if (weights != nullptr) require_floating(rule, *weights);
  const Tensor rows = rule.contiguous({1}, self.dtype);
  const DType dtype = to_inexact(rule, result_type(rule, {&rows, weights}));
  if (self.rank() < 2 || is_one(self.size(0))) return rule.contiguous({}, dtype);
  return rule.contiguous({self.size(0), self.size(0)}, dtype);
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
  registry.add(
      "linalg_lu_solve(Tensor LU, Tensor pivots, Tensor B, *, bool left=True, bool adjoint=False) "
      "-> Tensor",
      solve_with_lu);
  registry.add("linalg_det(Tensor A) -> Tensor", determinant);
  registry.add({"det", "logdet"}, "(Tensor self) -> Tensor", determinant);
  registry.add("_linalg_det(Tensor A) -> (Tensor, Tensor, Tensor)", determinant_kernel);
  registry.add("slogdet(Tensor self) -> (Tensor, Tensor)", sign_and_logarithm);
  registry.add("linalg_slogdet(Tensor A) -> (Tensor, Tensor)", sign_and_logarithm);
  registry.add("_linalg_slogdet(Tensor A) -> (Tensor, Tensor, Tensor, Tensor)", logarithm_kernel);

  registry.add("lu_solve(Tensor self, Tensor LU_data, Tensor LU_pivots) -> Tensor",
               [](RuleContext& rule, const Tensor& right, const Tensor& lu, const Tensor& pivots) {
                 return solve_with_lu(rule, lu, pivots, right, true);
               });
  registry.add(
      "linalg_ldl_solve(Tensor LD, Tensor pivots, Tensor B, *, bool hermitian=False) -> Tensor",
      solve_with_ldl);
  registry.add("linalg_solve(Tensor A, Tensor B, *, bool left=True) -> Tensor", solve_system);
  registry.add(
      "linalg_solve_ex(Tensor A, Tensor B, *, bool left=True, bool check_errors=False) -> (Tensor, "
      "Tensor)",
      solve_with_status);
  registry.add(
      "linalg_solve_triangular(Tensor self, Tensor B, *, bool upper, bool left=True, bool "
      "unitriangular=False) -> Tensor",
      solve_triangular);
  registry.add(
      "triangular_solve(Tensor self, Tensor A, bool upper=True, bool transpose=False, bool "
      "unitriangular=False) -> (Tensor, Tensor)",
      solve_with_copy);

  registry.add("pinverse(Tensor self, float rcond=1e-15) -> Tensor", pseudo_inverse);
  registry.add("linalg_pinv(Tensor self, float rcond, bool hermitian=False) -> Tensor",
               pseudo_inverse);
  registry.add(
      "linalg_pinv.atol_rtol_float(Tensor self, *, float? atol=None, float? rtol=None, bool "
      "hermitian=False) -> Tensor",
      pseudo_inverse);
  registry.add(
      "linalg_pinv.atol_rtol_tensor(Tensor self, *, Tensor? atol=None, Tensor? rtol=None, bool "
      "hermitian=False) -> Tensor",
      pseudo_inverse);
  registry.add({"matrix_exp", "linalg_matrix_exp"}, "(Tensor self) -> Tensor", matrix_exponential);
  registry.add("kron(Tensor self, Tensor other) -> Tensor", kronecker_product);
  registry.add(
      "cov(Tensor self, *, int correction=1, Tensor? fweights=None, Tensor? aweights=None) -> "
      "Tensor",
      covariance);
}

}  // namespace refold::ops
