// Which results have strides that a rule can only guess, because they depend on the kernel that
// PyTorch picks on the machine at hand.
#pragma once

#include <cstdint>
#include <span>

#include "refold/core/operator.h"

namespace refold::detail {

/// What decides the layout of an operator's results.
enum class LayoutSource : uint8_t {
  /// The layouts of its arguments, or so it must be assumed.
  arguments,
  /// Nothing: it is the same for every layout of the arguments.
  fixed,
  /// The kernel too. The kinds differ in when there is a choice.
  attention,
  convolution,
  normalization,
};

/// It compares names, so keep the answer.
LayoutSource layout_source(const Operator& op);

/// Whether kernels that leave different layouts may run for these arguments.
bool depends_on_kernel(LayoutSource source, std::span<const Argument> arguments, ShapeEnv& shapes);

}  // namespace refold::detail
