// Memory formats, and the strides that new tensors get.
//
// A question about symbolic strides is settled from hints and may add a guard. Where the answer
// depends on data, the general case is assumed: a size is neither 0 nor 1.
#pragma once

#include <algorithm>

#include "refold/core/rule.h"

namespace refold::ops {

inline bool is_one(Size size) { return decide_or(size == 1, false); }
inline bool is_zero(Size size) { return decide_or(size == 0, false); }
/// Whether a size is the number 0. It adds no guard, so it suits a refusal of an odd case.
inline bool has_zero(List<Size> sizes) {
  return std::ranges::any_of(sizes, [](Size size) { return size.is(0); });
}
/// Whether the tensor has no elements.
bool is_empty(const Tensor& tensor);
/// Whether the lists are equal, as a question and not a requirement.
bool same_sizes(List<Size> a, List<Size> b);
Size product(List<Size> sizes);

/// Strides without gaps. `order` lists the dimensions from the innermost to the outermost.
Sizes strides_in_order(List<Size> sizes, List<int64_t> order);
Sizes contiguous_strides(List<Size> sizes);

bool is_contiguous(const Tensor& tensor, MemoryFormat format = MemoryFormat::contiguous_format);
/// Whether the elements fill a block of memory exactly once, in any order.
bool is_dense(const Tensor& tensor);
/// As those two, but they add no guard: false means "false or unknown".
bool is_known_contiguous(const Tensor& tensor,
                         MemoryFormat format = MemoryFormat::contiguous_format);
bool is_known_dense(const Tensor& tensor);
/// Whether a dimension is expanded, so that several elements certainly share memory.
bool has_internal_overlap(const Tensor& tensor);
/// As `Tensor::suggest_memory_format`: channels-last if the strides are in that order.
MemoryFormat suggest_memory_format(const Tensor& tensor);

/// A new tensor in `format`, which must suit the rank and not be `preserve_format`.
Tensor in_format(RuleContext& rule, List<Size> sizes, DType dtype, MemoryFormat format);
/// A new tensor as from `empty_like(tensor, dtype, format)`.
Tensor like_in_format(RuleContext& rule, const Tensor& tensor, DType dtype, MemoryFormat format);
/// A new tensor with the same strides and offset, unless those overlap. The functional forms of
/// writes to a view, such as `slice_scatter`, return one.
Tensor clone_preserving_strides(RuleContext& rule, const Tensor& tensor);

/// The order, innermost first, in which an elementwise kernel walks `sizes`. Earlier operands
/// decide first. Each broadcasts to `sizes`; null ones are skipped.
Dims iteration_order(List<Size> sizes, List<const Tensor*> operands);

}  // namespace refold::ops
