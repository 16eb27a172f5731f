#include "ops/matrices.h"

#include "ops/promotion.h"
#include "ops/views.h"

namespace refold::ops {

List<Size> batch_of(RuleContext& rule, const Tensor& matrices) {
  rule.require_rank(matrices, 2, INT64_MAX);
  require_inexact(rule, matrices);
  return matrices.sizes.drop_last(2);
}

List<Size> batch_of_square(RuleContext& rule, const Tensor& matrices) {
  const List<Size> batch = batch_of(rule, matrices);
  rule.require_equal(matrices.size(-2), matrices.size(-1), "expected square matrices, but got {}",
                     matrices);
  return batch;
}

Tensor row_major(RuleContext& rule, List<Size> batch, Size rows, Size columns, DType dtype) {
  Sizes sizes(batch);
  sizes.append({rows, columns});
  return rule.contiguous(sizes, dtype);
}

Tensor column_major(RuleContext& rule, List<Size> batch, Size rows, Size columns, DType dtype) {
  Sizes sizes(batch);
  sizes.append({columns, rows});
  return transpose(rule, rule.contiguous(sizes, dtype), -2, -1);
}

Tensor column_major_copy(RuleContext& rule, const Tensor& matrices) {
  const List<Size> batch = batch_of(rule, matrices);
  return column_major(rule, batch, matrices.size(-2), matrices.size(-1), matrices.dtype);
}

Tensor vectors_for(RuleContext& rule, List<Size> batch, Size length, DType dtype) {
  Sizes sizes(batch);
  sizes.push_back(length);
  return rule.contiguous(sizes, dtype);
}

void require_pivots(RuleContext& rule, const Tensor& pivots, const Tensor& factors) {
  Sizes sizes(batch_of(rule, factors));
  sizes.push_back(min(factors.size(-2), factors.size(-1)));
  rule.require_shape(pivots, sizes);
}

}  // namespace refold::ops
