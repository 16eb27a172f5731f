// Arguments that are no tensors: numbers, and those that say what kind of tensor to make.
#pragma once

#include "refold/core/rule.h"

namespace refold::ops {

/// The call's argument for the parameter of that name; none if the schema has no such parameter.
Argument argument_named(RuleContext& rule, std::string_view name);

/// The value of a real number; empty for anything else, and for a symbolic one.
std::optional<double> real_value(const Argument& number);
/// Fails if `low` is known to be above `high`.
void require_ordered(RuleContext& rule, const Argument& low, const Argument& high);
/// These fail if the call's argument of that name is known to be another. None always passes.
void require_at_least(RuleContext& rule, std::string_view name, double least);
void require_probability(RuleContext& rule, std::string_view name);
void require_one_of(RuleContext& rule, std::string_view name, List<std::string_view> choices);

/// The call's `dtype`, if it gives one.
std::optional<DType> dtype_option(RuleContext& rule);
/// The call's `memory_format`, or else `preserve_format`.
MemoryFormat format_option(RuleContext& rule);
/// The new tensor, moved to the call's `device`. A `layout` other than strided is not covered.
Tensor with_options(RuleContext& rule, Tensor tensor);

}  // namespace refold::ops
