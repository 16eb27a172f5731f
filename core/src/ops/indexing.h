// What the rules that take tensors of positions share.
#pragma once

#include "ops/promotion.h"

namespace refold::ops {

inline void require_index_dtype(RuleContext& rule, const Tensor& index) {
  rule.require(index.dtype == DType::int64 || index.dtype == DType::int32,
               "indices must be int64 or int32, got {}", index.dtype);
}

}  // namespace refold::ops
