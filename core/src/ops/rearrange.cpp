// Copies that move or repeat elements: flips, rolls, tilings, triangles and diagonals.
#include "ops/copies.h"
#include "ops/family.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "ops/views.h"

namespace refold::ops {
namespace {

Tensor flip(RuleContext& rule, const Tensor& self, List<int64_t> dims) {
  wrap_dims(rule, dims, self.rank());
  return rule.like(self, self.dtype);
}

template <int64_t dim>
Tensor flip_along(RuleContext& rule, const Tensor& self) {
  rule.require_rank(self, dim + 1, INT64_MAX);
  return flip(rule, self, {dim});
}

Tensor rot90(RuleContext& rule, const Tensor& self, int64_t turns, List<int64_t> dims) {
  rule.require(dims.size() == 2, "expected two dimensions to rotate, but got {}", dims);
  const Tensor flipped = flip(rule, self, dims);
  if (turns % 4 == 0) return rule.contiguous(self.sizes, self.dtype);
  return turns % 2 == 0 ? flipped : transpose(rule, flipped, dims[0], dims[1]);
}

// On the CPU each dimension is cut in two and joined the other way round.
Tensor roll(RuleContext& rule, const Tensor& self, List<Size> shifts, List<int64_t> dims) {
  rule.require(!shifts.empty() && shifts.size() == std::max<int64_t>(dims.size(), 1),
               "the shifts {} do not match the dimensions {}", shifts, dims);
  if (dims.empty()) return rule.contiguous(self.sizes, self.dtype);
  if (known(self.numel() == 0)) return rule.like(self, self.dtype);
  Tensor result = self;
  for (int64_t i = 0; i < dims.size(); ++i) {
    rule.require(self.rank() > 0, "expected a tensor with dimensions");
    const Size size = self.size(rule.wrap_dim(dims[i], self.rank()));
    MemoryFormat format = suggest_memory_format(result);
    if (rule.device().kind != DeviceKind::cpu) format = MemoryFormat::contiguous_format;
    if (format != MemoryFormat::contiguous_format) {
      const Size cut = mod(size - shifts[i], size);
      const Tensor parts[] = {narrow(rule, result, dims[i], cut, size - cut),
                              narrow(rule, result, dims[i], 0, cut)};
      result = cat(rule, {parts, 2}, dims[i]);
    } else {
      result = rule.contiguous(self.sizes, self.dtype);
    }
  }
  return result;
}

Tensor repeat(RuleContext& rule, const Tensor& self, List<Size> repeats) {
  rule.require(repeats.size() >= self.rank(), "the repeats {} are too few for {}", repeats, self);
  Sizes sizes(repeats);
  for (int64_t back = 1; back <= self.rank(); ++back)
    sizes[sizes.size() - back] *= self.size(-back);
  return rule.contiguous(sizes, self.dtype);
}

Tensor tile(RuleContext& rule, const Tensor& self, List<Size> repeats) {
  Sizes padded(std::max<int64_t>(self.rank() - repeats.size(), 0), 1);
  padded.append(repeats);
  return repeat(rule, self, padded);
}

Tensor repeat_each(RuleContext& rule, const Tensor& self, Size repeats, std::optional<int64_t> dim,
                   std::optional<Size> total) {
  rule.require(repeats >= 0, "repeats must not be negative, but is {}", repeats);
  Sizes sizes = dim ? self.sizes : Sizes{self.numel()};
  Size& size = sizes[rule.wrap_dim(dim.value_or(0), sizes.size())];
  size *= repeats;
  if (total) rule.require_equal(size, *total, "output_size is {}, but must be {}", *total, size);
  return rule.contiguous(sizes, self.dtype);
}

Tensor triangle(RuleContext& rule, const Tensor& self) {
  rule.require_rank(self, 2, INT64_MAX);
  return rule.contiguous(self.sizes, self.dtype);
}

Tensor diag_embed(RuleContext& rule, const Tensor& self, int64_t offset, int64_t dim1,
                  int64_t dim2) {
  rule.require(self.rank() > 0, "expected a tensor with dimensions");
  const Dims dims = wrap_dims(rule, {dim1, dim2}, self.rank() + 1);
  const Size side = self.size(-1) + max(Size(offset), -Size(offset));
  Sizes sizes(self.sizes.drop_last(1));
  sizes.insert(std::min(dims[0], dims[1]), side);
  sizes.insert(std::max(dims[0], dims[1]), side);
  return rule.contiguous(sizes, self.dtype);
}

Tensor diag(RuleContext& rule, const Tensor& self, int64_t offset) {
  rule.require_rank(self, 1, 2);
  if (self.rank() == 1) return diag_embed(rule, self, offset, 0, 1);
  return rule.contiguous(diagonal(rule, self, offset, 0, 1).sizes, self.dtype);
}

}  // namespace

void add_rearrange(Registry& registry) {
  registry.add("flip(Tensor self, int[] dims) -> Tensor", flip);
  registry.add("flipud(Tensor self) -> Tensor", flip_along<0>);
  registry.add("fliplr(Tensor self) -> Tensor", flip_along<1>);
  registry.add("rot90(Tensor self, int k=1, int[] dims=[0, 1]) -> Tensor", rot90);
  registry.add("roll(Tensor self, SymInt[1] shifts, int[1] dims=[]) -> Tensor", roll);
  registry.add("repeat(Tensor self, SymInt[] repeats) -> Tensor", repeat);
  registry.add("tile(Tensor self, SymInt[] dims) -> Tensor", tile);
  registry.add(
      "repeat_interleave.self_int(Tensor self, SymInt repeats, int? dim=None, *, SymInt? "
      "output_size=None) -> Tensor",
      repeat_each);
  registry.add({"tril", "triu"}, "(Tensor self, SymInt diagonal=0) -> Tensor", triangle,
               Also::in_place);
  registry.add("diag_embed(Tensor self, int offset=0, int dim1=-2, int dim2=-1) -> Tensor",
               diag_embed);
  registry.add("diag(Tensor self, int diagonal=0) -> Tensor", diag);
  registry.add("diagflat(Tensor self, int offset=0) -> Tensor",
               [](RuleContext& rule, const Tensor& self, int64_t offset) {
                 return diag(rule, reshape(rule, self, {self.numel()}), offset);
               });
}

}  // namespace refold::ops
