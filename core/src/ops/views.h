// The rules of views and reshapes that composites build on. Each is the operator of its name.
#pragma once

#include <optional>

#include "refold/core/rule.h"

namespace refold::ops {

/// Each of `dims` counted from the front. Fails if one is out of range or repeated.
Dims wrap_dims(RuleContext& rule, List<int64_t> dims, int64_t rank);

Tensor permute(RuleContext& rule, const Tensor& self, List<int64_t> dims);
Tensor transpose(RuleContext& rule, const Tensor& self, int64_t dim0, int64_t dim1);
Tensor movedim(RuleContext& rule, const Tensor& self, List<int64_t> from, List<int64_t> to);
Tensor unsqueeze(RuleContext& rule, const Tensor& self, int64_t dim);
Tensor squeeze(RuleContext& rule, const Tensor& self, List<int64_t> dims);
Tensor expand(RuleContext& rule, const Tensor& self, List<Size> sizes);
Tensor diagonal(RuleContext& rule, const Tensor& self, int64_t offset, int64_t dim1, int64_t dim2);
Tensor conj(RuleContext& rule, const Tensor& self);

/// For the `unsafe` views, which autograd takes for new tensors: they need no gradient where grad
/// mode is off.
Tensor untracked_view(RuleContext& rule, Tensor view);

Tensor select(RuleContext& rule, const Tensor& self, int64_t dim, Size index);
Tensor slice(RuleContext& rule, const Tensor& self, int64_t dim, std::optional<Size> start,
             std::optional<Size> end, Size step);
Tensor narrow(RuleContext& rule, const Tensor& self, int64_t dim, Size start, Size length);

/// Pieces of `split_size` along `dim`; the last may be shorter.
Tensors split(RuleContext& rule, const Tensor& self, Size split_size, int64_t dim);

Tensor view(RuleContext& rule, const Tensor& self, List<Size> sizes);
/// A view if the strides allow one, and a contiguous copy otherwise.
Tensor reshape(RuleContext& rule, const Tensor& self, List<Size> sizes);
Tensor flatten(RuleContext& rule, const Tensor& self, int64_t start_dim, int64_t end_dim);

}  // namespace refold::ops
