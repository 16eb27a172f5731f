// Reading and writing at positions along one dimension, or in the flattened tensor: gather,
// scatter, the `index_*` family, take and put. A tensor without dimensions counts as a vector of
// one.
#include <algorithm>

#include "ops/broadcast.h"
#include "ops/family.h"
#include "ops/indexing.h"
#include "ops/strides.h"
#include "ops/views.h"

namespace refold::ops {
namespace {

Sizes at_least_vector(const Tensor& tensor) { return tensor.rank() == 0 ? Sizes{1} : tensor.sizes; }

/// Fails unless `index` has the rank of `other` and is no larger, except along `free_dim`.
void require_index_within(RuleContext& rule, const Tensor& index, const Tensor& other,
                          int64_t free_dim) {
  if (is_empty(index)) return;
  require_index_dtype(rule, index);
  const Sizes positions = at_least_vector(index);
  const Sizes limits = at_least_vector(other);
  rule.require(positions.size() == limits.size(), "the index {} must have the rank of {}", index,
               other);
  for (int64_t dim = 0; dim < positions.size(); ++dim) {
    if (dim == free_dim) {
      rule.require(!known(limits[dim] == 0), "dimension {} of {} is empty", dim, other);
    } else {
      rule.require(positions[dim] <= limits[dim], "the index {} is larger than {} in dimension {}",
                   index, other, dim);
    }
  }
}

void require_reduction_name(RuleContext& rule, std::string_view name,
                            List<std::string_view> known_names) {
  rule.require(std::find(known_names.begin(), known_names.end(), name) != known_names.end(),
               "unknown reduction '{}'", name);
}

Tensor gather(RuleContext& rule, const Tensor& self, int64_t dim, const Tensor& index) {
  require_index_within(rule, index, self, rule.wrap_dim(dim, self.rank()));
  return rule.contiguous(index.sizes, self.dtype);
}

Tensor scatter_value(RuleContext& rule, const Tensor& self, int64_t dim, const Tensor& index) {
  require_index_within(rule, index, self, rule.wrap_dim(dim, self.rank()));
  return rule.contiguous(self.sizes, self.dtype);
}

Tensor scatter(RuleContext& rule, const Tensor& self, int64_t dim, const Tensor& index,
               const Tensor& source) {
  rule.same_dtype(self, source);
  require_index_within(rule, index, source, -1);
  return scatter_value(rule, self, dim, index);
}

Tensor scatter_with_operation(RuleContext& rule, const Tensor& self, int64_t dim,
                              const Tensor& index, const Argument& source, std::string_view name) {
  require_reduction_name(rule, name, {"add", "multiply"});
  return source.is_tensor() ? scatter(rule, self, dim, index, rule.tensors().back())
                            : scatter_value(rule, self, dim, index);
}

Tensor scatter_reduce(RuleContext& rule, const Tensor& self, int64_t dim, const Tensor& index,
                      const Tensor& source, std::string_view name) {
  require_reduction_name(rule, name, {"sum", "prod", "mean", "amax", "amin", "max", "min"});
  return scatter(rule, self, dim, index, source);
}

/// The shape of the slices of `self` at the positions in a vector.
Sizes slices_sizes(RuleContext& rule, const Tensor& self, int64_t dim, const Tensor& index) {
  dim = rule.wrap_dim(dim, self.rank());
  rule.require(index.rank() <= 1, "the index must be a vector, got {}", index);
  require_index_dtype(rule, index);
  if (self.rank() == 0) return {};
  if (known(self.size(dim) == 0))
    rule.require(index.numel() == 0, "dimension {} of {} is empty", dim, self);
  Sizes sizes = self.sizes;
  sizes[dim] = index.numel();
  return sizes;
}

Tensor index_select(RuleContext& rule, const Tensor& self, int64_t dim, const Tensor& index) {
  if (self.rank() == 0)
    rule.require_equal(index.numel(), 1, "a scalar takes one index, got {}", index);
  return rule.contiguous(slices_sizes(rule, self, dim, index), self.dtype);
}

Tensor index_add(RuleContext& rule, const Tensor& self, int64_t dim, const Tensor& index,
                 const Tensor& source) {
  rule.require_shape(source, index_select(rule, self, dim, index).sizes);
  return rule.contiguous(self.sizes, rule.same_dtype(self, source));
}

Tensor index_copy(RuleContext& rule, const Tensor& self, int64_t dim, const Tensor& index,
                  const Tensor& source) {
  require_dtype(rule, index, DType::int64);
  const Sizes slices = slices_sizes(rule, self, dim, index);
  if (self.rank() > 0 && source.rank() > 0) {
    rule.require_shape(source, slices);
  } else {
    rule.require(self.rank() <= 1 && source.rank() <= 1, "ranks differ: {} and {}", self, source);
    rule.require_equal(index.numel(), source.numel(), "the index {} does not fit the source {}",
                       index, source);
  }
  return rule.contiguous(self.sizes, rule.same_dtype(self, source));
}

Tensor index_reduce(RuleContext& rule, const Tensor& self, int64_t dim, const Tensor& index,
                    const Tensor& source, std::string_view name) {
  require_reduction_name(rule, name, {"prod", "mean", "amax", "amin"});
  return index_add(rule, self, dim, index, source);
}

Tensor index_fill(RuleContext& rule, const Tensor& self, int64_t dim, const Tensor& index,
                  const Argument& value) {
  require_dtype(rule, index, DType::int64);
  slices_sizes(rule, self, dim, index);
  const Tensor filler = value.is_tensor() ? rule.tensors().back() : number(rule, value);
  rule.require(filler.rank() == 0, "the value must have no dimensions, got {}", filler);
  if (!is_complex(self.dtype)) require_real(rule, filler);
  return rule.like(self, self.dtype);
}

Tensor take(RuleContext& rule, const Tensor& self, const Tensor& index) {
  require_dtype(rule, index, DType::int64);
  if (known(self.numel() == 0))
    rule.require(index.numel() == 0, "the tensor {} is empty, but the index is {}", self, index);
  return rule.contiguous(index.sizes, self.dtype);
}

Tensor put(RuleContext& rule, const Tensor& self, const Tensor& index, const Tensor& source) {
  take(rule, self, index);
  rule.require_equal(index.numel(), source.numel(), "the index {} does not fit the source {}",
                     index, source);
  return rule.like(self, rule.same_dtype(self, source));
}

Tensor take_along_dim(RuleContext& rule, const Tensor& self, const Tensor& index,
                      std::optional<int64_t> dim) {
  if (!dim) return take(rule, view(rule, self, {-1}), view(rule, index, {-1}));
  require_dtype(rule, index, DType::int64);
  rule.require(self.rank() == index.rank(), "ranks differ: {} and {}", self, index);
  Sizes sizes = self.sizes;
  sizes[rule.wrap_dim(*dim, self.rank())] = index.size(*dim);
  return rule.contiguous(broadcast(rule, sizes, index.sizes), self.dtype);
}

Tensor masked_scatter(RuleContext& rule, const Tensor& self, const Tensor& mask,
                      const Tensor& source) {
  require_dtype(rule, mask, DType::boolean);
  return rule.contiguous(broadcast(rule, self.sizes, mask.sizes), rule.same_dtype(self, source));
}

}  // namespace

#define REFOLD_ALONG "(Tensor self, int dim, Tensor index"

void add_scatter(Registry& registry) {
  registry.add("gather" REFOLD_ALONG ", *, bool sparse_grad=False) -> Tensor", gather);
  registry.add({"scatter.src", "scatter_add"}, REFOLD_ALONG ", Tensor src) -> Tensor", scatter,
               Also::in_place);
  registry.add("scatter.value" REFOLD_ALONG ", Scalar value) -> Tensor", scatter_value,
               Also::in_place);
  registry.add("scatter.reduce" REFOLD_ALONG ", Tensor src, *, str reduce) -> Tensor",
               scatter_with_operation, Also::in_place);
  registry.add("scatter.value_reduce" REFOLD_ALONG ", Scalar value, *, str reduce) -> Tensor",
               scatter_with_operation, Also::in_place);
  registry.add("scatter_reduce.two" REFOLD_ALONG
               ", Tensor src, str reduce, *, bool include_self=True) -> Tensor",
               scatter_reduce, Also::in_place);

  registry.add("index_select" REFOLD_ALONG ") -> Tensor", index_select);
  registry.add("index_add" REFOLD_ALONG ", Tensor source, *, Scalar alpha=1) -> Tensor", index_add,
               Also::in_place);
  registry.add("index_copy" REFOLD_ALONG ", Tensor source) -> Tensor", index_copy, Also::in_place);
  registry.add("index_reduce" REFOLD_ALONG
               ", Tensor source, str reduce, *, bool include_self=True) -> Tensor",
               index_reduce, Also::in_place);
  registry.add("index_fill.int_Scalar" REFOLD_ALONG ", Scalar value) -> Tensor", index_fill,
               Also::in_place);
  registry.add("index_fill.int_Tensor" REFOLD_ALONG ", Tensor value) -> Tensor", index_fill,
               Also::in_place);

  registry.add("take(Tensor self, Tensor index) -> Tensor", take);
  registry.add("take_along_dim(Tensor self, Tensor indices, int? dim=None) -> Tensor",
               take_along_dim);
  registry.add("put(Tensor self, Tensor index, Tensor source, bool accumulate=False) -> Tensor",
               put, Also::in_place);
  registry.add("masked_scatter(Tensor self, Tensor mask, Tensor source) -> Tensor", masked_scatter,
               Also::in_place);
  registry.add("masked_scatter_backward(Tensor grad_output, Tensor mask, SymInt[] sizes) -> Tensor",
               [](RuleContext& rule, const Tensor& grad, Unused /*mask*/, List<Size> sizes) {
                 return rule.contiguous(sizes, grad.dtype);
               });
}

#undef REFOLD_ALONG

}  // namespace refold::ops
