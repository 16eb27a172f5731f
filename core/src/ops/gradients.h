// What the rules for training share: saved statistics, and gradients that may not be wanted.
#pragma once

#include <algorithm>

#include "ops/promotion.h"

namespace refold::ops {

/// For a result that is saved for the backward pass and is not itself differentiable.
inline Tensor without_grad(Tensor tensor) {
  tensor.requires_grad = false;
  return tensor;
}

/// For a result that is differentiable in only some of the arguments. Null ones are skipped.
inline Tensor with_grad_from(Tensor tensor, List<const Tensor*> sources) {
  tensor.requires_grad &= std::ranges::any_of(
      sources, [](const Tensor* source) { return source != nullptr && source->requires_grad; });
  return tensor;
}

/// The dtype in which a kernel sums values of this one.
inline DType accumulation_dtype(DType dtype) {
  return is_half_precision(dtype) ? DType::float32 : dtype;
}

/// The gradient, or an absent result where the output mask leaves it out.
inline Tensor if_wanted(bool wanted, const Tensor& gradient) {
  return wanted ? gradient : Tensor();
}

}  // namespace refold::ops
