// Giving the same elements another shape: as a view where the strides allow one.
#include <algorithm>

#include "ops/copies.h"
#include "ops/family.h"
#include "ops/strides.h"
#include "ops/views.h"

namespace refold::ops {
namespace {

// Fills in the one size that may be -1.
Sizes infer_sizes(RuleContext& rule, List<Size> given, List<Size> from) {
  const char* const message = "the shape {} does not hold the elements of {}";
  Sizes sizes(given);
  Size* inferred = nullptr;
  Size others = 1;
  for (Size& size : sizes) {
    if (size.is(-1)) {
      rule.require(inferred == nullptr, "only one size of {} can be inferred", given);
      inferred = &size;
    } else {
      rule.require(size >= 0, "the shape {} has a negative size", given);
      others *= size;
    }
  }
  const Size count = product(from);
  if (inferred == nullptr) {
    rule.require_equal(others, count, message, given, from);
  } else {
    rule.require(others != 0, "the -1 in {} could be any size", given);
    rule.require_equal(mod(count, others), 0, message, given, from);
    *inferred = floor_div(count, others);
  }
  return sizes;
}

// The old dimensions fall into runs that are contiguous within themselves. A view exists when the
// new dimensions split at the same element counts.
std::optional<Sizes> view_strides(const Tensor& self, List<Size> sizes) {
  if (self.rank() == 0) return Sizes(sizes.size(), 1);
  const auto is_symbolic = [](Size size) { return size.is_symbolic(); };
  if (std::ranges::any_of(self.sizes, is_symbolic) && is_known_contiguous(self)) {
    return contiguous_strides(sizes);
  }
  if (known(self.numel() == 0)) {
    return same_sizes(self.sizes, sizes) ? self.strides : contiguous_strides(sizes);
  }
  Sizes strides(sizes.size(), 1);
  int64_t next = sizes.size() - 1;
  Size base = self.strides.back();
  Size in_run = 1;
  for (int64_t d = self.rank() - 1; d >= 0; --d) {
    in_run *= self.sizes[d];
    if (d > 0 &&
        (self.sizes[d - 1].is(1) || decide_or(self.strides[d - 1] == in_run * base, false) ||
         is_one(self.sizes[d - 1]))) {
      continue;
    }
    Size covered = 1;
    for (; next >= 0 && (sizes[next].is(1) || !decide_or(covered >= in_run, false)); --next) {
      strides[next] = covered * base;
      covered *= sizes[next];
    }
    if (d > 0 && !decide_or(covered == in_run, false)) return std::nullopt;
    if (d > 0) base = self.strides[d - 1];
    in_run = 1;
  }
  return strides;
}

Tensor with_shape(const Tensor& self, const Sizes& sizes, const Sizes& strides) {
  Tensor result = self;
  result.sizes = sizes;
  result.strides = strides;
  return result;
}

Tensor unflatten(RuleContext& rule, const Tensor& self, int64_t dim, List<Size> parts) {
  rule.require(self.rank() > 0 && !parts.empty(), "cannot unflatten {} into {}", self, parts);
  dim = rule.wrap_dim(dim, self.rank());
  Sizes sizes(self.sizes.first(dim));
  sizes.append(infer_sizes(rule, parts, {self.size(dim)}));
  sizes.append(self.sizes.drop_first(dim + 1));
  return view(rule, self, sizes);
}

template <Tensor (*change)(RuleContext&, const Tensor&, List<Size>)>
Tensor shaped_as(RuleContext& rule, const Tensor& self, const Tensor& other) {
  return change(rule, self, other.sizes);
}

Tensor resize(RuleContext& rule, const Tensor& self, List<Size> sizes,
              std::optional<MemoryFormat> format) {
  if (!format && same_sizes(self.sizes, sizes)) return self;
  const Tensor model =
      in_format(rule, sizes, self.dtype, format.value_or(MemoryFormat::contiguous_format));
  return with_shape(self, model.sizes, model.strides);
}

}  // namespace

Tensor view(RuleContext& rule, const Tensor& self, List<Size> sizes) {
  const Sizes inferred = infer_sizes(rule, sizes, self.sizes);
  const std::optional<Sizes> strides = view_strides(self, inferred);
  rule.require(strides.has_value(), "{} with strides {} has no view of shape {}; use reshape", self,
               self.strides, inferred);
  return with_shape(self, inferred, *strides);
}

Tensor reshape(RuleContext& rule, const Tensor& self, List<Size> sizes) {
  const Sizes inferred = infer_sizes(rule, sizes, self.sizes);
  const std::optional<Sizes> strides = view_strides(self, inferred);
  return strides ? with_shape(self, inferred, *strides) : rule.contiguous(inferred, self.dtype);
}

Tensor flatten(RuleContext& rule, const Tensor& self, int64_t start_dim, int64_t end_dim) {
  const int64_t first = rule.wrap_dim(start_dim, self.rank());
  const int64_t last = rule.wrap_dim(end_dim, self.rank());
  rule.require(first <= last, "dimension {} comes after {}", start_dim, end_dim);
  if (self.rank() == 0) return reshape(rule, self, {1});
  if (first == last) return self;
  Sizes sizes(self.sizes.first(first));
  sizes.push_back(product(self.sizes.first(last + 1).drop_first(first)));
  sizes.append(self.sizes.drop_first(last + 1));
  return reshape(rule, self, sizes);
}

void add_reshape(Registry& registry) {
  registry.add("view(Tensor(a) self, SymInt[] size) -> Tensor(a)", view);
  // Unlike the other copies of a view, it takes any strides.
  registry.add("view_copy(Tensor self, SymInt[] size) -> Tensor",
               [](RuleContext& rule, const Tensor& self, List<Size> sizes) {
                 return rule.contiguous(infer_sizes(rule, sizes, self.sizes), self.dtype);
               });
  registry.add("_unsafe_view(Tensor self, SymInt[] size) -> Tensor",
               [](RuleContext& rule, const Tensor& self, List<Size> sizes) {
                 return untracked_view(rule, view(rule, self, sizes));
               });
  registry.add("reshape(Tensor(a) self, SymInt[] shape) -> Tensor(a)", reshape);
  const char* const as_other = "(Tensor(a) self, Tensor other) -> Tensor(a)";
  registry.add({"view_as"}, as_other, shaped_as<view>, Traits::mixed_devices);
  registry.add({"reshape_as"}, as_other, shaped_as<reshape>, Traits::mixed_devices);
  registry.add("flatten.using_ints(Tensor(a) self, int start_dim=0, int end_dim=-1) -> Tensor(a)",
               flatten);
  registry.add("unflatten.int(Tensor(a) self, int dim, SymInt[] sizes) -> Tensor(a)", unflatten);
  registry.add("ravel(Tensor(a) self) -> Tensor(a)", [](RuleContext& rule, const Tensor& self) {
    return view(rule, contiguous(rule, self), {self.numel()});
  });
  registry.add(
      "resize_(Tensor(a!) self, SymInt[] size, *, MemoryFormat? memory_format=None) -> Tensor(a!)",
      resize);
}

}  // namespace refold::ops
