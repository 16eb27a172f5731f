// Copies, casts and fills.
#include "ops/copies.h"

#include "devices.h"
#include "ops/broadcast.h"
#include "ops/family.h"
#include "ops/options.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace refold::ops {
namespace {

Tensor to_copy(RuleContext& rule, const Tensor& self) {
  const DType dtype = dtype_option(rule).value_or(self.dtype);
  return with_options(rule, like_in_format(rule, self, dtype, format_option(rule)));
}

// `to` returns its argument when there is nothing to change.
Tensor convert(RuleContext& rule, const Tensor& self, DType dtype, Device device) {
  const MemoryFormat format = format_option(rule);
  if (dtype == self.dtype && detail::same_device(device, self.device) &&
      !argument_named(rule, "copy").boolean() &&
      (format == MemoryFormat::preserve_format || format == suggest_memory_format(self))) {
    return self;
  }
  Tensor result = like_in_format(rule, self, dtype, format);
  result.device = device;
  result.requires_grad = result.requires_grad && self.requires_grad;
  return result;
}

Tensor to_options(RuleContext& rule, const Tensor& self) {
  return convert(rule, self, dtype_option(rule).value_or(self.dtype),
                 with_options(rule, self).device);
}

Tensor to_other(RuleContext& rule, const Tensor& self, const Tensor& other) {
  return convert(rule, self, other.dtype, other.device);
}

Tensor copy_from(RuleContext& rule, const Tensor& self, const Tensor& source) {
  require_expandable(rule, source, self.sizes);
  return clone_preserving_strides(rule, self);
}

Tensor filled(RuleContext& rule, const Tensor& self) {
  if (rule.tensors().size() > 1) rule.require_rank(rule.tensors()[1], 0);
  return rule.like(self, self.dtype);
}

// Unlike other writes, a fill may go to elements that share memory.
Tensor fill_in_place(RuleContext& rule, const Tensor& self) {
  filled(rule, self);
  return rule.write(self);
}

template <bool Tensor::* bit>
Tensor resolve(RuleContext& rule, const Tensor& self) {
  return self.*bit ? rule.like(self, self.dtype) : self;
}

}  // namespace

Tensor clone(RuleContext& rule, const Tensor& self, MemoryFormat format) {
  return like_in_format(rule, self, self.dtype, format);
}

Tensor contiguous(RuleContext& rule, const Tensor& self, MemoryFormat format) {
  return is_contiguous(self, format) ? self : in_format(rule, self.sizes, self.dtype, format);
}

Tensor cast(RuleContext& rule, const Tensor& self, DType dtype) {
  if (dtype == self.dtype) return self;
  Tensor result = rule.like(self, dtype);
  result.device = self.device;
  return result;
}

void add_copies(Registry& registry) {
  registry.add("clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor", to_copy);
  registry.add("_to_copy(Tensor self, *, " REFOLD_TENSOR_OPTIONS
               ", bool non_blocking=False, MemoryFormat? memory_format=None) -> Tensor",
               to_copy);
  registry.add(
      "contiguous(Tensor(a) self, *, MemoryFormat memory_format=contiguous_format) -> Tensor(a)",
      contiguous);
#define REFOLD_TO_FLAGS \
  "bool non_blocking=False, bool copy=False, MemoryFormat? memory_format=None) -> Tensor(a)"
  registry.add("to.dtype(Tensor(a) self, ScalarType dtype, " REFOLD_TO_FLAGS, to_options);
  registry.add("to.device(Tensor(a) self, Device device, ScalarType dtype, " REFOLD_TO_FLAGS,
               to_options);
  registry.add("to.dtype_layout(Tensor(a) self, *, " REFOLD_TENSOR_OPTIONS ", " REFOLD_TO_FLAGS,
               to_options);
  registry.add("to.other(Tensor(a) self, Tensor other, " REFOLD_TO_FLAGS, to_other,
               Traits::mixed_devices);
  registry.add("type_as(Tensor self, Tensor other) -> Tensor", to_other, Traits::mixed_devices);
  registry.add("chalf(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor",
               [](RuleContext& rule, const Tensor& self) {
                 return convert(rule, self, DType::complex32, self.device);
               });
  registry.add("prims::convert_element_type(Tensor a, ScalarType dtype) -> Tensor",
               [](RuleContext& rule, const Tensor& self, DType dtype) {
                 // It copies the flag, also where grad mode is off.
                 Tensor result = rule.like(self, dtype);
                 result.requires_grad = self.requires_grad;
                 return result;
               });
  registry.add("copy(Tensor self, Tensor src, bool non_blocking=False) -> Tensor", copy_from,
               Traits::mixed_devices, Also::in_place);
  registry.add("fill.Scalar(Tensor self, Scalar value) -> Tensor", filled);
  registry.add("fill.Tensor(Tensor self, Tensor value) -> Tensor", filled, Traits::mixed_devices);
  registry.add("zero(Tensor self) -> Tensor", filled);
  registry.add("fill_.Scalar(Tensor(a!) self, Scalar value) -> Tensor(a!)", fill_in_place);
  registry.add("fill_.Tensor(Tensor(a!) self, Tensor value) -> Tensor(a!)", fill_in_place,
               Traits::mixed_devices);
  registry.add("fill_diagonal_(Tensor(a!) self, Scalar fill_value, bool wrap=False) -> Tensor(a!)",
               [](RuleContext& rule, const Tensor& self) {
                 rule.require_rank(self, 2, INT64_MAX);
                 if (self.rank() > 2) rule.require_shape(self, Sizes(self.rank(), self.size(0)));
                 return fill_in_place(rule, self);
               });
  registry.add("zero_(Tensor(a!) self) -> Tensor(a!)", fill_in_place);
  registry.add("resolve_conj(Tensor(a) self) -> Tensor(a)", resolve<&Tensor::conjugate>);
  registry.add("resolve_neg(Tensor(a) self) -> Tensor(a)", resolve<&Tensor::negative>);
  registry.add("conj_physical(Tensor self) -> Tensor", [](RuleContext& rule, const Tensor& self) {
    return is_complex(self.dtype) ? rule.like(self, self.dtype) : self;
  });
}

}  // namespace refold::ops
