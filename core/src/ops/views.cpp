// Views that reorder, add, drop or repeat dimensions, or read the elements as another type.
#include "ops/views.h"

#include <algorithm>

#include "call.h"
#include "ops/broadcast.h"
#include "ops/family.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace refold::ops {
namespace {

Tensor same_view(RuleContext&, const Tensor& self) { return self; }

Tensor detach(RuleContext&, const Tensor& self) {
  Tensor result = self;
  result.requires_grad = false;
  return result;
}

Tensor transpose_matrix(RuleContext& rule, const Tensor& self) {
  rule.require_rank(self, 0, 2);
  return transpose(rule, self, 0, -1);
}

Tensor transpose_last(RuleContext& rule, const Tensor& self) {
  rule.require(self.rank() != 1, "expected a matrix or a batch of them, but got {}", self);
  return self.rank() == 0 ? self : transpose(rule, self, -2, -1);
}

Tensor reverse_dims(RuleContext&, const Tensor& self) {
  Tensor result = self;
  std::ranges::reverse(result.sizes);
  std::ranges::reverse(result.strides);
  return result;
}

Tensor squeeze_all(RuleContext& rule, const Tensor& self) {
  Dims dims;
  for (int64_t d = 0; d < self.rank(); ++d) dims.push_back(d);
  return squeeze(rule, self, dims);
}

Tensor squeeze_some(RuleContext& rule, const Tensor& self, List<int64_t> dims) {
  if ((self.conjugate || self.negative) && rule.call().op.schema.parameters[0].written) {
    rule.unsupported("PyTorch rewrites the contents of a lazily conjugated or negated tensor");
  }
  return squeeze(rule, self, dims);
}

template <int64_t rank>
Tensor at_least(RuleContext& rule, const Tensor& self) {
  Tensor result = self;
  while (result.rank() < rank) result = unsqueeze(rule, result, result.rank() == 2 ? 2 : 0);
  return result;
}

template <int64_t rank>
void each_at_least(RuleContext& rule, List<Tensor> tensors) {
  for (const Tensor& tensor : tensors) rule.emit(at_least<rank>(rule, tensor));
}

void broadcast_tensors(RuleContext& rule, List<Tensor> tensors) {
  Sizes sizes;
  for (const Tensor& tensor : tensors) sizes = broadcast(rule, sizes, tensor.sizes);
  for (const Tensor& tensor : tensors) rule.emit(expand(rule, tensor, sizes));
}

void meshgrid(RuleContext& rule, List<Tensor> tensors, std::string_view indexing) {
  rule.require(indexing == "ij" || indexing == "xy", "indexing must be ij or xy, not {}", indexing);
  rule.require(!tensors.empty(), "expected at least one tensor");
  const auto dim_of = [&](int64_t i) {
    return indexing == "xy" && tensors.size() > 1 && i < 2 ? 1 - i : i;
  };
  Sizes sizes(tensors.size(), 1);
  for (int64_t i = 0; i < tensors.size(); ++i) {
    rule.require_rank(tensors[i], 0, 1);
    rule.same_dtype(tensors[0], tensors[i]);
    sizes[dim_of(i)] = tensors[i].numel();
  }
  for (int64_t i = 0; i < tensors.size(); ++i) {
    Sizes alone(tensors.size(), 1);
    alone[dim_of(i)] = sizes[dim_of(i)];
    rule.emit(expand(rule, view(rule, tensors[i], alone), sizes));
  }
}

Tensor as_strided(RuleContext& rule, const Tensor& self, List<Size> sizes, List<Size> strides,
                  std::optional<Size> offset) {
  rule.require(sizes.size() == strides.size(), "the shape {} and the strides {} differ in length",
               sizes, strides);
  Tensor result = self;
  result.sizes = sizes;
  result.strides = strides;
  result.offset = offset.value_or(self.offset);
  return result;
}

Tensor unfold(RuleContext& rule, const Tensor& self, int64_t dim, Size size, Size step) {
  dim = rule.wrap_dim(dim, self.rank());
  const Size length = self.rank() == 0 ? 1 : self.size(dim);
  rule.require(step > 0, "the step must be positive, but is {}", step);
  rule.require((size >= 0) & (size <= length), "a window of {} does not fit {}", size, self);
  Tensor result = self;
  result.sizes.push_back(size);
  result.strides.push_back(self.rank() == 0 ? 1 : self.stride(dim));
  if (self.rank() > 0) {
    result.sizes[dim] = floor_div(length - size, step) + 1;
    result.strides[dim] *= step;
  }
  return result;
}

// The same bytes as elements that are `ratio` times narrower, or wider.
void rescale_strides(RuleContext& rule, Tensor& tensor, int64_t dims, int64_t ratio, bool widens) {
  const auto rescale = [&](Size& value) {
    if (widens) {
      rule.require_equal(mod(value, ratio), 0, "the stride or offset {} is not a multiple of {}",
                         value, ratio);
    }
    value = widens ? floor_div(value, ratio) : value * ratio;
  };
  for (int64_t d = 0; d < dims; ++d) {
    if (!widens || !tensor.sizes[d].is(1)) rescale(tensor.strides[d]);
  }
  rescale(tensor.offset);
}

Tensor view_as_dtype(RuleContext& rule, const Tensor& self, DType dtype) {
  Tensor result = detach(rule, self);
  result.dtype = dtype;
  const int from = element_bytes(self.dtype);
  const int to = element_bytes(dtype);
  if (from == to) return result;
  rule.require(self.rank() > 0, "a tensor without dimensions cannot change its element size");
  rule.require_equal(self.stride(-1), 1, "the last stride must be 1, but is {}", self.stride(-1));
  const int64_t ratio = std::max(from, to) / std::min(from, to);
  rescale_strides(rule, result, self.rank() - 1, ratio, to > from);
  Size& last = result.sizes.back();
  if (to > from)
    rule.require_equal(mod(last, ratio), 0, "the last size of {} is not a multiple of {}", self,
                       ratio);
  last = to > from ? floor_div(last, ratio) : last * ratio;
  return result;
}

Tensor view_as_real(RuleContext& rule, const Tensor& self) {
  rule.require(is_complex(self.dtype), "expected a complex dtype, but got {}", self.dtype);
  Tensor result = self;
  result.dtype = to_real(self.dtype);
  result.conjugate = false;
  rescale_strides(rule, result, self.rank(), 2, false);
  result.sizes.push_back(2);
  result.strides.push_back(1);
  return result;
}

Tensor view_as_complex(RuleContext& rule, const Tensor& self) {
  rule.require(is_floating(self.dtype) && self.dtype != DType::bfloat16,
               "the dtype {} has no complex form", self.dtype);
  rule.require(self.rank() > 0, "expected a tensor with dimensions");
  rule.require((self.size(-1) == 2) & (self.stride(-1) == 1),
               "the last dimension must have size 2 and stride 1: {} with strides {}", self,
               self.strides);
  Tensor result = select(rule, self, -1, 0);
  result.dtype = to_complex(rule, self.dtype);
  rescale_strides(rule, result, result.rank(), 2, true);
  return result;
}

Tensor imaginary_part(RuleContext& rule, const Tensor& self) {
  Tensor result = select(rule, view_as_real(rule, self), -1, 1);
  result.negative = self.negative != self.conjugate;
  return result;
}

}  // namespace

Dims wrap_dims(RuleContext& rule, List<int64_t> dims, int64_t rank) {
  Dims wrapped;
  for (const int64_t given : dims) {
    const int64_t dim = rule.wrap_dim(given, rank);
    rule.require(std::ranges::find(wrapped, dim) == wrapped.end(), "dimension {} is repeated in {}",
                 dim, dims);
    wrapped.push_back(dim);
  }
  return wrapped;
}

Tensor permute(RuleContext& rule, const Tensor& self, List<int64_t> dims) {
  rule.require(dims.size() == self.rank(), "the order {} does not suit {}", dims, self);
  Tensor result = self;
  int64_t to = 0;
  for (const int64_t from : wrap_dims(rule, dims, self.rank())) {
    result.sizes[to] = self.sizes[from];
    result.strides[to++] = self.strides[from];
  }
  return result;
}

Tensor transpose(RuleContext& rule, const Tensor& self, int64_t dim0, int64_t dim1) {
  dim0 = rule.wrap_dim(dim0, self.rank());
  dim1 = rule.wrap_dim(dim1, self.rank());
  Tensor result = self;
  if (dim0 != dim1) {
    std::swap(result.sizes[dim0], result.sizes[dim1]);
    std::swap(result.strides[dim0], result.strides[dim1]);
  }
  return result;
}

Tensor movedim(RuleContext& rule, const Tensor& self, List<int64_t> from, List<int64_t> to) {
  rule.require(from.size() == to.size(), "the source {} and the destination {} differ in length",
               from, to);
  const Dims sources = wrap_dims(rule, from, self.rank());
  const Dims targets = wrap_dims(rule, to, self.rank());
  if (self.rank() == 0) return self;
  Dims order(self.rank(), -1);
  for (int64_t i = 0; i < sources.size(); ++i) order[targets[i]] = sources[i];
  for (int64_t d = 0; d < self.rank(); ++d) {
    if (std::ranges::find(sources, d) == sources.end()) *std::ranges::find(order, -1) = d;
  }
  return permute(rule, self, order);
}

Tensor unsqueeze(RuleContext& rule, const Tensor& self, int64_t dim) {
  dim = rule.wrap_dim(dim, self.rank() + 1);
  Tensor result = self;
  result.sizes.insert(dim, 1);
  result.strides.insert(dim, dim < self.rank() ? self.size(dim) * self.stride(dim) : 1);
  return result;
}

Tensor squeeze(RuleContext& rule, const Tensor& self, List<int64_t> dims) {
  const Dims chosen = wrap_dims(rule, dims, self.rank());
  Tensor result = self;
  for (int64_t d = self.rank() - 1; d >= 0; --d) {
    if (std::ranges::find(chosen, d) == chosen.end() || !is_one(self.size(d))) continue;
    result.sizes.erase(d);
    result.strides.erase(d);
  }
  return result;
}

Tensor expand(RuleContext& rule, const Tensor& self, List<Size> sizes) {
  const char* const message = "cannot expand {} to {}";
  const int64_t added = sizes.size() - self.rank();
  rule.require(added >= 0, message, self, sizes);
  Tensor result = self;
  result.sizes = sizes;
  result.strides = Sizes(sizes.size(), 0);
  for (int64_t d = sizes.size() - 1; d >= 0 && self.rank() > 0; --d) {
    const Size own = d >= added ? self.size(d - added) : 1;
    if (sizes[d].is(-1) && d >= added) result.sizes[d] = own;
    const Size target = result.sizes[d];
    if (!own.is(target) && !known(own == target) && is_one(own)) continue;
    rule.require_equal(own, target, message, self, sizes);
    result.strides[d] =
        d >= added ? self.stride(d - added) : result.sizes[d + 1] * result.strides[d + 1];
  }
  for (const Size size : result.sizes) rule.require(size >= 0, message, self, sizes);
  return result;
}

Tensor diagonal(RuleContext& rule, const Tensor& self, int64_t offset, int64_t dim1, int64_t dim2) {
  const Dims dims = wrap_dims(rule, {dim1, dim2}, self.rank());
  const int64_t skipped = offset >= 0 ? dims[1] : dims[0];
  const int64_t whole = offset >= 0 ? dims[0] : dims[1];
  const Size distance = max(Size(offset), -Size(offset));
  const Size length = max(min(self.size(whole), self.size(skipped) - distance), 0);
  Tensor result = self;
  if (!length.is(0)) result.offset += distance * self.stride(skipped);
  for (const int64_t d : {std::max(skipped, whole), std::min(skipped, whole)}) {
    result.sizes.erase(d);
    result.strides.erase(d);
  }
  result.sizes.push_back(length);
  result.strides.push_back(self.stride(skipped) + self.stride(whole));
  return result;
}

Tensor untracked_view(RuleContext& rule, Tensor view) {
  view.requires_grad &= rule.call().records_grad;
  return view;
}

Tensor conj(RuleContext&, const Tensor& self) {
  Tensor result = self;
  result.conjugate = is_complex(self.dtype) && !self.conjugate;
  return result;
}

void add_views(Registry& registry) {
  constexpr Also both = Also::in_place_and_copy;
  const char* const plain = "(Tensor(a) self) -> Tensor(a)";
  registry.add({"alias", "lift_fresh"}, plain, same_view, Also::copy);
  registry.add({"positive"}, plain, same_view);
  registry.add({"detach"}, plain, detach, both);
  registry.add({"t"}, plain, transpose_matrix, both);
  registry.add({"mT"}, plain, transpose_last);
  registry.add({"numpy_T"}, plain, reverse_dims);
  registry.add({"mH", "adjoint"}, plain, [](RuleContext& rule, const Tensor& self) {
    return conj(rule, transpose_last(rule, self));
  });
  registry.add({"matrix_H"}, plain, [](RuleContext& rule, const Tensor& self) {
    return conj(rule, transpose_last(rule, transpose_matrix(rule, transpose_matrix(rule, self))));
  });
  registry.add({"conj", "_conj"}, plain, conj);
  registry.add({"_neg_view"}, plain, [](RuleContext&, const Tensor& self) {
    Tensor result = self;
    result.negative = !self.negative;
    return result;
  });
  registry.add({"real"}, plain, [](RuleContext& rule, const Tensor& self) {
    return is_complex(self.dtype) ? select(rule, view_as_real(rule, self), -1, 0) : self;
  });
  registry.add({"imag"}, plain, imaginary_part);
  registry.add({"view_as_real"}, plain, view_as_real, Also::copy);
  registry.add({"view_as_complex"}, plain, view_as_complex, Also::copy);
  registry.add("view.dtype(Tensor(a) self, ScalarType dtype) -> Tensor(a)", view_as_dtype,
               Traits::no_grad, Also::copy);
  registry.add("permute(Tensor(a) self, int[] dims) -> Tensor(a)", permute, Also::copy);
  const char* const two_dims = "(Tensor(a) self, int dim0, int dim1) -> Tensor(a)";
  registry.add({"transpose.int"}, two_dims, transpose, Also::copy);
  registry.add_with_in_place("swapdims", "transpose_", two_dims, transpose);
  registry.add("swapaxes(Tensor(a) self, int axis0, int axis1) -> Tensor(a)", transpose,
               Also::in_place);
  registry.add({"movedim.int", "moveaxis.int"},
               "(Tensor(a) self, int source, int destination) -> Tensor(a)", movedim);
  registry.add({"movedim.intlist", "moveaxis.intlist"},
               "(Tensor(a) self, int[] source, int[] destination) -> Tensor(a)", movedim);
  registry.add("unsqueeze(Tensor(a) self, int dim) -> Tensor(a)", unsqueeze, both);
  registry.add({"squeeze"}, plain, squeeze_all, both);
  registry.add("squeeze.dim(Tensor(a) self, int dim) -> Tensor(a)", squeeze_some, both);
  registry.add("squeeze.dims(Tensor(a) self, int[] dim) -> Tensor(a)", squeeze_some, both);
  registry.add("expand(Tensor(a) self, SymInt[] size, *, bool implicit=False) -> Tensor(a)", expand,
               Also::copy);
  registry.add("broadcast_to(Tensor(a) self, SymInt[] size) -> Tensor(a)", expand);
  registry.add(
      "expand_as(Tensor(a) self, Tensor other) -> Tensor(a)",
      [](RuleContext& rule, const Tensor& self, const Tensor& other) {
        return expand(rule, self, other.sizes);
      },
      Traits::mixed_devices);
  registry.add("diagonal(Tensor(a) self, int offset=0, int dim1=0, int dim2=1) -> Tensor(a)",
               diagonal, Also::copy);
  registry.add(
      "linalg_diagonal(Tensor(a) A, *, int offset=0, int dim1=-2, int dim2=-1) -> Tensor(a)",
      diagonal);
  registry.add(
      "as_strided(Tensor(a) self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None) -> "
      "Tensor(a)",
      as_strided, both);
  registry.add(
      "_reshape_alias(Tensor(a) self, SymInt[] size, SymInt[] stride) -> Tensor(a)",
      [](RuleContext& rule, const Tensor& self, List<Size> sizes, List<Size> strides) {
        return as_strided(rule, self, sizes, strides, std::nullopt);
      },
      Also::copy);
  registry.add("unfold(Tensor(a) self, int dimension, int size, int step) -> Tensor(a)", unfold,
               Also::copy);
  registry.add("atleast_1d(Tensor self) -> Tensor", at_least<1>);
  registry.add("atleast_2d(Tensor self) -> Tensor", at_least<2>);
  registry.add("atleast_3d(Tensor self) -> Tensor", at_least<3>);
  const char* const lists = "(Tensor[] tensors) -> Tensor[]";
  registry.add({"atleast_1d.Sequence"}, lists, each_at_least<1>);
  registry.add({"atleast_2d.Sequence"}, lists, each_at_least<2>);
  registry.add({"atleast_3d.Sequence"}, lists, each_at_least<3>);
  registry.add({"broadcast_tensors"}, lists, broadcast_tensors);
  registry.add({"meshgrid"}, lists,
               [](RuleContext& rule, List<Tensor> tensors) { meshgrid(rule, tensors, "ij"); });
  registry.add("meshgrid.indexing(Tensor[] tensors, *, str indexing) -> Tensor[]", meshgrid);
}

}  // namespace refold::ops
