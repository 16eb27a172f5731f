// The rules of factories that the random ones share. They read the call's tensor options.
#pragma once

#include "refold/core/rule.h"

namespace refold::ops {

/// As `empty(sizes)`.
Tensor new_tensor(RuleContext& rule, List<Size> sizes);
/// As `empty_like(self)`.
Tensor new_tensor_like(RuleContext& rule, const Tensor& self);

}  // namespace refold::ops
