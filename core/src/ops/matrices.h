// Batches of matrices, as LAPACK takes and leaves them.
#pragma once

#include "refold/core/rule.h"

namespace refold::ops {

/// The sizes before the last two. Fails unless the elements are floating-point or complex.
List<Size> batch_of(RuleContext& rule, const Tensor& matrices);
/// The same, and fails unless the matrices are square.
List<Size> batch_of_square(RuleContext& rule, const Tensor& matrices);

Tensor row_major(RuleContext& rule, List<Size> batch, Size rows, Size columns, DType dtype);
Tensor column_major(RuleContext& rule, List<Size> batch, Size rows, Size columns, DType dtype);
/// A new column-major tensor with the sizes and the dtype of `matrices`.
Tensor column_major_copy(RuleContext& rule, const Tensor& matrices);
/// One new vector for each matrix of the batch.
Tensor vectors_for(RuleContext& rule, List<Size> batch, Size length, DType dtype);

/// Fails unless `pivots` is what a factorisation into `factors` gives.
void require_pivots(RuleContext& rule, const Tensor& pivots, const Tensor& factors);

}  // namespace refold::ops
