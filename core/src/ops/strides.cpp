// Memory formats and the order of strides.
//
// The stride of a dimension of size 1 and the strides of an empty tensor mean nothing. So a
// symbolic size is taken to be above 1 wherever the other case would change only those, and no
// guard is due.
#include "ops/strides.h"

#include <algorithm>

namespace refold::ops {
namespace {

// Innermost first. Empty if the format does not suit the rank.
Dims format_order(int64_t rank, MemoryFormat format) {
  if (format == MemoryFormat::channels_last) return rank == 4 ? Dims{1, 3, 2, 0} : Dims();
  if (format == MemoryFormat::channels_last_3d) return rank == 5 ? Dims{1, 4, 3, 2, 0} : Dims();
  Dims order;
  for (int64_t d = rank - 1; d >= 0; --d) order.push_back(d);
  return order;
}

Size stride_factor(Size size) { return size.is(0) ? 1 : size; }

// Negative, zero or positive, as `a` is below, equal to or above `b`. Zero also if data decides.
int compare_strides(Size a, Size b) {
  if (a.is(b)) return 0;
  if (detail::are_integers(a, b)) return a.integer() < b.integer() ? -1 : 1;
  if (known(a <= b)) return known(a == b) ? 0 : -1;
  if (known(b <= a)) return 1;
  // A stride that is another times some sizes is the larger one.
  if (known(mod(b, a) == 0)) return -1;
  if (known(mod(a, b) == 0)) return 1;
  if (decide_or(a < b, false)) return -1;
  return decide_or(a > b, false) ? 1 : 0;
}

// Walks outwards through a dense layout. PyTorch writes a size that may be zero into strides as
// `max(size, 1)` and refold does not, so both spellings count.
class DenseWalk {
 public:
  bool is_next(Size stride) const {
    if (stride.is(next_)) return true;
    if (!next_.is_symbolic() || !stride.is_symbolic()) return false;
    Size padded = 1;
    for (const Size size : passed_) padded *= max(size, 1);
    return known(stride == next_) || known(stride == padded);
  }
  bool turns_out_next(Size stride) const { return decide_or(stride == next_, false); }
  void pass(Size size) {
    next_ *= size;
    passed_.push_back(size);
  }

 private:
  Size next_ = 1;
  Sizes passed_;
};

bool is_known_empty(const Tensor& tensor) {
  return std::ranges::any_of(tensor.sizes, [](Size size) { return size.is(0); });
}

bool is_dense_in_format(const Tensor& tensor, MemoryFormat format, bool may_guard) {
  const bool is_plain =
      format != MemoryFormat::channels_last && format != MemoryFormat::channels_last_3d;
  if (is_plain && is_known_empty(tensor)) return true;
  const Dims order = format_order(tensor.rank(), format);
  if (!is_plain && order.empty()) return false;
  DenseWalk walk;
  for (const int64_t d : order) {
    const Size size = tensor.sizes[d];
    if (size.is(1)) continue;
    if (!walk.is_next(tensor.strides[d])) {
      if (!may_guard) return false;
      if (is_one(size)) continue;
      if (!walk.turns_out_next(tensor.strides[d])) return is_plain && is_empty(tensor);
    }
    walk.pass(size);
  }
  return true;
}

bool is_dense_in_any_order(const Tensor& tensor, bool may_guard) {
  if (is_known_empty(tensor)) return true;
  Dims left;
  for (int64_t d = tensor.rank() - 1; d >= 0; --d) {
    if (!tensor.sizes[d].is(1)) left.push_back(d);
  }
  DenseWalk walk;
  while (!left.empty()) {
    const int64_t* next =
        std::ranges::find_if(left, [&](int64_t d) { return walk.is_next(tensor.strides[d]); });
    if (next == left.end() && may_guard) {
      next = std::ranges::find_if(left, [&](int64_t d) {
        return is_one(tensor.sizes[d]) || walk.turns_out_next(tensor.strides[d]);
      });
    }
    if (next == left.end()) return may_guard && is_empty(tensor);
    walk.pass(tensor.sizes[*next]);
    left.erase(next - left.begin());
  }
  return true;
}

bool has_strides_like(const Tensor& tensor, MemoryFormat format) {
  if (tensor.strides[1].is(0)) return false;
  Size least = 0;
  for (const int64_t d : format_order(tensor.rank(), format)) {
    const Size stride = tensor.strides[d];
    if (tensor.sizes[d].is(0)) return false;
    if (d != 1 && (stride.is(0) || compare_strides(stride, least) < 0)) return false;
    // A shape such as [N, 1, 1, 1] fits both formats, and then counts as contiguous.
    if (d == 0 && compare_strides(least, tensor.strides[1]) == 0) return false;
    least = stride * tensor.sizes[d];
  }
  return true;
}

// The stride of `operand` along dimension `dim` of the shape that it is broadcast to.
Size broadcast_stride(const Tensor& operand, List<Size> sizes, int64_t dim) {
  const int64_t own = dim - (sizes.size() - operand.rank());
  if (own < 0) return 0;
  const Size size = operand.sizes[own];
  return !size.is(sizes[dim]) && known(size == 1) && !known(sizes[dim] == 1) ? 0
                                                                             : operand.strides[own];
}

// Positive if `inner` belongs outside `outer`, negative if not, and zero if no operand says.
int compare_dims(List<Size> sizes, List<const Tensor*> operands, int64_t inner, int64_t outer) {
  for (const Tensor* operand : operands) {
    if (operand == nullptr) continue;
    const Size inner_stride = broadcast_stride(*operand, sizes, inner);
    const Size outer_stride = broadcast_stride(*operand, sizes, outer);
    if (inner_stride.is(0) || outer_stride.is(0)) continue;
    if (const int order = compare_strides(inner_stride, outer_stride)) return order;
    if (sizes[outer].is(1) ? !sizes[inner].is(1) && !sizes[inner].is(0)
                           : !sizes[inner].is(1) && decide_or(sizes[inner] > sizes[outer], false)) {
      return 1;
    }
  }
  return 0;
}

}  // namespace

bool is_empty(const Tensor& tensor) {
  return is_known_empty(tensor) || std::ranges::any_of(tensor.sizes, is_zero);
}

bool same_sizes(List<Size> a, List<Size> b) {
  if (a.size() != b.size()) return false;
  // A difference that needs no guard comes first.
  for (int64_t d = 0; d < a.size(); ++d) {
    if (known(a[d] != b[d])) return false;
  }
  return std::ranges::equal(a, b, [](Size x, Size y) { return decide_or(x == y, false); });
}

Size product(List<Size> sizes) {
  Size result = 1;
  for (const Size size : sizes) result *= size;
  return result;
}

Sizes strides_in_order(List<Size> sizes, List<int64_t> order) {
  Sizes strides(sizes.size(), 1);
  for (int64_t i = 1; i < order.size(); ++i) {
    strides[order[i]] = strides[order[i - 1]] * stride_factor(sizes[order[i - 1]]);
  }
  return strides;
}

Sizes contiguous_strides(List<Size> sizes) {
  Sizes strides(sizes.size(), 1);
  for (int64_t d = sizes.size() - 1; d > 0; --d) {
    strides[d - 1] = strides[d] * stride_factor(sizes[d]);
  }
  return strides;
}

bool is_contiguous(const Tensor& tensor, MemoryFormat format) {
  return is_dense_in_format(tensor, format, true);
}

bool is_known_contiguous(const Tensor& tensor, MemoryFormat format) {
  return is_dense_in_format(tensor, format, false);
}

bool is_dense(const Tensor& tensor) { return is_dense_in_any_order(tensor, true); }

bool is_known_dense(const Tensor& tensor) { return is_dense_in_any_order(tensor, false); }

bool has_internal_overlap(const Tensor& tensor) {
  for (int64_t d = 0; d < tensor.rank(); ++d) {
    if (tensor.strides[d].is(0) && decide_or(tensor.sizes[d] > 1, true)) return !is_empty(tensor);
  }
  return false;
}

MemoryFormat suggest_memory_format(const Tensor& tensor) {
  if (tensor.rank() != 4 && tensor.rank() != 5) return MemoryFormat::contiguous_format;
  const MemoryFormat format =
      tensor.rank() == 4 ? MemoryFormat::channels_last : MemoryFormat::channels_last_3d;
  return has_strides_like(tensor, format) ? format : MemoryFormat::contiguous_format;
}

Tensor in_format(RuleContext& rule, List<Size> sizes, DType dtype, MemoryFormat format) {
  if (format == MemoryFormat::contiguous_format) return rule.contiguous(sizes, dtype);
  const Dims order = format_order(sizes.size(), format);
  rule.require(format != MemoryFormat::preserve_format && !order.empty(),
               "the memory format {} does not suit the shape {}", to_string(format), sizes);
  return rule.strided(sizes, strides_in_order(sizes, order), dtype);
}

Tensor like_in_format(RuleContext& rule, const Tensor& tensor, DType dtype, MemoryFormat format) {
  return format == MemoryFormat::preserve_format ? rule.like(tensor, dtype)
                                                 : in_format(rule, tensor.sizes, dtype, format);
}

Tensor clone_preserving_strides(RuleContext& rule, const Tensor& tensor) {
  // A lazy conjugation or negation is carried out first, into a dense tensor.
  if (has_internal_overlap(tensor) || tensor.conjugate || tensor.negative)
    return rule.like(tensor, tensor.dtype);
  Tensor copy = rule.strided(tensor.sizes, tensor.strides, tensor.dtype);
  copy.offset = tensor.offset;
  return copy;
}

Dims iteration_order(List<Size> sizes, List<const Tensor*> operands) {
  // An insertion sort that steps over undecided pairs, which a library sort would not do.
  Dims order = format_order(sizes.size(), MemoryFormat::contiguous_format);
  for (int64_t i = 1; i < order.size(); ++i) {
    for (int64_t moving = i, other = i - 1; other >= 0; --other) {
      const int comparison = compare_dims(sizes, operands, order[other], order[moving]);
      if (comparison < 0) break;
      if (comparison > 0) {
        std::swap(order[other], order[moving]);
        moving = other;
      }
    }
  }
  return order;
}

}  // namespace refold::ops
