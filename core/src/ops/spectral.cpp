// Fourier transforms.
//
// The kernels take one batch dimension followed by the transformed ones, and the result keeps that
// order in memory. The layouts here are those of MKL, which PyTorch's x86 builds use.
#include <algorithm>

#include "ops/family.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "ops/views.h"

namespace refold::ops {
namespace {

// The last of `dims` stays last if it is the halved one.
Tensor transformed(RuleContext& rule, const Tensor& self, List<Size> sizes, Dims dims,
                   bool keeps_last, DType dtype) {
  if (rule.device().kind == DeviceKind::cuda && dims.size() > 3)
    rule.unsupported("cuFFT transforms {} in several steps", dims);
  const auto is_outer = [&](int64_t a, int64_t b) {
    return decide_or(self.strides[a] > self.strides[b], false);
  };
  std::stable_sort(dims.begin(), dims.end() - (keeps_last ? 1 : 0), is_outer);
  Dims order;
  for (int64_t d = 0; d < self.rank(); ++d) {
    if (std::ranges::find(dims, d) == dims.end()) order.push_back(d);
  }
  std::stable_sort(order.begin(), order.end(), is_outer);
  order.append(dims);
  std::ranges::reverse(order);
  return rule.strided(sizes, strides_in_order(sizes, order), dtype);
}

Dims transformed_dims(RuleContext& rule, const Tensor& self, List<int64_t> dims) {
  rule.require(self.rank() > 0 && !dims.empty(), "cannot transform the dimensions {} of {}", dims,
               self);
  return wrap_dims(rule, dims, self.rank());
}

Tensor complex_to_complex(RuleContext& rule, const Tensor& self, List<int64_t> dims) {
  rule.require(is_complex(self.dtype), "expected a complex dtype, but got {}", self.dtype);
  if (dims.empty()) return rule.like(self, self.dtype);
  return transformed(rule, self, self.sizes, transformed_dims(rule, self, dims), false, self.dtype);
}

Tensor real_to_complex(RuleContext& rule, const Tensor& self, List<int64_t> given, Unused,
                       bool onesided) {
  require_floating(rule, self);
  const Dims dims = transformed_dims(rule, self, given);
  Sizes sizes = self.sizes;
  if (onesided) sizes[dims.back()] = floor_div(sizes[dims.back()], 2) + 1;
  return transformed(rule, self, sizes, dims, true, to_complex(rule, self.dtype));
}

Tensor complex_to_real(RuleContext& rule, const Tensor& self, List<int64_t> given, Unused,
                       Size length) {
  const Dims dims = transformed_dims(rule, self, given);
  const Tensor input = dims.size() > 1 ? complex_to_complex(rule, self, dims.drop_last(1)) : self;
  Sizes sizes = self.sizes;
  sizes[dims.back()] = length;
  return transformed(rule, input, sizes, {dims.back()}, true, to_real(self.dtype));
}

enum class Transform : uint8_t { full, from_real, to_real, from_real_inverse };

// Crops or pads the input to the lengths of the signal first.
template <Transform kind>
Tensor fft_over(RuleContext& rule, const Tensor& self, List<Size> lengths, List<int64_t> given) {
  Dims all(given);
  for (int64_t d = lengths.empty() ? 0 : self.rank() - lengths.size();
       given.empty() && d < self.rank(); ++d)
    all.push_back(d);
  const Dims dims = transformed_dims(rule, self, all);
  rule.require(lengths.empty() || lengths.size() == dims.size(),
               "the lengths {} do not match the dimensions {}", lengths, dims);
  Tensor input = self;
  Size last_length = 2 * (self.size(dims.back()) - 1);
  bool grows = false;
  for (int64_t i = 0; i < lengths.size(); ++i) {
    if (lengths[i].is(-1)) continue;
    const bool is_halved = kind == Transform::to_real && i + 1 == dims.size();
    if (is_halved) last_length = lengths[i];
    input.sizes[dims[i]] = is_halved ? floor_div(lengths[i], 2) + 1 : lengths[i];
    grows = grows || decide_or(input.sizes[dims[i]] > self.size(dims[i]), true);
  }
  for (const int64_t d : dims)
    rule.require(input.sizes[d] > 0, "cannot transform the empty {}", input);
  DType dtype = to_inexact(rule, self.dtype);
  const bool starts_real =
      kind == Transform::full ? !is_complex(dtype) : kind != Transform::to_real;
  if (!starts_real) dtype = to_complex(rule, dtype);
  if (grows) {
    input = in_format(rule, input.sizes, dtype, suggest_memory_format(input));
  } else if (dtype != self.dtype) {
    input = rule.like(input, dtype);
  }
  if (kind == Transform::to_real) return complex_to_real(rule, input, dims, {}, last_length);
  if (kind == Transform::from_real) return real_to_complex(rule, input, dims, {}, true);
  if (kind == Transform::from_real_inverse) {
    const Tensor half = real_to_complex(rule, input, {dims.back()}, {}, true);
    return dims.size() == 1 ? conj(rule, half) : complex_to_complex(rule, half, dims.drop_last(1));
  }
  input.dtype = to_complex(rule, dtype);
  return complex_to_complex(rule, input, dims);
}

template <Transform kind>
Tensor fft_along(RuleContext& rule, const Tensor& self, std::optional<Size> length, int64_t dim) {
  return fft_over<kind>(rule, self, {length.value_or(-1)}, {dim});
}

// Of real numbers, it is the forward transform, lazily conjugated.
Tensor inverse_along(RuleContext& rule, const Tensor& self, std::optional<Size> length,
                     int64_t dim) {
  const Tensor result = fft_along<Transform::full>(rule, self, length, dim);
  return is_complex(self.dtype) ? result : conj(rule, result);
}

template <Transform kind>
void add_transform(Registry& registry, const std::string& name, Rule along = fft_along<kind>) {
  registry.add({name.c_str()},
               "(Tensor self, SymInt? n=None, int dim=-1, str? norm=None) -> Tensor", along);
  registry.add({(name + '2').c_str()},
               "(Tensor self, SymInt[1]? s=None, int[1] dim=[-2, -1], str? norm=None) -> Tensor",
               fft_over<kind>);
  registry.add({(name + 'n').c_str()},
               "(Tensor self, SymInt[1]? s=None, int[1]? dim=None, str? norm=None) -> Tensor",
               fft_over<kind>);
}

}  // namespace

void add_spectral(Registry& registry) {
  registry.add("_fft_c2c(Tensor self, SymInt[] dim, int normalization, bool forward) -> Tensor",
               complex_to_complex);
  registry.add("_fft_r2c(Tensor self, int[] dim, int normalization, bool onesided) -> Tensor",
               real_to_complex);
  registry.add(
      "_fft_c2r(Tensor self, int[] dim, int normalization, SymInt last_dim_size) -> Tensor",
      complex_to_real);
  add_transform<Transform::full>(registry, "fft_fft");
  add_transform<Transform::full>(registry, "fft_ifft", inverse_along);
  add_transform<Transform::from_real_inverse>(registry, "fft_ihfft");
  add_transform<Transform::from_real>(registry, "fft_rfft");
  add_transform<Transform::to_real>(registry, "fft_irfft");
}

}  // namespace refold::ops
