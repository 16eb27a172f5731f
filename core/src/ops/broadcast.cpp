// Broadcasting, and the strides that PyTorch's `TensorIterator` gives a new output.
#include "ops/broadcast.h"

#include <algorithm>

#include "ops/promotion.h"
#include "ops/strides.h"
#include "refold/core/shape_env.h"

namespace refold::ops {
namespace {

// Whether to treat `size` as a 1 that stretches to `other`. No guard is due when it is not: the
// caller then requires the two to be equal.
bool stretches_to(Size size, Size other) {
  if (!size.is_symbolic()) return size.is(1);
  if (size.is(other)) return false;
  ShapeEnv& shapes = *size.shapes();
  return known(size == 1) ||
         (shapes.hint(size) == 1 && shapes.hint(other) != 1 && decide(size == 1));
}

bool identical(List<Size> a, List<Size> b) {
  return std::ranges::equal(a, b, [](Size x, Size y) { return x.is(y); });
}

template <class Test>
bool all_operands(List<const Tensor*> operands, const Test& test) {
  return std::ranges::all_of(operands, [&](const Tensor* t) { return t == nullptr || test(*t); });
}

}  // namespace

Sizes broadcast(RuleContext& rule, List<Size> a, List<Size> b) {
  Sizes sizes(a.size() >= b.size() ? a : b);
  for (int64_t back = std::min(a.size(), b.size()); back > 0; --back) {
    const Size x = a[a.size() - back];
    const Size y = b[b.size() - back];
    Size& size = sizes[sizes.size() - back];
    if (y.is(1) || x.is(1)) {
      size = y.is(1) ? x : y;
    } else if (stretches_to(x, y)) {
      size = y;
    } else if (stretches_to(y, x)) {
      size = x;
    } else {
      rule.require_equal(x, y, "the shapes do not broadcast: {} and {}", a, b);
      size = y.is_symbolic() ? x : y;
    }
  }
  return sizes;
}

void require_expandable(RuleContext& rule, const Tensor& tensor, List<Size> sizes) {
  const char* const message = "cannot expand {} to {}";
  rule.require(tensor.rank() <= sizes.size(), message, tensor, sizes);
  const List<Size> targets = sizes.last(tensor.rank());
  for (int64_t d = 0; d < tensor.rank(); ++d) {
    if (stretches_to(tensor.sizes[d], targets[d])) continue;
    rule.require_equal(tensor.sizes[d], targets[d], message, tensor, sizes);
  }
}

Tensor elementwise(RuleContext& rule, List<const Tensor*> operands, DType dtype) {
  const Tensor* first = nullptr;
  Sizes sizes;
  bool same_shapes = true;
  for (const Tensor* operand : operands) {
    if (operand == nullptr) continue;
    if (first == nullptr) {
      first = operand;
      sizes = first->sizes;
    } else if (!identical(operand->sizes, sizes)) {
      same_shapes = false;
      sizes = broadcast(rule, sizes, operand->sizes);
    }
  }
  if (sizes.size() <= 1) return rule.contiguous(sizes, dtype);

  // Operands of one shape and one dense layout pass it on, even along dimensions of size 1.
  if (same_shapes) {
    for (const auto format : {MemoryFormat::contiguous_format, MemoryFormat::channels_last}) {
      if (all_operands(operands, [&](const Tensor& t) { return is_known_contiguous(t, format); })) {
        return in_format(rule, sizes, dtype, format);
      }
    }
    if (all_operands(operands,
                     [&](const Tensor& t) { return identical(t.strides, first->strides); }) &&
        is_known_dense(*first)) {
      return rule.strided(sizes, first->strides, dtype);
    }
  }
  return rule.strided(sizes, strides_in_order(sizes, iteration_order(sizes, operands)), dtype);
}

Tensor elementwise(RuleContext& rule, List<const Tensor*> operands, DType common, DType dtype) {
  // The CPU converts an operand first, and every device carries out a lazy conjugation or negation.
  const bool converts = rule.device().kind == DeviceKind::cpu;
  const auto keeps_strides = [&](const Tensor& t) {
    const bool is_copied = (converts && t.dtype != common) || t.conjugate || t.negative;
    return !is_copied || t.rank() == 0 || is_known_dense(t);
  };
  if (all_operands(operands, keeps_strides)) return elementwise(rule, operands, dtype);
  Tensors copies;
  copies.reserve(static_cast<size_t>(operands.size()));
  SmallVector<const Tensor*> converted(operands);
  for (const Tensor*& operand : converted) {
    if (operand == nullptr || keeps_strides(*operand)) continue;
    operand = &copies.emplace_back(rule.like(*operand, common));
  }
  return elementwise(rule, converted, dtype);
}

Tensor arithmetic(RuleContext& rule, const Tensor& a, const Tensor& b) {
  const DType common = result_type(rule, {&a, &b});
  return elementwise(rule, {&a, &b}, common, common);
}

}  // namespace refold::ops
