// Sorting, order statistics and searches.
#include "ops/family.h"
#include "ops/gradients.h"
#include "ops/options.h"
#include "ops/promotion.h"
#include "ops/reductions.h"
#include "ops/strides.h"
#include "ops/views.h"

namespace refold::ops {
namespace {

TensorPair sort(RuleContext& rule, const Tensor& self) {
  const Argument dim = argument_named(rule, "dim");
  if (dim.kind() == ArgumentKind::integer) rule.wrap_dim(dim.integer(), self.rank());
  require_real(rule, self);
  return {rule.like(self, self.dtype), rule.like(self, DType::int64)};
}

template <size_t part>
Tensor part_of_sort(RuleContext& rule, const Tensor& self) {
  return sort(rule, self)[part];
}

TensorPair with_positions(RuleContext& rule, List<Size> sizes, DType dtype) {
  return {rule.contiguous(sizes, dtype), rule.contiguous(sizes, DType::int64)};
}

void require_among(RuleContext& rule, const Tensor& self, Size k, int64_t least, int64_t dim) {
  dim = rule.wrap_dim(dim, self.rank());
  const char* const message = "k = {} is out of range for dimension {} of {}";
  rule.require(k >= least, message, k, dim, self);
  rule.require(k <= (self.rank() == 0 ? 1 : self.size(dim)), message, k, dim, self);
}

TensorPair topk(RuleContext& rule, const Tensor& self, Size k, int64_t dim) {
  require_among(rule, self, k, 0, dim);
  Sizes sizes = self.sizes;
  if (self.rank() > 0) sizes[rule.wrap_dim(dim, self.rank())] = k;
  return with_positions(rule, sizes, self.dtype);
}

TensorPair kthvalue(RuleContext& rule, const Tensor& self, Size k, int64_t dim, bool keepdim) {
  require_among(rule, self, k, 1, dim);
  return with_positions(rule, reduced_sizes(rule, self, {dim}, keepdim), self.dtype);
}

Tensor quantile(RuleContext& rule, const Tensor& self, const Argument& q,
                std::optional<int64_t> dim, bool keepdim, std::string_view interpolation) {
  require_floating(rule, self);
  require_nonempty_dims(rule, self, {});
  require_probability(rule, "q");
  require_one_of(rule, "interpolation", {"linear", "lower", "higher", "midpoint", "nearest"});
  Sizes sizes = reduced_sizes(rule, self, dim ? Dims{*dim} : Dims(), keepdim);
  if (!q.is_tensor()) return rule.contiguous(sizes, self.dtype);
  const Tensor& levels = rule.tensors()[1];
  rule.require_rank(levels, 0, 1);
  sizes.append(levels.sizes);
  // The levels come first in the shape, but last in memory.
  Tensor result = rule.contiguous(sizes, rule.same_dtype(self, levels));
  if (levels.rank() == 1) result = movedim(rule, result, {-1}, {0});
  return with_grad_from(result, {&self, interpolation == "linear" ? &levels : nullptr});
}

Tensor searchsorted(RuleContext& rule, const Tensor& sorted, const Tensor& values, bool is_int32) {
  rule.require(sorted.rank() > 0, "the boundaries need a dimension");
  require_one_of(rule, "side", {"left", "right"});
  if (argument_named(rule, "sorter").is_tensor())
    rule.require_shape(rule.tensors().back(), sorted.sizes);
  if (sorted.rank() > 1) {
    rule.require(values.rank() == sorted.rank() &&
                     same_sizes(values.sizes.drop_last(1), sorted.sizes.drop_last(1)),
                 "{} and {} differ before their last dimension", sorted, values);
  }
  return rule.contiguous(values.sizes, is_int32 ? DType::int32 : DType::int64);
}

Tensor histc(RuleContext& rule, const Tensor& self, Size bins) {
  rule.require(bins > 0, "the number of bins must be positive, but is {}", bins);
  require_ordered(rule, argument_named(rule, "min"), argument_named(rule, "max"));
  return rule.contiguous({bins}, self.dtype);
}

}  // namespace

void add_sorting(Registry& registry) {
  registry.add("sort(Tensor self, int dim=-1, bool descending=False) -> (Tensor, Tensor)", sort);
  registry.add(
      "sort.stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False) -> (Tensor, "
      "Tensor)",
      sort);
  registry.add("msort(Tensor self) -> Tensor", part_of_sort<0>);
  registry.add("argsort(Tensor self, int dim=-1, bool descending=False) -> Tensor",
               part_of_sort<1>);
  registry.add(
      "argsort.stable(Tensor self, *, bool stable, int dim=-1, bool descending=False) -> Tensor",
      part_of_sort<1>);
  registry.add(
      "topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True) -> (Tensor, "
      "Tensor)",
      topk);
  registry.add(
      "kthvalue(Tensor self, SymInt k, int dim=-1, bool keepdim=False) -> (Tensor, Tensor)",
      kthvalue);
  registry.add({"quantile", "nanquantile"},
               "(Tensor self, Tensor q, int? dim=None, bool keepdim=False, *, str "
               "interpolation='linear') -> Tensor",
               quantile);
  registry.add({"quantile.scalar", "nanquantile.scalar"},
               "(Tensor self, float q, int? dim=None, bool keepdim=False, *, str "
               "interpolation='linear') -> Tensor",
               quantile);
  registry.add(
      "searchsorted.Tensor(Tensor sorted_sequence, Tensor self, *, bool out_int32=False, bool "
      "right=False, str? side=None, Tensor? sorter=None) -> Tensor",
      searchsorted);
  registry.add(
      "bucketize.Tensor(Tensor self, Tensor boundaries, *, bool out_int32=False, bool right=False) "
      "-> Tensor",
      [](RuleContext& rule, const Tensor& self, const Tensor& boundaries, bool is_int32) {
        rule.require_rank(boundaries, 1);
        return searchsorted(rule, boundaries, self, is_int32);
      });
  const Rule isin = [](RuleContext& rule, const Tensor& elements) {
    return rule.contiguous(elements.sizes, DType::boolean);
  };
  registry.add(
      "isin.Tensor_Tensor(Tensor elements, Tensor test_elements, *, bool assume_unique=False, bool "
      "invert=False) -> Tensor",
      isin);
  registry.add(
      "isin.Tensor_Scalar(Tensor elements, Scalar test_element, *, bool assume_unique=False, bool "
      "invert=False) -> Tensor",
      isin);
  registry.add("histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0) -> Tensor", histc,
               Traits::no_grad);
}

}  // namespace refold::ops
