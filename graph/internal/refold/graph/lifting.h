// The operators whose number may become an operand.
#pragma once

#include <string_view>

#include "refold/core/tensor_meta.h"

namespace refold::detail {

/// Whether `op(self, other)` gives the same dtype and bits with a number as `other` as with a
/// float64 tensor of rank 0 on the CPU. tests/conformance/test_lifting.py checks that it does.
bool can_lift_number(std::string_view op, const TensorMeta& self);

}  // namespace refold::detail
