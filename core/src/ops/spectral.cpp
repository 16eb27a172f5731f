// Fourier transforms.
//
// The kernels take one batch dimension followed by the transformed ones, and the result keeps that
// order in memory. Off CUDA the layouts are those of MKL, which PyTorch's x86 builds use.
#include <algorithm>

#include "ops/broadcast.h"
#include "ops/family.h"
#include "ops/options.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "ops/views.h"

namespace refold::ops {
namespace {

constexpr int64_t most_cufft_dims = 3;

bool uses_cufft(RuleContext& rule) { return rule.device().kind == DeviceKind::cuda; }

// Otherwise cuFFT takes the halved dimension apart from the others.
bool is_one_cufft_step(List<int64_t> dims) {
  return dims.size() <= most_cufft_dims && !(dims.size() > 1 && dims[0] == 0 && dims[1] == 1);
}

Dims outermost_first(const Tensor& self, Dims dims) {
  std::ranges::stable_sort(dims, [&](int64_t a, int64_t b) {
    return decide_or(self.strides[a] > self.strides[b], false);
  });
  return dims;
}

// One run of a kernel.
Tensor transformed(RuleContext& rule, const Tensor& self, List<Size> sizes, List<int64_t> dims,
                   DType dtype) {
  Dims batch;
  for (int64_t d = 0; d < self.rank(); ++d) {
    if (std::ranges::find(dims, d) == dims.end()) batch.push_back(d);
  }
  Dims order = outermost_first(self, batch);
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
  Tensor result = self;
  for (Dims left = transformed_dims(rule, self, dims); !left.empty();) {
    const Dims sorted = outermost_first(result, left);
    const int64_t count = uses_cufft(rule) ? std::min(left.size(), most_cufft_dims) : left.size();
    result = transformed(rule, result, self.sizes, sorted.last(count), self.dtype);
    left = sorted.drop_last(count);
  }
  return result;
}

Tensor real_to_complex(RuleContext& rule, const Tensor& self, List<int64_t> given, Unused,
                       bool onesided) {
  require_floating(rule, self);
  const Dims dims = transformed_dims(rule, self, given);
  const DType dtype = to_complex(rule, self.dtype);
  Sizes halved = self.sizes;
  halved[dims.back()] = floor_div(halved[dims.back()], 2) + 1;
  const Sizes& sizes = onesided ? halved : self.sizes;
  if (!uses_cufft(rule)) {
    Dims order = outermost_first(self, dims.drop_last(1));
    order.push_back(dims.back());
    return transformed(rule, self, sizes, order, dtype);
  }
  if (is_one_cufft_step(dims)) return transformed(rule, self, sizes, dims, dtype);
  if (!same_sizes(sizes, halved)) return rule.contiguous(sizes, dtype);
  return complex_to_complex(rule, transformed(rule, self, sizes, dims.last(1), dtype),
                            dims.drop_last(1));
}

Tensor complex_to_real(RuleContext& rule, const Tensor& self, List<int64_t> given, Unused,
                       Size length) {
  const Dims dims = transformed_dims(rule, self, given);
  Sizes sizes = self.sizes;
  sizes[dims.back()] = length;
  // cuFFT overwrites its input, so it is given a contiguous copy.
  if (uses_cufft(rule) && is_one_cufft_step(dims)) {
    return transformed(rule, rule.contiguous(self.sizes, self.dtype), sizes, dims,
                       to_real(self.dtype));
  }
  const Tensor input = dims.size() > 1 ? complex_to_complex(rule, self, dims.drop_last(1)) : self;
  return transformed(rule, input, sizes, dims.last(1), to_real(self.dtype));
}

// Transforms overlapping frames of the signal, and puts the frequencies before the frames.
Tensor short_time_transform(RuleContext& rule, const Tensor& self, Size length,
                            std::optional<Size> given_hop, std::optional<Size> given_width,
                            const Tensor* window, Unused /*normalized*/,
                            std::optional<bool> onesided, std::optional<bool> gives_complex,
                            std::optional<bool> aligns_to_window) {
  rule.require_rank(self, 1, 2);
  require_inexact(rule, self);
  if (aligns_to_window.value_or(false)) rule.unsupported("align_to_window is not covered");
  const Size hop = given_hop.value_or(floor_div(length, 4));
  const Size width = given_width.value_or(length);
  rule.require((length > 0) & (length <= self.size(-1)), "n_fft {} does not fit the signal {}",
               length, self);
  rule.require(hop > 0, "hop_length must be positive, but is {}", hop);
  rule.require((width > 0) & (width <= length), "win_length {} does not fit n_fft {}", width,
               length);
  Tensor frames = self;
  frames.sizes.back() = floor_div(self.size(-1) - length, hop) + 1;
  frames.strides.back() = self.stride(-1) * hop;
  frames.sizes.push_back(length);
  frames.strides.push_back(self.stride(-1));
  if (window != nullptr) rule.require_shape(*window, {width});
  if (window != nullptr || decide_or(width < length, false)) {
    const DType dtype = window != nullptr ? window->dtype : self.dtype;
    frames = arithmetic(rule, frames, rule.contiguous({length}, dtype));
  }
  const bool is_full = is_complex(frames.dtype);
  rule.require(is_full || gives_complex.has_value(), "a real signal needs return_complex");
  rule.require(!is_full || !onesided.value_or(false), "a complex signal cannot be onesided");
  const Dims last{self.rank()};
  Tensor result =
      transpose(rule,
                is_full ? complex_to_complex(rule, frames, last)
                        : real_to_complex(rule, frames, last, {}, onesided.value_or(true)),
                -2, -1);
  if (gives_complex.value_or(true)) return result;
  for (Size& stride : result.strides) stride *= 2;
  result.sizes.push_back(2);
  result.strides.push_back(1);
  result.dtype = to_real(result.dtype);
  return result;
}

enum class Transform : uint8_t { full, from_real, to_real, from_real_inverse };

// Crops or pads the input to the lengths of the signal first.
template <Transform kind>
Tensor fft_over(RuleContext& rule, const Tensor& self, List<Size> lengths, List<int64_t> given) {
  require_one_of(rule, "norm", {"backward", "forward", "ortho"});
  for (const char* const name : {"s", "dim"}) {
    const Argument list = argument_named(rule, name);
    if (!list.is_list() || !list.items().empty()) continue;
    if (kind == Transform::full) rule.unsupported("a transform of no dimension is not covered");
    rule.fail("{} names no dimension to transform", name);
  }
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
  if (kind == Transform::to_real) {
    rule.require(!last_length.is(0), "the result of transforming {} would be empty", self);
    return complex_to_real(rule, input, dims, {}, last_length);
  }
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
  registry.add(
      "stft(Tensor self, int n_fft, int? hop_length=None, int? win_length=None, Tensor? "
      "window=None, bool normalized=False, bool? onesided=None, bool? return_complex=None, bool? "
      "align_to_window=None) -> Tensor",
      short_time_transform);
}

}  // namespace refold::ops
