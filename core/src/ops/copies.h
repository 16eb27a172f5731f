// The rules of copies, casts and joins that composites build on.
#pragma once

#include "refold/core/rule.h"

namespace refold::ops {

Tensor clone(RuleContext& rule, const Tensor& self, MemoryFormat format);
/// `self` itself if it already has the format.
Tensor contiguous(RuleContext& rule, const Tensor& self,
                  MemoryFormat format = MemoryFormat::contiguous_format);
/// `self.to(dtype)`: `self` itself if it already has the dtype.
Tensor cast(RuleContext& rule, const Tensor& self, DType dtype);

Tensor cat(RuleContext& rule, List<Tensor> tensors, int64_t dim);
Tensor stack(RuleContext& rule, List<Tensor> tensors, int64_t dim);

}  // namespace refold::ops
