// The keyword arguments that say what kind of tensor to make.
#pragma once

#include "refold/core/rule.h"

namespace refold::ops {

/// The call's argument for the parameter of that name; none if the schema has no such parameter.
Argument argument_named(RuleContext& rule, std::string_view name);

/// The call's `dtype`, if it gives one.
std::optional<DType> dtype_option(RuleContext& rule);
/// The call's `memory_format`, or else `preserve_format`.
MemoryFormat format_option(RuleContext& rule);
/// The new tensor, moved to the call's `device`. A `layout` other than strided is not covered.
Tensor with_options(RuleContext& rule, Tensor tensor);

}  // namespace refold::ops
