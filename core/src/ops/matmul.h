// The matrix products that composites build on. Each is the operator of its name.
#pragma once

#include "refold/core/rule.h"

namespace refold::ops {

Tensor matmul(RuleContext& rule, const Tensor& a, const Tensor& b);
Tensor linear(RuleContext& rule, const Tensor& input, const Tensor& weight, const Tensor* bias);

/// The dtype of a product of the two: they must agree, and not be `bool`.
DType product_dtype(RuleContext& rule, const Tensor& a, const Tensor& b);

/// Whether `dot` sees a lazy conjugation. Carrying out a lazy negation first resolves both.
inline bool arrives_conjugated(const Tensor& tensor) {
  return tensor.conjugate && !tensor.negative;
}

}  // namespace refold::ops
