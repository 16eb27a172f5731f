#include "refold/core/kernel_choice.h"

#include <algorithm>
#include <string>

#include "refold/core/context.h"
#include "refold/core/shape_env.h"

namespace refold::detail {
namespace {

// Names stand between spaces, and cover all of their overloads.
constexpr std::pair<LayoutSource, std::string_view> layout_lists[] = {
    {LayoutSource::fixed,
     " _log_softmax _softmax addmm baddbmm bmm contiguous embedding layer_norm linear log_softmax"
     " matmul mm native_layer_norm softmax "},
    {LayoutSource::attention, " scaled_dot_product_attention "},
    {LayoutSource::convolution,
     " _convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
     " convolution "},
    {LayoutSource::normalization,
     " _batch_norm_impl_index _batch_norm_no_update _batch_norm_with_update"
     " _batch_norm_with_update_functional batch_norm group_norm instance_norm rms_norm "},
};

// It asks nothing of symbols, so false may also mean unknown.
bool is_plainly_row_major(const TensorMeta& meta, ShapeEnv& shapes) {
  Size expected = 1;
  for (size_t dim = meta.sizes.size(); dim-- > 0;) {
    if (!refold::known(shapes.size(meta.strides[dim]) == expected)) return false;
    expected *= shapes.size(meta.sizes[dim]);
  }
  return true;
}

}  // namespace

LayoutSource layout_source(const Operator& op) {
  constexpr std::string_view prefix = "aten.";
  if (!op.name().starts_with(prefix)) return LayoutSource::arguments;
  const std::string_view name = op.name().substr(prefix.size());
  const std::string spaced = std::string(" ").append(name.substr(0, name.find('.'))) + ' ';
  for (const auto& [source, names] : layout_lists) {
    if (names.find(spaced) != std::string_view::npos) return source;
  }
  return LayoutSource::arguments;
}

bool depends_on_kernel(LayoutSource source, std::span<const Argument> arguments, ShapeEnv& shapes) {
  if (source == LayoutSource::arguments || source == LayoutSource::fixed) return false;
  return std::ranges::any_of(arguments, [&](const Argument& argument) {
    if (!argument.is_tensor()) return false;
    const TensorMeta& meta = shapes.context().meta(argument.tensor().meta);
    if (meta.device.kind == DeviceKind::meta) return false;
    const bool on_cpu = meta.device.kind == DeviceKind::cpu;
    if (source == LayoutSource::attention) return !on_cpu;
    // On the CPU, only oneDNN keeps a volume channels last, and the processor decides if it runs.
    const bool has_choice =
        !on_cpu || (source == LayoutSource::convolution && meta.sizes.size() == 5);
    // All kernels leave contiguous operands contiguous.
    return has_choice && !is_plainly_row_major(meta, shapes);
  });
}

}  // namespace refold::detail
