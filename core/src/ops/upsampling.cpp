// Resampling images and volumes: to another size, or along a grid.
#include <string>

#include "ops/family.h"
#include "ops/options.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "symbolic/scalar.h"

namespace refold::ops {
namespace {

template <int64_t dims>
Tensor upsample(RuleContext& rule, const Tensor& self, List<Size> output) {
  rule.require_rank(self, dims + 2);
  rule.require(!self.size(1).is(0), "the input {} has no channels", self);
  rule.require(output.size() == dims, "expected {} output sizes, but got {}", dims, output);
  for (int64_t d = 0; d < dims; ++d) {
    rule.require((self.size(d + 2) > 0) & (output[d] > 0), "cannot resample {} to {}", self,
                 output);
  }
  Sizes sizes(self.sizes.first(2));
  sizes.append(output);
  return in_format(rule, sizes, self.dtype, suggest_memory_format(self));
}

template <int64_t dims>
Tensor upsample_by(RuleContext& rule, const Tensor& self, std::optional<List<Size>> output) {
  const Argument& factors = rule.arguments().back();
  rule.require(output.has_value() == factors.is_none(), "give either output_size or scale_factors");
  if (output) return upsample<dims>(rule, self, *output);
  rule.require_rank(self, dims + 2);
  rule.require(std::ssize(factors.items()) == dims, "expected {} scale factors, but got {}", dims,
               factors);
  const detail::Scalars scalars(rule.shapes());
  Sizes sizes;
  for (const Argument& factor : factors.items()) {
    const Size size = self.size(sizes.size() + 2);
    sizes.push_back(
        factor.kind() == ArgumentKind::floating
            ? scale_size(size, factor.floating())
            : scalars.size(scalars.floor(scalars.multiply(detail::as_argument(size), factor))));
  }
  return upsample<dims>(rule, self, sizes);
}

template <bool keeps_format>
Tensor upsample_backward(RuleContext& rule, const Tensor& grad, Unused, List<Size> input_sizes) {
  rule.require_rank(grad, input_sizes.size());
  return in_format(rule, input_sizes, grad.dtype,
                   keeps_format ? suggest_memory_format(grad) : MemoryFormat::contiguous_format);
}

Tensor grid_sample(RuleContext& rule, const Tensor& input, const Tensor& grid) {
  rule.require_rank(input, 4, 5);
  rule.require_rank(grid, input.rank());
  require_floating(rule, input);
  rule.require(!has_zero(input.sizes.drop_first(2)), "cannot sample the empty {}", input);
  const char* const message = "the grid {} does not suit {}";
  rule.require_equal(grid.size(0), input.size(0), message, grid, input);
  rule.require_equal(grid.size(-1), input.rank() - 2, message, grid, input);
  Sizes sizes(input.sizes.first(2));
  sizes.append(grid.sizes.drop_first(1).drop_last(1));
  return rule.contiguous(sizes, rule.same_dtype(input, grid));
}

Tensor affine_grid(RuleContext& rule, const Tensor& theta, List<Size> image) {
  rule.require(image.size() == 4 || image.size() == 5, "expected 4 or 5 sizes, but got {}", image);
  const int64_t dims = image.size() - 2;
  rule.require_shape(theta, {image[0], dims, dims + 1});
  Sizes sizes(image);
  sizes.erase(1);
  sizes.push_back(dims);
  return rule.contiguous(sizes, theta.dtype);
}

struct Resampling {
  const char* forward;
  const char* backward;
};

#define REFOLD_RESAMPLING(n, rank, flags)                                      \
  Resampling{"(Tensor self, SymInt[" #n "] output_size, " flags ") -> Tensor", \
             "(Tensor grad_output, SymInt[" #n "] output_size, SymInt[" #rank  \
             "] input_size, " flags ") -> Tensor"}
#define REFOLD_SCALES_2D "float? scales_h=None, float? scales_w=None"

template <int64_t dims>
void add_resampling(Registry& registry, std::initializer_list<const char*> names,
                    Resampling signatures) {
  const bool aligns =
      std::string_view(signatures.forward).find("align_corners") != std::string_view::npos;
  for (const std::string name : names) {
    registry.add({name.c_str()}, signatures.forward, upsample<dims>);
    // The gradients of bicubic images and of nearest volumes know only the contiguous format.
    const bool keeps_format = name.find(dims == 3 ? "nearest" : "bicubic") == std::string::npos;
    registry.add({(name + "_backward").c_str()}, signatures.backward,
                 keeps_format ? upsample_backward<true> : upsample_backward<false>);
    registry.add({(name + ".vec").c_str()},
                 aligns ? "(Tensor input, SymInt[]? output_size, bool align_corners, float[]? "
                          "scale_factors) -> Tensor"
                        : "(Tensor input, SymInt[]? output_size, float[]? scale_factors) -> Tensor",
                 upsample_by<dims>);
  }
}

}  // namespace

void add_upsampling(Registry& registry) {
  add_resampling<1>(registry, {"upsample_nearest1d", "_upsample_nearest_exact1d"},
                    REFOLD_RESAMPLING(1, 3, "float? scales=None"));
  add_resampling<2>(registry, {"upsample_nearest2d", "_upsample_nearest_exact2d"},
                    REFOLD_RESAMPLING(2, 4, REFOLD_SCALES_2D));
  add_resampling<3>(registry, {"upsample_nearest3d", "_upsample_nearest_exact3d"},
                    REFOLD_RESAMPLING(3, 5, "float? scales_d=None, " REFOLD_SCALES_2D));
  add_resampling<1>(registry, {"upsample_linear1d"},
                    REFOLD_RESAMPLING(1, 3, "bool align_corners, float? scales=None"));
  add_resampling<2>(registry,
                    {"upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bilinear2d_aa",
                     "_upsample_bicubic2d_aa"},
                    REFOLD_RESAMPLING(2, 4, "bool align_corners, " REFOLD_SCALES_2D));
  add_resampling<3>(
      registry, {"upsample_trilinear3d"},
      REFOLD_RESAMPLING(3, 5, "bool align_corners, float? scales_d=None, " REFOLD_SCALES_2D));
  registry.add({"grid_sampler", "grid_sampler_2d", "grid_sampler_3d"},
               "(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool "
               "align_corners) -> Tensor",
               grid_sample);
  registry.add("affine_grid_generator(Tensor theta, SymInt[] size, bool align_corners) -> Tensor",
               affine_grid);
}

}  // namespace refold::ops
