// Views of part of a tensor, splits into such parts, and the functional forms of writing to one.
#include "ops/data_dependent.h"
#include "ops/family.h"
#include "ops/strides.h"
#include "ops/views.h"
#include "refold/core/shape_env.h"
#include "refold/logging/error.h"

namespace refold::ops {
namespace {

int64_t existing_dim(RuleContext& rule, const Tensor& self, int64_t dim) {
  rule.require(self.rank() > 0, "expected a tensor with dimensions");
  return rule.wrap_dim(dim, self.rank());
}

// A position counted from the front. Empty if only data can tell whether it is negative.
std::optional<Size> from_front(Size position, Size size) {
  if (decide_or(position >= 0, false)) return position;
  if (decide_or(position < 0, false)) return position + size;
  return std::nullopt;
}

std::optional<Size> clamped_bound(Size bound, Size size) {
  if (bound.is(INT64_MAX)) return size;
  if (!bound.is_symbolic() && bound.integer() < SymInt::min_integer) return 0;
  const std::optional<Size> position = from_front(bound, size);
  if (!position) return position;
  return max(min(*position, size), 0);
}

Tensor part(const Tensor& self, int64_t dim, Size start, Size length) {
  Tensor result = self;
  result.offset += start * self.strides[dim];
  result.sizes[dim] = length;
  return result;
}

// One result for each, so the number of pieces must be known, and sane.
int64_t piece_count(Size count) {
  constexpr int64_t max_pieces = int64_t{1} << 20;
  const int64_t pieces = specialize(count);
  if (pieces > max_pieces) {
    throw LimitError(std::to_string(pieces) + " results are past the limit of " +
                     std::to_string(max_pieces));
  }
  return pieces;
}

Tensors split_with_sizes(RuleContext& rule, const Tensor& self, List<Size> lengths, int64_t dim) {
  dim = existing_dim(rule, self, dim);
  Tensors pieces;
  Size start = 0;
  for (const Size length : lengths) {
    rule.require(length >= 0, "the sizes {} must not be negative", lengths);
    pieces.push_back(part(self, dim, start, length));
    start += length;
  }
  rule.require_equal(start, self.size(dim), "the sizes {} do not add up to dimension {} of {}",
                     lengths, dim, self);
  return pieces;
}

Tensors chunk(RuleContext& rule, const Tensor& self, int64_t chunks, int64_t dim) {
  rule.require(chunks > 0, "the number of chunks must be positive, but is {}", chunks);
  const Size size = self.size(existing_dim(rule, self, dim));
  if (is_zero(size)) return Tensors(static_cast<size_t>(piece_count(chunks)), self);
  return split(rule, self, ceil_div(size, chunks), dim);
}

Tensors split_evenly(RuleContext& rule, const Tensor& self, int64_t sections, int64_t dim) {
  rule.require(sections > 0, "the number of sections must be positive, but is {}", sections);
  const Size size = self.size(existing_dim(rule, self, dim));
  Sizes lengths;
  for (int64_t i = 0; i < piece_count(sections); ++i) {
    lengths.push_back(floor_div(size + (sections - 1 - i), sections));
  }
  Tensors pieces;
  Size start = 0;
  for (const Size length : lengths) {
    pieces.push_back(part(self, rule.wrap_dim(dim, self.rank()), start, length));
    start += length;
  }
  return pieces;
}

Tensors split_at(RuleContext& rule, const Tensor& self, List<Size> positions, int64_t dim) {
  Tensors pieces;
  Size start = 0;
  for (const Size end : positions) {
    pieces.push_back(slice(rule, self, dim, start, end, 1));
    start = end;
  }
  pieces.push_back(slice(rule, self, dim, start, std::nullopt, 1));
  return pieces;
}

// `hsplit` cuts dimension 1, or the only one; `vsplit` cuts 0 and `dsplit` 2.
template <int64_t dim>
int64_t named_split_dim(RuleContext& rule, const Tensor& self) {
  rule.require_rank(self, dim == 1 ? 1 : dim == 0 ? 2 : 3, INT64_MAX);
  return self.rank() == 1 ? 0 : dim;
}

template <int64_t named>
Tensors named_split(RuleContext& rule, const Tensor& self, int64_t sections) {
  const int64_t dim = named_split_dim<named>(rule, self);
  rule.require(sections > 0 && expect(mod(self.size(dim), sections) == 0),
               "dimension {} of {} does not split into {} equal parts", dim, self, sections);
  return split_evenly(rule, self, sections, dim);
}

template <int64_t named>
Tensors named_split_at(RuleContext& rule, const Tensor& self, List<Size> positions) {
  return split_at(rule, self, positions, named_split_dim<named>(rule, self));
}

void unbind(RuleContext& rule, const Tensor& self, int64_t dim) {
  const int64_t count = piece_count(self.size(existing_dim(rule, self, dim)));
  for (int64_t i = 0; i < count; ++i) rule.emit(select(rule, self, dim, i));
}

Tensor scattered(RuleContext& rule, const Tensor& self, const Tensor& source, List<Size> sizes) {
  rule.require_shape(source, sizes);
  return clone_preserving_strides(rule, self);
}

Tensor gradient_of_part(RuleContext& rule, const Tensor& grad, List<Size> input_sizes) {
  return rule.contiguous(input_sizes, grad.dtype);
}

void add_scatters_of_parts(Registry& registry) {
  registry.add(
      "slice_scatter(Tensor self, Tensor src, int dim=0, SymInt? start=None, SymInt? end=None, "
      "SymInt step=1) -> Tensor",
      [](RuleContext& rule, const Tensor& self, const Tensor& source, int64_t dim,
         std::optional<Size> start, std::optional<Size> end, Size step) {
        return scattered(rule, self, source, slice(rule, self, dim, start, end, step).sizes);
      });
  registry.add(
      "select_scatter(Tensor self, Tensor src, int dim, SymInt index) -> Tensor",
      [](RuleContext& rule, const Tensor& self, const Tensor& source, int64_t dim, Size index) {
        return scattered(rule, self, source, select(rule, self, dim, index).sizes);
      });
  registry.add(
      "diagonal_scatter(Tensor self, Tensor src, int offset=0, int dim1=0, int dim2=1) -> Tensor",
      [](RuleContext& rule, const Tensor& self, const Tensor& source, int64_t offset, int64_t dim1,
         int64_t dim2) {
        return scattered(rule, self, source, diagonal(rule, self, offset, dim1, dim2).sizes);
      });
  registry.add(
      "as_strided_scatter(Tensor self, Tensor src, SymInt[] size, SymInt[] stride, SymInt? "
      "storage_offset=None) -> Tensor",
      scattered);
  for (const char* schema : {"select_backward(Tensor grad_output, SymInt[] input_sizes, int dim, "
                             "SymInt index) -> Tensor",
                             "slice_backward(Tensor grad_output, SymInt[] input_sizes, int dim, "
                             "SymInt start, SymInt end, SymInt step) -> Tensor",
                             "diagonal_backward(Tensor grad_output, SymInt[] input_sizes, int "
                             "offset, int dim1, int dim2) -> Tensor",
                             "unfold_backward(Tensor grad_in, SymInt[] input_sizes, int dim, int "
                             "size, int step) -> Tensor"}) {
    registry.add(schema, gradient_of_part);
  }
}

// PyTorch does not know these for views, so it first carries out a lazy conjugation or negation.
template <class Amount, auto divide>
void unsafely(RuleContext& rule, const Tensor& self, Amount amount, int64_t dim) {
  const Tensor whole = self.conjugate || self.negative ? rule.like(self, self.dtype) : self;
  rule.emit(divide(rule, untracked_view(rule, whole), amount, dim));
}

}  // namespace

Tensor select(RuleContext& rule, const Tensor& self, int64_t dim, Size index) {
  dim = existing_dim(rule, self, dim);
  const Size size = self.size(dim);
  const char* const message = "index {} is out of range for dimension {} of {}";
  rule.require(index < size, message, index, dim, self);
  rule.require(index >= -size, message, index, dim, self);
  const std::optional<Size> position = from_front(index, size);
  Tensor result = part(self, dim, position ? *position : mod(index, size), 1);
  result.sizes.erase(dim);
  result.strides.erase(dim);
  return result;
}

Tensor slice(RuleContext& rule, const Tensor& self, int64_t dim, std::optional<Size> start,
             std::optional<Size> end, Size step) {
  dim = existing_dim(rule, self, dim);
  rule.require(step > 0, "the step must be positive, but is {}", step);
  const Size size = self.size(dim);
  const std::optional<Size> first = start ? clamped_bound(*start, size) : 0;
  const std::optional<Size> last = end ? clamped_bound(*end, size) : size;
  const Size length =
      first && last ? ceil_div(max(*last - *first, 0), step) : size_from_data(rule, size);
  Tensor result = part(self, dim, first ? *first : size_from_data(rule, size), length);
  result.strides[dim] *= step;
  return result;
}

Tensor narrow(RuleContext& rule, const Tensor& self, int64_t dim, Size start, Size length) {
  dim = existing_dim(rule, self, dim);
  const Size size = self.size(dim);
  const Size first = decide_or(start < 0, false) ? start + size : start;
  const char* const message = "{} elements from {} do not lie in dimension {} of {}";
  rule.require(length >= 0, message, length, start, dim, self);
  rule.require(first >= 0, message, length, start, dim, self);
  rule.require(first + length <= size, message, length, start, dim, self);
  return part(self, dim, first, length);
}

Tensors split(RuleContext& rule, const Tensor& self, Size split_size, int64_t dim) {
  const Size size = self.size(existing_dim(rule, self, dim));
  if (is_zero(size) && expect(split_size >= 0)) return {self};
  rule.require(split_size > 0, "cannot split {} into pieces of {}", self, split_size);
  Sizes lengths(piece_count(ceil_div(size, split_size)), split_size);
  lengths.back() = size - split_size * (lengths.size() - 1);
  return split_with_sizes(rule, self, lengths, dim);
}

void add_slices(Registry& registry) {
  registry.add("select.int(Tensor(a) self, int dim, SymInt index) -> Tensor(a)", select,
               Also::copy);
  registry.add(
      "slice.Tensor(Tensor(a) self, int dim=0, SymInt? start=None, SymInt? end=None, SymInt "
      "step=1) -> Tensor(a)",
      slice, Also::copy);
  registry.add("narrow(Tensor(a) self, int dim, SymInt start, SymInt length) -> Tensor(a)", narrow,
               Also::copy);
  const char* const by_size = "(Tensor(a) self, SymInt split_size, int dim=0) -> Tensor(a)[]";
  registry.add({"split.Tensor"}, by_size, split, Also::copy);
  registry.add({"unsafe_split.Tensor"}, by_size, unsafely<Size, split>);
  const char* const by_sizes = "(Tensor(a) self, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]";
  registry.add({"split_with_sizes"}, by_sizes, split_with_sizes, Also::copy);
  registry.add({"unsafe_split_with_sizes"}, by_sizes, unsafely<List<Size>, split_with_sizes>);
  registry.add("split.sizes(Tensor(a) self, SymInt[] split_size, int dim=0) -> Tensor(a)[]",
               split_with_sizes);
  const char* const by_count = "(Tensor(a) self, int chunks, int dim=0) -> Tensor(a)[]";
  registry.add({"chunk"}, by_count, chunk);
  registry.add({"unsafe_chunk"}, by_count, unsafely<int64_t, chunk>);
  registry.add("tensor_split.sections(Tensor(a) self, SymInt sections, int dim=0) -> Tensor(a)[]",
               split_evenly);
  registry.add("tensor_split.indices(Tensor(a) self, SymInt[] indices, int dim=0) -> Tensor(a)[]",
               split_at);
  const char* const sections = "(Tensor(a) self, int sections) -> Tensor(a)[]";
  const char* const positions = "(Tensor(a) self, int[] indices) -> Tensor(a)[]";
  registry.add({"vsplit.int"}, sections, named_split<0>);
  registry.add({"hsplit.int"}, sections, named_split<1>);
  registry.add({"dsplit.int"}, sections, named_split<2>);
  registry.add({"vsplit.array"}, positions, named_split_at<0>);
  registry.add({"hsplit.array"}, positions, named_split_at<1>);
  registry.add({"dsplit.array"}, positions, named_split_at<2>);
  registry.add("unbind.int(Tensor(a) self, int dim=0) -> Tensor(a)[]", unbind, Also::copy);
  add_scatters_of_parts(registry);
}

}  // namespace refold::ops
