// Matrix and vector products.
//
// PyTorch lowers `matmul` and `linear` to `mm` or `bmm` by looking at strides, but every path ends
// in a contiguous tensor. So these rules need only shapes, and add no guard for the choice.
#include "ops/matmul.h"

#include "ops/broadcast.h"
#include "ops/family.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "ops/views.h"

namespace refold::ops {
namespace {

void require_inner_sizes(RuleContext& rule, const Tensor& a, const Tensor& b) {
  rule.require_equal(a.size(-1), b.size(b.rank() == 1 ? 0 : -2), "inner sizes differ: {} and {}", a,
                     b);
}

template <int64_t left_rank, int64_t right_rank>
Tensor ranked_product(RuleContext& rule, const Tensor& a, const Tensor& b) {
  rule.require(a.rank() == left_rank && b.rank() == right_rank,
               "expected ranks {} and {}, got {} and {}", left_rank, right_rank, a, b);
  if (right_rank == 3)
    rule.require_equal(a.size(0), b.size(0), "batch sizes differ: {} and {}", a, b);
  require_inner_sizes(rule, a, b);
  Sizes sizes = a.sizes.drop_last(1);
  if (right_rank > 1) sizes.push_back(b.size(-1));
  return rule.contiguous(sizes, product_dtype(rule, a, b));
}

// Conjugated operands are not copied: the product is conjugated instead.
Tensor dot(RuleContext& rule, const Tensor& a, const Tensor& b) {
  Tensor result = ranked_product<1, 1>(rule, a, b);
  result.conjugate = arrives_conjugated(a) && arrives_conjugated(b);
  return result;
}

Tensor vdot(RuleContext& rule, const Tensor& a, const Tensor& b) {
  Tensor result = ranked_product<1, 1>(rule, a, b);
  result.conjugate = !arrives_conjugated(a) && arrives_conjugated(b);
  return result;
}

constexpr auto matrix_product = ranked_product<2, 2>;
constexpr auto batch_product = ranked_product<3, 3>;

Tensor plus_addend(RuleContext& rule, const Tensor& addend, const Tensor& product) {
  rule.same_dtype(addend, product);
  require_expandable(rule, addend, product.sizes);
  return product;
}

template <int64_t left_rank, int64_t right_rank>
Tensor added_product(RuleContext& rule, const Tensor& self, const Tensor& a, const Tensor& b) {
  return plus_addend(rule, self, ranked_product<left_rank, right_rank>(rule, a, b));
}

Tensor addbmm(RuleContext& rule, const Tensor& self, const Tensor& a, const Tensor& b) {
  const Tensor products = batch_product(rule, a, b);
  return plus_addend(rule, self, rule.contiguous(products.sizes.last(2), products.dtype));
}

template <int64_t rank>
Tensor widened_product(RuleContext& rule, const Tensor& a, const Tensor& b, DType dtype) {
  const Tensor product = ranked_product<rank, rank>(rule, a, b);
  rule.require(dtype == a.dtype || (dtype == DType::float32 && is_half_precision(a.dtype)),
               "out_dtype must be {}, or float32 for half-precision inputs, got {}", a.dtype,
               dtype);
  return rule.contiguous(product.sizes, dtype);
}

Tensor int_mm(RuleContext& rule, const Tensor& a, const Tensor& b) {
  if (a.dtype != DType::uint8) require_dtype(rule, a, DType::int8);
  require_dtype(rule, b, DType::int8);
  Tensor left = a;
  left.dtype = b.dtype;
  return rule.contiguous(matrix_product(rule, left, b).sizes, DType::int32);
}

Tensor outer(RuleContext& rule, const Tensor& a, const Tensor& b) {
  rule.require(a.rank() == 1 && b.rank() == 1, "expected two vectors, got {} and {}", a, b);
  return arithmetic(rule, reshape(rule, a, {a.size(0), 1}), b);
}

Tensor addr(RuleContext& rule, const Tensor& self, const Tensor& a, const Tensor& b) {
  const Tensor product = outer(rule, a, b);
  require_expandable(rule, self, product.sizes);
  const Tensor addend = expand(rule, self, product.sizes);
  const Tensor column = reshape(rule, a, {a.size(0), 1});
  const DType dtype = result_type(rule, {&addend, &product});
  return elementwise(rule, {&addend, &column, &b}, dtype, dtype);
}

Tensor vecdot(RuleContext& rule, const Tensor& x, const Tensor& y, int64_t dim) {
  require_inexact(rule, x);
  if (x.rank() == 1 && y.rank() == 1) return vdot(rule, x, y);
  Sizes sizes = broadcast(rule, x.sizes, y.sizes);
  const int64_t summed = rule.wrap_dim(dim, sizes.size());
  if (!sizes.empty()) sizes.erase(summed);
  return rule.contiguous(sizes, rule.same_dtype(x, y));
}

Tensor multi_dot(RuleContext& rule, List<Tensor> tensors) {
  rule.require(tensors.size() >= 2, "expected at least 2 tensors, got {}", tensors.size());
  rule.require_rank(tensors[0], 1, 2);
  rule.require_rank(tensors.back(), 1, 2);
  Tensor result = tensors[0];
  for (const Tensor& factor : tensors.drop_first(1)) {
    if (&factor != &tensors.back()) rule.require_rank(factor, 2);
    result = matmul(rule, result, factor);
  }
  // Vectors are multiplied as matrices.
  result.conjugate = false;
  return result;
}

Tensor bilinear(RuleContext& rule, const Tensor& a, const Tensor& b, const Tensor& weight,
                const Tensor* bias) {
  rule.require(a.rank() >= 1 && a.rank() == b.rank(), "the inputs' ranks differ: {} and {}", a, b);
  for (int64_t dim = 0; dim + 1 < a.rank(); ++dim)
    rule.require_equal(a.size(dim), b.size(dim), "batch sizes differ: {} and {}", a, b);
  rule.require_rank(weight, 3);
  rule.require_shape(weight, {weight.size(0), a.size(-1), b.size(-1)});
  rule.same_dtype(a, b);
  Sizes sizes = a.sizes;
  sizes.back() = weight.size(0);
  Tensor result = rule.contiguous(sizes, product_dtype(rule, a, weight));
  if (bias == nullptr) return result;
  rule.require_equal(bias->size(0), weight.size(0), "the bias {} does not fit the weight {}", *bias,
                     weight);
  return arithmetic(rule, result, *bias);
}

Tensor linalg_cross(RuleContext& rule, const Tensor& a, const Tensor& b, int64_t dim) {
  rule.require(a.rank() == b.rank(), "ranks differ: {} and {}", a, b);
  rule.require((a.size(dim) == 3) & (b.size(dim) == 3),
               "dimension {} must have size 3, got {} and {}", dim, a, b);
  return rule.contiguous(broadcast(rule, a.sizes, b.sizes), product_dtype(rule, a, b));
}

Tensor cross(RuleContext& rule, const Tensor& a, const Tensor& b, std::optional<int64_t> dim) {
  for (int64_t candidate = 0; !dim && candidate < a.rank(); ++candidate)
    if (decide(a.size(candidate) == 3)) dim = candidate;
  rule.require(dim.has_value(), "no dimension of {} has size 3", a);
  return linalg_cross(rule, a, b, *dim);
}

}  // namespace

DType product_dtype(RuleContext& rule, const Tensor& a, const Tensor& b) {
  const DType dtype = rule.same_dtype(a, b);
  rule.require(dtype != DType::boolean, "cannot multiply bool tensors: {} and {}", a, b);
  return dtype;
}

Tensor matmul(RuleContext& rule, const Tensor& a, const Tensor& b) {
  rule.require(a.rank() >= 1 && b.rank() >= 1, "both operands need a dimension, got {} and {}", a,
               b);
  if (a.rank() == 1 && b.rank() == 1) return dot(rule, a, b);
  require_inner_sizes(rule, a, b);
  Sizes sizes = b.rank() <= 2   ? Sizes(a.sizes.drop_last(1))
                : a.rank() <= 2 ? Sizes(b.sizes.drop_last(2))
                                : broadcast(rule, a.sizes.drop_last(2), b.sizes.drop_last(2));
  if (b.rank() > 2 && a.rank() > 1) sizes.push_back(a.size(-2));
  if (b.rank() > 1) sizes.push_back(b.size(-1));
  return rule.contiguous(sizes, product_dtype(rule, a, b));
}

Tensor linear(RuleContext& rule, const Tensor& input, const Tensor& weight, const Tensor* bias) {
  rule.require(input.rank() >= 1 && (weight.rank() == 1 || weight.rank() == 2),
               "expected an input with a dimension and a weight of rank 1 or 2, got {} and {}",
               input, weight);
  rule.require_equal(input.size(-1), weight.size(-1), "input features differ: {} and the weight {}",
                     input, weight);
  Sizes sizes = input.sizes.drop_last(1);
  if (weight.rank() == 2) sizes.push_back(weight.size(0));
  Tensor result = rule.contiguous(sizes, product_dtype(rule, input, weight));
  result.conjugate = sizes.empty() && arrives_conjugated(input) && arrives_conjugated(weight);
  if (bias == nullptr) return result;
  require_expandable(rule, *bias, sizes);
  if (bias->dtype != result.dtype) [[unlikely]] {
    // Only the unfused path, which adds in place, converts the bias.
    const bool is_fused =
        input.rank() == 2 || (bias->rank() == 1 && is_contiguous(*bias) && is_contiguous(input));
    if (is_fused || !can_cast(bias->dtype, result.dtype)) rule.same_dtype(*bias, result);
  }
  return result;
}

void add_matmul(Registry& registry) {
  registry.add("dot(Tensor self, Tensor tensor) -> Tensor", dot);
  registry.add("vdot(Tensor self, Tensor other) -> Tensor", vdot);
  registry.add("mv(Tensor self, Tensor vec) -> Tensor", ranked_product<2, 1>);
  registry.add("mm(Tensor self, Tensor mat2) -> Tensor", matrix_product);
  registry.add("bmm(Tensor self, Tensor mat2) -> Tensor", batch_product);
  registry.add("mm.dtype(Tensor self, Tensor mat2, ScalarType out_dtype) -> Tensor",
               widened_product<2>);
  registry.add("bmm.dtype(Tensor self, Tensor mat2, ScalarType out_dtype) -> Tensor",
               widened_product<3>);
  registry.add("_int_mm(Tensor self, Tensor mat2) -> Tensor", int_mm);
  registry.add({"matmul", "linalg_matmul"}, "(Tensor self, Tensor other) -> Tensor", matmul);
  registry.add("linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor", linear);
  registry.add("bilinear(Tensor input1, Tensor input2, Tensor weight, Tensor? bias=None) -> Tensor",
               bilinear);

  registry.add(
      "addmv(Tensor self, Tensor mat, Tensor vec, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
      added_product<2, 1>, Also::in_place);
  registry.add(
      "addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
      added_product<2, 2>, Also::in_place);
  registry.add(
      "_addmm_activation(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1, "
      "bool use_gelu=False) -> Tensor",
      added_product<2, 2>);
  const char* batches =
      "(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) -> Tensor";
  registry.add({"baddbmm"}, batches, added_product<3, 3>, Also::in_place);
  registry.add({"addbmm"}, batches, addbmm, Also::in_place);
  registry.add(
      "addr(Tensor self, Tensor vec1, Tensor vec2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
      addr, Also::in_place);

  registry.add({"outer", "ger"}, "(Tensor self, Tensor vec2) -> Tensor", outer);
  registry.add("linalg_vecdot(Tensor x, Tensor y, *, int dim=-1) -> Tensor", vecdot);
  registry.add("linalg_multi_dot(Tensor[] tensors) -> Tensor", multi_dot);
  registry.add("linalg_cross(Tensor self, Tensor other, *, int dim=-1) -> Tensor", linalg_cross);
  registry.add("cross(Tensor self, Tensor other, int? dim=None) -> Tensor", cross);
}

}  // namespace refold::ops
