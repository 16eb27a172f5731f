// Broadcasting, and the layout of an elementwise result.
#pragma once

#include "refold/core/rule.h"

namespace refold::ops {

/// The shape that both broadcast to.
Sizes broadcast(RuleContext& rule, List<Size> a, List<Size> b);
/// Fails unless `tensor` can be expanded to exactly `sizes`.
void require_expandable(RuleContext& rule, const Tensor& tensor, List<Size> sizes);

/// A new tensor with the operands' broadcast shape and the strides that PyTorch's `TensorIterator`
/// gives its output. Null operands are skipped.
Tensor elementwise(RuleContext& rule, List<const Tensor*> operands, DType dtype);
/// As `elementwise`, for a kernel that first converts its operands to `common`. On the CPU each
/// conversion is a dense copy, whose strides then count in place of the operand's.
Tensor elementwise(RuleContext& rule, List<const Tensor*> operands, DType common, DType dtype);
/// The result of arithmetic such as `a * b`, in the promoted dtype.
Tensor arithmetic(RuleContext& rule, const Tensor& a, const Tensor& b);

}  // namespace refold::ops
