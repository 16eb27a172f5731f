// Moving patches of an image into channels, and back.
#include "ops/family.h"
#include "ops/strides.h"
#include "ops/windows.h"

namespace refold::ops {
namespace {

Size patch_count(RuleContext& rule, List<Size> image, List<Size> kernel, List<Size> dilation,
                 List<Size> padding, List<Size> stride) {
  for (const List<Size> pair : {kernel, dilation, padding, stride})
    rule.require(pair.size() == 2, "expected 2 values, but got {}", pair);
  Size count = 1;
  for (int64_t d = 0; d < 2; ++d) {
    const Size room = image[d] + 2 * per_dimension(rule, padding, 2, 0, "padding")[d] -
                      window_span(per_dimension(rule, kernel, 2, 1, "kernel_size")[d],
                                  per_dimension(rule, dilation, 2, 1, "dilation")[d]);
    rule.require(room >= 0, "the kernel {} is larger than the image {}", kernel, image);
    count *= floor_div(room, per_dimension(rule, stride, 2, 1, "stride")[d]) + 1;
  }
  return count;
}

Tensor im2col(RuleContext& rule, const Tensor& self, List<Size> kernel, List<Size> dilation,
              List<Size> padding, List<Size> stride) {
  rule.require_rank(self, 3, 4);
  rule.require(!has_zero(self.sizes.last(3)), "only the batch of {} may be empty", self);
  Sizes sizes(self.sizes.drop_last(2));
  sizes.back() *= kernel[0] * kernel[1];
  sizes.push_back(patch_count(rule, self.sizes.last(2), kernel, dilation, padding, stride));
  return rule.contiguous(sizes, self.dtype);
}

Tensor col2im(RuleContext& rule, const Tensor& self, List<Size> image, List<Size> kernel,
              List<Size> dilation, List<Size> padding, List<Size> stride) {
  rule.require_rank(self, 2, 3);
  rule.require(!has_zero(self.sizes.last(2)), "only the batch of {} may be empty", self);
  rule.require(image.size() == 2, "expected 2 output sizes, but got {}", image);
  const char* const message = "{} does not hold the patches {} of the image {}";
  rule.require_equal(self.size(-1), patch_count(rule, image, kernel, dilation, padding, stride),
                     message, self, kernel, image);
  rule.require_equal(mod(self.size(-2), kernel[0] * kernel[1]), 0, message, self, kernel, image);
  Sizes sizes(self.sizes.drop_last(1));
  sizes.back() = floor_div(sizes.back(), kernel[0] * kernel[1]);
  sizes.append(image);
  return rule.contiguous(sizes, self.dtype);
}

Tensor shuffled(RuleContext& rule, const Tensor& self, List<Size> sizes) {
  const bool keeps_format = rule.device().kind != DeviceKind::cuda;
  return in_format(rule, sizes, self.dtype,
                   keeps_format ? suggest_memory_format(self) : MemoryFormat::contiguous_format);
}

template <bool to_channels>
Tensor pixel_shuffle(RuleContext& rule, const Tensor& self, Size factor) {
  rule.require_rank(self, 3, INT64_MAX);
  rule.require(factor > 0, "the factor must be positive, but is {}", factor);
  Sizes sizes = self.sizes;
  for (int64_t back = 1; back <= 3; ++back) {
    Size& size = sizes[self.rank() - back];
    const Size by = back == 3 ? factor * factor : factor;
    const bool shrinks = (back == 3) != to_channels;
    if (shrinks)
      rule.require_equal(mod(size, by), 0, "{} does not divide by the factor {}", self, factor);
    size = shrinks ? floor_div(size, by) : size * by;
  }
  // The CPU kernel copies an empty tensor as it is.
  if (to_channels && self.device.kind == DeviceKind::cpu && has_zero(self.sizes))
    return rule.like(self, self.dtype);
  return shuffled(rule, self, sizes);
}

Tensor channel_shuffle(RuleContext& rule, const Tensor& self, Size groups) {
  rule.require_rank(self, 3, INT64_MAX);
  rule.require(expect(groups > 0) && expect(mod(self.size(1), groups) == 0),
               "the channels of {} do not divide into {} groups", self, groups);
  return known(self.numel() == 0) ? self : shuffled(rule, self, self.sizes);
}

}  // namespace

void add_patches(Registry& registry) {
  registry.add(
      "im2col(Tensor self, int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride) -> "
      "Tensor",
      im2col);
  registry.add(
      "col2im(Tensor self, SymInt[2] output_size, int[2] kernel_size, int[2] dilation, int[2] "
      "padding, int[2] stride) -> Tensor",
      col2im);
  registry.add("pixel_shuffle(Tensor self, int upscale_factor) -> Tensor", pixel_shuffle<false>);
  registry.add("pixel_unshuffle(Tensor self, int downscale_factor) -> Tensor", pixel_shuffle<true>);
  registry.add("channel_shuffle(Tensor self, SymInt groups) -> Tensor", channel_shuffle);
}

}  // namespace refold::ops
