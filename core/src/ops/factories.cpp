// Operators that make a tensor from sizes or numbers.
#include "ops/factories.h"

#include <algorithm>
#include <cmath>

#include "ops/family.h"
#include "ops/options.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "ops/views.h"
#include "symbolic/scalar.h"

namespace refold::ops {
namespace {

// Without a dtype, `self.new_zeros()` takes that of `self`.
DType made_dtype(RuleContext& rule) {
  return dtype_option(rule).value_or(rule.tensors().empty() ? rule.settings().default_dtype
                                                            : rule.tensors()[0].dtype);
}

Tensor made(RuleContext& rule, List<Size> sizes, DType fallback) {
  return with_options(rule, rule.contiguous(sizes, dtype_option(rule).value_or(fallback)));
}

DType dtype_of_number(RuleContext& rule, const Scalar& value) {
  const Tensor wrapped = number(rule, value);
  return result_type(rule, {&wrapped});
}

Tensor new_strided(RuleContext& rule, List<Size> sizes, List<Size> strides) {
  return with_options(rule, rule.strided(sizes, strides, made_dtype(rule)));
}

Tensor new_permuted(RuleContext& rule, List<Size> sizes, List<int64_t> outermost_first) {
  rule.require(outermost_first.size() == sizes.size() &&
                   std::ranges::all_of(outermost_first, [](int64_t d) { return d >= 0; }),
               "the layout {} does not suit {}", outermost_first, sizes);
  Dims order = wrap_dims(rule, outermost_first, sizes.size());
  std::ranges::reverse(order);
  return new_strided(rule, sizes, strides_in_order(sizes, order));
}

Tensor arange(RuleContext& rule, const Scalar& start, const Scalar& end, const Scalar& step) {
  const detail::Scalars scalars(rule.shapes());
  const bool has_float = std::ranges::any_of(std::array{start, end, step}, detail::is_float_scalar);
  for (const Scalar& bound : {start, end, step}) {
    rule.require(bound.kind() != ArgumentKind::floating || std::isfinite(bound.floating()),
                 "{} is not finite", bound);
  }
  const DType dtype =
      dtype_option(rule).value_or(has_float ? rule.settings().default_dtype : DType::int64);
  rule.require(dtype != DType::boolean && !is_complex(dtype), "the dtype {} is not supported",
               dtype);
  const char* const message = "cannot go from {} to {} in steps of {}";
  rule.require(scalars.truth(step), message, start, end, step);
  const bool ascends = decide(scalars.truth(scalars.greater(step, 0)));
  rule.require(scalars.truth(ascends ? scalars.at_most(start, end) : scalars.at_most(end, start)),
               message, start, end, step);
  const Argument span = scalars.subtract(end, start);
  const Size count = has_float ? scalars.size(scalars.ceil(scalars.divide(span, step)))
                               : ceil_div(scalars.size(span), scalars.size(step));
  return made(rule, {count}, dtype);
}

Tensor spaced(RuleContext& rule, const Argument& start, const Argument& end, Size steps) {
  bool has_complex = start.kind() == ArgumentKind::complex || end.kind() == ArgumentKind::complex;
  for (const Tensor& bound : rule.tensors()) {
    rule.require_rank(bound, 0);
    has_complex = has_complex || is_complex(bound.dtype);
  }
  const DType floating = rule.settings().default_dtype;
  Tensor result = made(rule, {steps}, has_complex ? to_complex(rule, floating) : floating);
  rule.require(!has_complex || is_complex(result.dtype), "complex bounds do not fit {}",
               result.dtype);
  return result;
}

template <bool lower>
Tensor triangle_positions(RuleContext& rule, Size rows, Size columns, Size offset) {
  rule.require((rows >= 0) & (columns >= 0), "the shape [{}, {}] has a negative size", rows,
               columns);
  // The upper triangle is what the lower one, a diagonal further down, leaves.
  const Size shift = lower ? offset : offset - 1;
  const auto up_to = [](Size n) { return floor_div(max(n, 0) * (max(n, 0) + 1), 2); };
  const auto capped = [&](Size n) { return up_to(n) - up_to(n - columns); };
  const Size below = capped(rows + shift) - capped(shift);
  return made(rule, {2, lower ? below : rows * columns - below}, DType::int64);
}

Tensor window(RuleContext& rule, Size length) { return new_tensor(rule, {length}); }

}  // namespace

Tensor new_tensor(RuleContext& rule, List<Size> sizes) {
  const MemoryFormat format = argument_named(rule, "memory_format").is_none()
                                  ? MemoryFormat::contiguous_format
                                  : format_option(rule);
  return with_options(rule, in_format(rule, sizes, made_dtype(rule), format));
}

Tensor new_tensor_like(RuleContext& rule, const Tensor& self) {
  return with_options(rule, like_in_format(rule, self, made_dtype(rule), format_option(rule)));
}

#define REFOLD_MADE "*, " REFOLD_TENSOR_OPTIONS ") -> Tensor"
#define REFOLD_MADE_IN_FORMAT \
  "*, " REFOLD_TENSOR_OPTIONS ", MemoryFormat? memory_format=None) -> Tensor"

void add_factories(Registry& registry) {
  const auto add = [&](std::initializer_list<const char*> names, const char* signature, Rule rule) {
    registry.add(names, signature, rule, Traits::no_grad);
  };
  add({"zeros", "ones"}, "(SymInt[] size, " REFOLD_MADE, new_tensor);
  add({"empty.memory_format"}, "(SymInt[] size, " REFOLD_MADE_IN_FORMAT, new_tensor);
  add({"empty_strided"}, "(SymInt[] size, SymInt[] stride, " REFOLD_MADE, new_strided);
  add({"empty_permuted"}, "(SymInt[] size, int[] physical_layout, " REFOLD_MADE, new_permuted);
  add({"full"}, "(SymInt[] size, Scalar fill_value, " REFOLD_MADE,
      [](RuleContext& rule, List<Size> sizes, const Scalar& value) {
        return made(rule, sizes, dtype_of_number(rule, value));
      });
  add({"scalar_tensor"}, "(Scalar s, " REFOLD_MADE,
      [](RuleContext& rule) { return new_tensor(rule, {}); });
  add({"empty_like", "zeros_like", "ones_like"}, "(Tensor self, " REFOLD_MADE_IN_FORMAT,
      new_tensor_like);
  add({"full_like"}, "(Tensor self, Scalar fill_value, " REFOLD_MADE_IN_FORMAT, new_tensor_like);
  const Rule new_from = [](RuleContext& rule, Unused, List<Size> sizes) {
    return new_tensor(rule, sizes);
  };
  add({"new_empty", "new_zeros", "new_ones"}, "(Tensor self, SymInt[] size, " REFOLD_MADE,
      new_from);
  add({"new_full"}, "(Tensor self, SymInt[] size, Scalar fill_value, " REFOLD_MADE, new_from);
  add({"new_empty_strided"}, "(Tensor self, SymInt[] size, SymInt[] stride, " REFOLD_MADE,
      [](RuleContext& rule, Unused, List<Size> sizes, List<Size> strides) {
        return new_strided(rule, sizes, strides);
      });
  add({"arange"}, "(Scalar end, " REFOLD_MADE,
      [](RuleContext& rule, const Scalar& end) { return arange(rule, 0, end, 1); });
  add({"arange.start"}, "(Scalar start, Scalar end, " REFOLD_MADE,
      [](RuleContext& rule, const Scalar& start, const Scalar& end) {
        return arange(rule, start, end, 1);
      });
  add({"arange.start_step"}, "(Scalar start, Scalar end, Scalar step=1, " REFOLD_MADE, arange);
  add({"eye"}, "(SymInt n, " REFOLD_MADE,
      [](RuleContext& rule, Size n) { return new_tensor(rule, {n, n}); });
  add({"eye.m"}, "(SymInt n, SymInt m, " REFOLD_MADE,
      [](RuleContext& rule, Size n, Size m) { return new_tensor(rule, {n, m}); });
#define REFOLD_SPACED(overload, bounds)                                                        \
  registry.add({"linspace" overload}, "(" bounds ", int steps, " REFOLD_MADE, spaced);         \
  registry.add({"logspace" overload}, "(" bounds ", int steps, float base=10.0, " REFOLD_MADE, \
               spaced)
  REFOLD_SPACED("", "Scalar start, Scalar end");
  REFOLD_SPACED(".Tensor_Scalar", "Tensor start, Scalar end");
  REFOLD_SPACED(".Scalar_Tensor", "Scalar start, Tensor end");
  REFOLD_SPACED(".Tensor_Tensor", "Tensor start, Tensor end");
  const char* const triangle =
      "(int row, int col, int offset=0, *, ScalarType? dtype=long, Layout? layout=None, Device? "
      "device=None, bool? pin_memory=None) -> Tensor";
  add({"tril_indices"}, triangle, triangle_positions<true>);
  add({"triu_indices"}, triangle, triangle_positions<false>);
  add({"hann_window", "hamming_window", "blackman_window", "bartlett_window"},
      "(int window_length, " REFOLD_MADE, window);
  add({"hann_window.periodic", "hamming_window.periodic"},
      "(int window_length, bool periodic, " REFOLD_MADE, window);
}

}  // namespace refold::ops
