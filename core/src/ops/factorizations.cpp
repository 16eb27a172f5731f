// LU, LDL, QR, eigenvalues and singular values.
#include "ops/family.h"
#include "ops/gradients.h"
#include "ops/matrices.h"
#include "ops/options.h"
#include "ops/strides.h"
#include "ops/views.h"

namespace refold::ops {
namespace {

Size shorter_side(const Tensor& matrices) { return min(matrices.size(-2), matrices.size(-1)); }

// Stands for a factor that was not asked for.
Tensor omitted_factor(RuleContext& rule, const Tensor& self) {
  return rule.contiguous({0}, self.dtype);
}

TensorTriple factors_pivots_status(RuleContext& rule, const Tensor& self) {
  const List<Size> batch = batch_of(rule, self);
  return {column_major_copy(rule, self), vectors_for(rule, batch, shorter_side(self), DType::int32),
          rule.contiguous(batch, DType::int32)};
}

TensorTriple lu_factor_with_status(RuleContext& rule, const Tensor& self, bool pivots) {
  rule.require(pivots || self.device.kind != DeviceKind::cpu || is_empty(self),
               "the CPU has no LU factorisation without pivoting");
  return factors_pivots_status(rule, self);
}

TensorPair lu_factor(RuleContext& rule, const Tensor& self, bool pivots) {
  const TensorTriple all = lu_factor_with_status(rule, self, pivots);
  return {all[0], all[1]};
}

TensorTriple unpacked_lu(RuleContext& rule, const Tensor& self, bool has_factors,
                         bool has_permutation) {
  rule.require_rank(self, 2, INT64_MAX);
  const auto part = [&](bool is_wanted, Size rows, Size columns) {
    return is_wanted ? row_major(rule, self.sizes.drop_last(2), rows, columns, self.dtype)
                     : omitted_factor(rule, self);
  };
  return {without_grad(part(has_permutation, self.size(-2), self.size(-2))),
          part(has_factors, self.size(-2), shorter_side(self)),
          part(has_factors, shorter_side(self), self.size(-1))};
}

TensorTriple lu_unpack(RuleContext& rule, const Tensor& factors, const Tensor& pivots,
                       bool has_factors, bool has_permutation) {
  if (has_permutation) {
    require_dtype(rule, pivots, DType::int32);
    require_pivots(rule, pivots, factors);
  }
  return unpacked_lu(rule, factors, has_factors, has_permutation);
}

TensorTriple lu_decomposition(RuleContext& rule, const Tensor& self, bool pivots) {
  return unpacked_lu(rule, lu_factor(rule, self, pivots)[0], true, pivots);
}

TensorTriple ldl_factor_with_status(RuleContext& rule, const Tensor& self) {
  batch_of_square(rule, self);
  return factors_pivots_status(rule, self);
}

TensorPair ldl_factor(RuleContext& rule, const Tensor& self) {
  const TensorTriple all = ldl_factor_with_status(rule, self);
  return {all[0], all[1]};
}

TensorPair householder_reflectors(RuleContext& rule, const Tensor& self) {
  return {column_major_copy(rule, self),
          vectors_for(rule, self.sizes.drop_last(2), shorter_side(self), self.dtype)};
}

void require_reflectors(RuleContext& rule, const Tensor& reflectors, const Tensor& scales) {
  Sizes sizes(batch_of(rule, reflectors));
  rule.require_rank(scales, reflectors.rank() - 1);
  sizes.push_back(scales.size(-1));
  rule.require_shape(scales, sizes);
  rule.require(scales.size(-1) <= shorter_side(reflectors),
               "the scales {} outnumber the reflectors in {}", scales, reflectors);
  rule.same_dtype(reflectors, scales);
}

Tensor householder_product(RuleContext& rule, const Tensor& reflectors, const Tensor& scales) {
  require_reflectors(rule, reflectors, scales);
  rule.require(reflectors.size(-2) >= reflectors.size(-1), "{} has more columns than rows",
               reflectors);
  return column_major_copy(rule, reflectors);
}

Tensor reflected(RuleContext& rule, const Tensor& reflectors, const Tensor& scales,
                 const Tensor& other, bool is_left) {
  require_reflectors(rule, reflectors, scales);
  rule.require_rank(other, reflectors.rank());
  Sizes sizes = reflectors.sizes.drop_last(2);
  sizes.append(other.sizes.last(2));
  sizes[other.rank() - (is_left ? 2 : 1)] = reflectors.size(-2);
  rule.require_shape(other, sizes);
  rule.require_equal(scales.size(-1), shorter_side(reflectors),
                     "expected a scale for each reflector in {}, but got {}", reflectors, scales);
  rule.same_dtype(reflectors, other);
  return column_major_copy(rule, other);
}

TensorPair qr_decomposition(RuleContext& rule, const Tensor& self, std::string_view mode) {
  require_one_of(rule, "mode", {"reduced", "complete", "r"});
  const List<Size> batch = batch_of(rule, self);
  const Size inner = mode == "complete" ? self.size(-2) : shorter_side(self);
  return {mode == "r" ? omitted_factor(rule, self)
                      : column_major(rule, batch, self.size(-2), inner, self.dtype),
          column_major(rule, batch, inner, self.size(-1), self.dtype)};
}

TensorPair hermitian_eigen_kernel(RuleContext& rule, const Tensor& self, Unused /*UPLO*/,
                                  bool has_vectors) {
  require_one_of(rule, "UPLO", {"L", "U", "l", "u"});
  const List<Size> batch = batch_of_square(rule, self);
  return {vectors_for(rule, batch, self.size(-1), to_real(self.dtype)),
          has_vectors ? column_major_copy(rule, self) : omitted_factor(rule, self)};
}

TensorPair hermitian_eigen(RuleContext& rule, const Tensor& self) {
  return hermitian_eigen_kernel(rule, self, {}, true);
}

Tensor hermitian_eigenvalues(RuleContext& rule, const Tensor& self) {
  return hermitian_eigen(rule, self)[0];
}

Tensor eigenvalues(RuleContext& rule, const Tensor& self) {
  const List<Size> batch = batch_of_square(rule, self);
  return vectors_for(rule, batch, self.size(-1), to_complex(rule, self.dtype));
}

TensorPair eigen_decomposition(RuleContext& rule, const Tensor& self) {
  const Tensor values = eigenvalues(rule, self);
  return {values,
          column_major(rule, self.sizes.drop_last(2), self.size(-1), self.size(-1), values.dtype)};
}

Tensor singular_values(RuleContext& rule, const Tensor& self) {
  const List<Size> batch = batch_of(rule, self);
  return vectors_for(rule, batch, shorter_side(self), to_real(self.dtype));
}

// cuSOLVER gives V, so its adjoint is row-major.
TensorTriple svd_kernel(RuleContext& rule, const Tensor& self, bool is_full, bool has_vectors) {
  const Tensor values = singular_values(rule, self);
  if (!has_vectors) return {omitted_factor(rule, self), values, omitted_factor(rule, self)};
  const List<Size> batch = self.sizes.drop_last(2);
  const Size rows = self.size(-2);
  const Size columns = self.size(-1);
  const auto layout = self.device.kind == DeviceKind::cuda ? row_major : column_major;
  return {column_major(rule, batch, rows, is_full ? rows : values.size(-1), self.dtype), values,
          layout(rule, batch, is_full ? columns : values.size(-1), columns, self.dtype)};
}

TensorTriple svd_with_adjoint(RuleContext& rule, const Tensor& self, bool is_full) {
  return svd_kernel(rule, self, is_full, true);
}

// V is the lazy adjoint of what the kernel gives. Without vectors, U and V are square zeros.
TensorTriple svd(RuleContext& rule, const Tensor& self, bool is_reduced, bool has_vectors) {
  TensorTriple all = svd_kernel(rule, self, !is_reduced, has_vectors);
  if (!has_vectors) {
    const auto zeros = [&](Size side) {
      return without_grad(row_major(rule, self.sizes.drop_last(2), side, side, self.dtype));
    };
    all = {zeros(self.size(-2)), all[1], zeros(self.size(-1))};
  }
  return {all[0], all[1], conj(rule, transpose(rule, all[2], -2, -1))};
}

}  // namespace

#define REFOLD_TWO " -> (Tensor, Tensor)"
#define REFOLD_THREE " -> (Tensor, Tensor, Tensor)"

void add_factorizations(Registry& registry) {
  registry.add("linalg_lu_factor(Tensor A, *, bool pivot=True)" REFOLD_TWO, lu_factor);
  registry.add(
      "linalg_lu_factor_ex(Tensor A, *, bool pivot=True, bool check_errors=False)" REFOLD_THREE,
      lu_factor_with_status);
  registry.add("_lu_with_info(Tensor self, bool pivot=True, bool check_errors=True)" REFOLD_THREE,
               lu_factor_with_status);
  registry.add("linalg_lu(Tensor A, *, bool pivot=True)" REFOLD_THREE, lu_decomposition);
  registry.add(
      "lu_unpack(Tensor LU_data, Tensor LU_pivots, bool unpack_data=True, bool "
      "unpack_pivots=True)" REFOLD_THREE,
      lu_unpack);
  registry.add("linalg_ldl_factor(Tensor self, *, bool hermitian=False)" REFOLD_TWO, ldl_factor);
  registry.add(
      "linalg_ldl_factor_ex(Tensor self, *, bool hermitian=False, bool "
      "check_errors=False)" REFOLD_THREE,
      ldl_factor_with_status);

  registry.add("geqrf(Tensor self)" REFOLD_TWO, householder_reflectors);
  registry.add("linalg_householder_product(Tensor input, Tensor tau) -> Tensor",
               householder_product);
  registry.add("orgqr(Tensor self, Tensor input2) -> Tensor", householder_product);
  registry.add(
      "ormqr(Tensor self, Tensor input2, Tensor input3, bool left=True, bool transpose=False) -> "
      "Tensor",
      reflected);
  registry.add("linalg_qr(Tensor A, str mode=\"reduced\")" REFOLD_TWO, qr_decomposition);

  registry.add("_linalg_eigh(Tensor A, str UPLO=\"L\", bool compute_v=True)" REFOLD_TWO,
               hermitian_eigen_kernel);
  registry.add("linalg_eigh(Tensor self, str UPLO=\"L\")" REFOLD_TWO, hermitian_eigen);
  registry.add("linalg_eigvalsh(Tensor self, str UPLO=\"L\") -> Tensor", hermitian_eigenvalues);
  registry.add("linalg_eig(Tensor self)" REFOLD_TWO, eigen_decomposition);
  registry.add("linalg_eigvals(Tensor self) -> Tensor", eigenvalues);

  registry.add(
      "_linalg_svd(Tensor A, bool full_matrices=False, bool compute_uv=True, *, str? "
      "driver=None)" REFOLD_THREE,
      svd_kernel);
  registry.add("linalg_svd(Tensor A, bool full_matrices=True, *, str? driver=None)" REFOLD_THREE,
               svd_with_adjoint);
  registry.add("linalg_svdvals(Tensor A, *, str? driver=None) -> Tensor", singular_values);
  registry.add("svd(Tensor self, bool some=True, bool compute_uv=True)" REFOLD_THREE, svd);
}

#undef REFOLD_TWO
#undef REFOLD_THREE

}  // namespace refold::ops
