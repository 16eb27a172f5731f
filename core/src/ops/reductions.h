// The shape of a reduction, for the rules that end in one.
#pragma once

#include "refold/core/rule.h"

namespace refold::ops {

/// The sizes of `self` without `dims`, or with those set to 1. No `dims` means all of them.
Sizes reduced_sizes(RuleContext& rule, const Tensor& self, List<int64_t> dims, bool keepdim);
/// A new contiguous tensor of those sizes.
Tensor reduce(RuleContext& rule, const Tensor& self, List<int64_t> dims, bool keepdim, DType dtype);
/// For a reduction without an identity: fails if one of `dims`, or of all if none, has size 0.
void require_nonempty_dims(RuleContext& rule, const Tensor& self, List<int64_t> dims);

}  // namespace refold::ops
