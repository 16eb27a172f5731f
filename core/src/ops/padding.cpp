// Padding. The amounts come in pairs, starting at the last dimension, and may be negative.
#include <algorithm>

#include "ops/family.h"
#include "ops/strides.h"

namespace refold::ops {
namespace {

Sizes padded_sizes(RuleContext& rule, const Tensor& self, List<Size> pad) {
  rule.require(pad.size() % 2 == 0 && pad.size() / 2 <= self.rank(),
               "the padding {} does not suit {}", pad, self);
  Sizes sizes = self.sizes;
  for (int64_t i = 0; i < pad.size(); ++i) sizes[self.rank() - 1 - i / 2] += pad[i];
  return sizes;
}

Tensor pad_constant(RuleContext& rule, const Tensor& self, List<Size> pad) {
  const Sizes sizes = padded_sizes(rule, self, pad);
  const MemoryFormat format = suggest_memory_format(self);
  // Cropping alone clones what is left. The two layouts often agree, and then need no guard.
  const bool layouts_agree = format == MemoryFormat::contiguous_format && is_known_contiguous(self);
  if (layouts_agree ||
      std::ranges::any_of(pad, [](Size amount) { return decide_or(amount > 0, true); })) {
    return in_format(rule, sizes, self.dtype, format);
  }
  Tensor cropped = self;
  cropped.sizes = sizes;
  return rule.like(cropped, self.dtype);
}

enum class Border : uint8_t { reflect, replicate, circular };

template <Border border>
Tensor pad_border(RuleContext& rule, const Tensor& self, List<Size> pad) {
  const int64_t dims = pad.size() / 2;
  rule.require(dims >= 1 && dims <= 3, "expected 2, 4 or 6 amounts of padding, but got {}", pad);
  rule.require_rank(self, dims + 1, dims + 2);
  const Sizes sizes = padded_sizes(rule, self, pad);
  if (border != Border::circular) {
    rule.require(!has_zero(self.sizes.last(dims + 1)), "only the batch of {} may be empty", self);
  }
  if (border == Border::replicate) {
    rule.require(!has_zero(sizes.last(dims)), "the padding {} leaves nothing of {}", pad, self);
  }
  for (int64_t i = 0; i < pad.size() && border != Border::replicate; ++i) {
    const Size most = self.size(-1 - i / 2) - (border == Border::reflect ? 1 : 0);
    rule.require(pad[i] <= most, "the padding {} is too wide for {}", pad, self);
  }
  const bool keeps_format = border != Border::circular && rule.device().kind == DeviceKind::cpu;
  return in_format(rule, sizes, self.dtype,
                   keeps_format ? suggest_memory_format(self) : MemoryFormat::contiguous_format);
}

Tensor pad_by_mode(RuleContext& rule, const Tensor& self, List<Size> pad, std::string_view mode) {
  if (mode == "constant") return pad_constant(rule, self, pad);
  if (mode == "reflect") return pad_border<Border::reflect>(rule, self, pad);
  if (mode == "replicate") return pad_border<Border::replicate>(rule, self, pad);
  rule.require(mode == "circular", "the padding mode {} is unknown", mode);
  return pad_border<Border::circular>(rule, self, pad);
}

}  // namespace

#define REFOLD_BORDERS(n, amounts)                                                            \
  registry.add("reflection_pad" #n "d(Tensor self, SymInt[" #amounts "] padding) -> Tensor",  \
               pad_border<Border::reflect>);                                                  \
  registry.add("replication_pad" #n "d(Tensor self, SymInt[" #amounts "] padding) -> Tensor", \
               pad_border<Border::replicate>)

void add_padding(Registry& registry) {
  registry.add("constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor",
               pad_constant);
  registry.add("pad(Tensor self, SymInt[] pad, str mode='constant', float? value=None) -> Tensor",
               pad_by_mode);
  REFOLD_BORDERS(1, 2);
  REFOLD_BORDERS(2, 4);
  REFOLD_BORDERS(3, 6);
}

}  // namespace refold::ops
