// Reductions and scans. Their results are contiguous whatever the input's strides.
#include "ops/reductions.h"

#include <algorithm>
#include <cmath>

#include "ops/broadcast.h"
#include "ops/family.h"
#include "ops/indexing.h"
#include "ops/options.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "ops/views.h"
#include "refold/core/shape_env.h"

namespace refold::ops {
namespace {

/// The result's dtype, and whether the reduction has an identity.
enum class Reduction : uint8_t {
  sum,
  mean,
  spread,
  norm,
  log_sum,
  truth,
  count,
  extreme,
  position
};

DType reduced_dtype(RuleContext& rule, Reduction kind, const Tensor& self) {
  const DType dtype = dtype_option(rule).value_or(self.dtype);
  switch (kind) {
    case Reduction::sum: return dtype_option(rule) || is_inexact(dtype) ? dtype : DType::int64;
    case Reduction::norm: require_inexact(rule, self); [[fallthrough]];
    case Reduction::mean:
    case Reduction::spread:
      rule.require(is_inexact(dtype), "expected a floating-point or complex dtype, but got {}",
                   dtype);
      return kind == Reduction::mean ? dtype : to_real(dtype);
    case Reduction::log_sum: return to_inexact(rule, dtype);
    case Reduction::truth: return dtype == DType::uint8 ? dtype : DType::boolean;
    case Reduction::extreme: require_real(rule, self); return dtype;
    case Reduction::position:
      rule.require(dtype != DType::boolean && !is_complex(dtype), "the dtype {} is not supported",
                   dtype);
      [[fallthrough]];
    case Reduction::count: break;
  }
  return DType::int64;
}

/// For any schema with some of the parameters `dim`, `keepdim` and `dtype`.
template <Reduction kind>
Tensor reduction(RuleContext& rule, const Tensor& self) {
  const Argument given = argument_named(rule, "dim");
  Dims dims;
  if (!given.is_none()) {
    for_each_leaf({&given, 1}, [&](const Argument& dim) {
      dims.push_back(dim.is_symbolic_scalar() ? specialize(rule.shapes().size(dim.sym_int()))
                                              : dim.integer());
    });
  }
  const DType dtype = reduced_dtype(rule, kind, self);
  if (kind == Reduction::truth && given.is_list() && dims.empty())
    return rule.contiguous(self.sizes, dtype);
  if (kind >= Reduction::extreme) require_nonempty_dims(rule, self, dims);
  return reduce(rule, self, dims, argument_named(rule, "keepdim").boolean(), dtype);
}

template <Reduction first, Reduction second>
TensorPair two_reductions(RuleContext& rule, const Tensor& self) {
  return {reduction<first>(rule, self), reduction<second>(rule, self)};
}

TensorPair extreme_with_position(RuleContext& rule, const Tensor& self) {
  const Tensor values = reduction<Reduction::extreme>(rule, self);
  return {values, rule.contiguous(values.sizes, DType::int64)};
}

// A norm of negative or infinite order picks an element, so there must be one.
Tensor vector_norm(RuleContext& rule, const Tensor& self, const Scalar& order, List<int64_t> dims) {
  if ((order.kind() == ArgumentKind::integer && order.integer() < 0) ||
      (order.kind() == ArgumentKind::floating &&
       (order.floating() < 0 || order.floating() == INFINITY))) {
    require_nonempty_dims(rule, self, dims);
  }
  return reduction<Reduction::norm>(rule, self);
}

// Over two dimensions, an order names a matrix norm: the extreme singular value, or the extreme
// sum of a column or of a row. The largest of none is a constant zero.
Tensor vector_or_matrix_norm(RuleContext& rule, const Tensor& self, const Scalar& order,
                             List<int64_t> given) {
  const Dims dims = given.empty() && self.rank() == 2 ? Dims{0, 1} : Dims(given);
  if (given.empty() && !order.is_none()) rule.require_rank(self, 1, 2);
  const std::optional<double> known_order = real_value(order);
  if (dims.size() != 2 || !known_order) return vector_norm(rule, self, order, given);
  const double p = *known_order;
  rule.require(std::abs(p) == 1 || std::abs(p) == 2 || std::isinf(p),
               "there is no matrix norm of order {}", order);
  const Dims among = std::abs(p) == 2 ? dims : Dims{dims[std::abs(p) == 1 ? 1 : 0]};
  if (p < 0) require_nonempty_dims(rule, self, among);
  Tensor result = reduction<Reduction::norm>(rule, self);
  for (const int64_t dim : among)
    result.requires_grad = result.requires_grad && !is_zero(self.size(dim));
  return result;
}

template <Reduction kind>
Tensor scan(RuleContext& rule, const Tensor& self, int64_t dim) {
  rule.wrap_dim(dim, self.rank());
  return rule.contiguous(self.sizes, reduced_dtype(rule, kind, self));
}

Tensor sum_to_size(RuleContext& rule, const Tensor& self, List<Size> sizes) {
  require_expandable(rule, rule.contiguous(sizes, self.dtype), self.sizes);
  if (!sizes.empty() && same_sizes(sizes, self.sizes)) return self;
  // Autocast does not list it, but does list the sum that it calls.
  const bool widens = self.device.kind == DeviceKind::cuda &&
                      rule.settings().autocast_cuda.has_value() && is_half_precision(self.dtype);
  return rule.contiguous(sizes,
                         widens ? DType::float32 : reduced_dtype(rule, Reduction::sum, self));
}

Tensor hash_tensor(RuleContext& rule, const Tensor& self, List<int64_t> dims, bool keepdim,
                   int64_t mode) {
  rule.require(mode == 0, "the mode {} is unknown", mode);
  require_nonempty_dims(rule, self, dims);
  return reduce(rule, self, dims, keepdim, DType::uint64);
}

// The segments are given by their lengths or by their offsets, in the last dimension of either.
Tensor segment_reduce(RuleContext& rule, const Tensor& data, Unused /*reduce*/,
                      const Tensor* lengths, const Tensor* indices, const Tensor* offsets,
                      int64_t axis) {
  require_one_of(rule, "reduce", {"amax", "amin", "max", "mean", "min", "prod", "sum"});
  rule.require(indices == nullptr, "PyTorch does not reduce by indices");
  const Tensor* const segments = offsets != nullptr ? offsets : lengths;
  if (segments == nullptr) rule.fail("lengths or offsets must be given");
  require_floating(rule, data);
  require_index_dtype(rule, *segments);
  axis = rule.wrap_dim(axis, data.rank());
  rule.require_rank(*segments, axis + 1);
  Sizes sizes = data.sizes;
  sizes[axis] = segments->size(axis) - (offsets != nullptr ? 1 : 0);
  return rule.contiguous(sizes, data.dtype);
}

Tensor renorm(RuleContext& rule, const Tensor& self, const Scalar& order, int64_t dim,
              const Scalar& most) {
  rule.require_rank(self, 2, INT64_MAX);
  rule.wrap_dim(dim, self.rank());
  require_inexact(rule, self);
  rule.require(real_value(order).value_or(1) > 0 && real_value(most).value_or(1) >= 0,
               "the order {} or the bound {} is out of range", order, most);
  return rule.contiguous(self.sizes, self.dtype);
}

#define REFOLD_MOMENTS(overload, parameters)                                                  \
  registry.add({"var" overload, "std" overload}, parameters " -> Tensor",                     \
               reduction<Reduction::spread>);                                                 \
  registry.add({"var_mean" overload, "std_mean" overload}, parameters " -> (Tensor, Tensor)", \
               two_reductions<Reduction::spread, Reduction::mean>)

void add_moments(Registry& registry) {
  REFOLD_MOMENTS("", "(Tensor self, bool unbiased=True)");
  REFOLD_MOMENTS(".dim", "(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False)");
  REFOLD_MOMENTS(".correction",
                 "(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False)");
}

void add_norms(Registry& registry) {
  registry.add(
      "linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, "
      "ScalarType? dtype=None) -> Tensor",
      vector_norm);
  registry.add(
      "linalg_norm(Tensor self, Scalar? ord=None, int[1]? dim=None, bool keepdim=False, *, "
      "ScalarType? dtype=None) -> Tensor",
      vector_or_matrix_norm);
  registry.add(
      "norm.ScalarOpt_dim(Tensor self, Scalar? p, int[1] dim, bool keepdim=False) -> Tensor",
      vector_norm);
  registry.add(
      "norm.ScalarOpt_dim_dtype(Tensor self, Scalar? p, int[1] dim, bool keepdim, *, ScalarType "
      "dtype) -> Tensor",
      vector_norm);
  registry.add("norm.Scalar(Tensor self, Scalar p=2) -> Tensor", reduction<Reduction::norm>);
  registry.add("frobenius_norm.dim(Tensor self, int[1] dim, bool keepdim=False) -> Tensor",
               reduction<Reduction::norm>);
  registry.add(
      "linalg_matrix_norm.str_ord(Tensor self, str ord='fro', int[] dim=[-2, -1], bool "
      "keepdim=False, *, ScalarType? dtype=None) -> Tensor",
      [](RuleContext& rule, const Tensor& self, Unused, List<int64_t> dims) {
        require_one_of(rule, "ord", {"fro", "nuc"});
        rule.require(dims.size() == 2, "a matrix norm takes 2 dimensions, but got {}", dims);
        return reduction<Reduction::norm>(rule, self);
      });
  registry.add("renorm(Tensor self, Scalar p, int dim, Scalar maxnorm) -> Tensor", renorm,
               Also::in_place);
}

}  // namespace

Sizes reduced_sizes(RuleContext& rule, const Tensor& self, List<int64_t> dims, bool keepdim) {
  rule.require(self.rank() <= 64 || dims.empty(),
               "at most 64 dimensions can be reduced over, but got {}", self);
  const Dims chosen = wrap_dims(rule, dims, self.rank());
  Sizes sizes;
  for (int64_t d = 0; d < self.rank(); ++d) {
    const bool is_reduced = chosen.empty() || std::ranges::find(chosen, d) != chosen.end();
    if (!is_reduced || keepdim) sizes.push_back(is_reduced ? 1 : self.sizes[d]);
  }
  return sizes;
}

Tensor reduce(RuleContext& rule, const Tensor& self, List<int64_t> dims, bool keepdim,
              DType dtype) {
  return rule.contiguous(reduced_sizes(rule, self, dims, keepdim), dtype);
}

void require_nonempty_dims(RuleContext& rule, const Tensor& self, List<int64_t> dims) {
  const Dims chosen = wrap_dims(rule, dims, self.rank());
  for (int64_t d = 0; d < self.rank(); ++d) {
    if (!chosen.empty() && std::ranges::find(chosen, d) == chosen.end()) continue;
    rule.require(self.sizes[d] > 0,
                 "dimension {} of {} is empty, and the reduction has no identity", d, self);
  }
}

void add_reductions(Registry& registry) {
  using enum Reduction;
  const char* const whole = "(Tensor self) -> Tensor";
  const char* const whole_as = "(Tensor self, *, ScalarType? dtype=None) -> Tensor";
  const char* const over =
      "(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor";
  const char* const maybe_over =
      "(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor";
  registry.add({"sum", "prod"}, whole_as, reduction<sum>);
  registry.add({"sum.dim_IntList"}, over, reduction<sum>);
  registry.add({"nansum"}, maybe_over, reduction<sum>);
  registry.add(
      "prod.dim_int(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
      reduction<sum>);
  registry.add({"mean"}, whole_as, reduction<mean>);
  registry.add({"mean.dim"}, over, reduction<mean>);
  registry.add({"nanmean"}, maybe_over, reduction<mean>);
  registry.add({"logsumexp", "special_logsumexp"},
               "(Tensor self, int[1] dim, bool keepdim=False) -> Tensor", reduction<log_sum>);
  registry.add({"all", "any"}, whole, reduction<truth>);
  registry.add({"all.dim", "any.dim"}, "(Tensor self, int dim, bool keepdim=False) -> Tensor",
               reduction<truth>);
  registry.add({"all.dims", "any.dims"},
               "(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor", reduction<truth>);
  registry.add("count_nonzero(Tensor self, int? dim=None) -> Tensor", reduction<count>);
  registry.add("count_nonzero.dim_IntList(Tensor self, int[] dim) -> Tensor", reduction<count>);
  registry.add({"max", "min"}, whole, reduction<extreme>);
  registry.add({"median", "nanmedian"}, whole, [](RuleContext& rule, const Tensor& self) {
    return rule.contiguous({}, self.dtype);
  });
  registry.add({"amax", "amin"}, "(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor",
               reduction<extreme>);
  registry.add("aminmax(Tensor self, *, int? dim=None, bool keepdim=False) -> (Tensor, Tensor)",
               two_reductions<extreme, extreme>);
  registry.add({"argmax", "argmin"}, "(Tensor self, int? dim=None, bool keepdim=False) -> Tensor",
               reduction<position>);
  registry.add({"max.dim", "min.dim", "median.dim", "nanmedian.dim"},
               "(Tensor self, int dim, bool keepdim=False) -> (Tensor, Tensor)",
               extreme_with_position);
  registry.add("mode(Tensor self, int dim=-1, bool keepdim=False) -> (Tensor, Tensor)",
               extreme_with_position);
  registry.add("sum_to_size(Tensor self, SymInt[] size) -> Tensor", sum_to_size);
  registry.add(
      "hash_tensor(Tensor self, int[1] dim=[], *, bool keepdim=False, int mode=0) -> Tensor",
      hash_tensor);
  registry.add(
      "segment_reduce(Tensor data, str reduce, *, Tensor? lengths=None, Tensor? indices=None, "
      "Tensor? offsets=None, int axis=0, bool unsafe=False, Scalar? initial=None) -> Tensor",
      segment_reduce);
  registry.add("trace(Tensor self) -> Tensor", [](RuleContext& rule, const Tensor& self) {
    rule.require_rank(self, 2);
    return reduction<sum>(rule, self);
  });
  registry.add({"cumsum", "cumprod"}, "(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
               scan<sum>, Also::in_place);
  registry.add("logcumsumexp(Tensor self, int dim) -> Tensor", scan<mean>);
  registry.add({"cummax", "cummin"}, "(Tensor self, int dim) -> (Tensor, Tensor)",
               [](RuleContext& rule, const Tensor& self, int64_t dim) {
                 return TensorPair{scan<extreme>(rule, self, dim), scan<count>(rule, self, dim)};
               });
  add_moments(registry);
  add_norms(registry);
}

}  // namespace refold::ops
