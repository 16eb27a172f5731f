// What the rules for training share: saved statistics, and gradients that may not be wanted.
#pragma once

#include "ops/promotion.h"

namespace refold::ops {

/// For a result that is saved for the backward pass and is not itself differentiable.
inline Tensor without_grad(Tensor tensor) {
  tensor.requires_grad = false;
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
