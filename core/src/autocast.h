// Automatic mixed precision.
#pragma once

#include "refold/core/rule.h"

namespace refold::detail {

/// Casts the call's tensors as PyTorch's autocast does before it runs the operator.
void apply_autocast(RuleContext& rule);

}  // namespace refold::detail
