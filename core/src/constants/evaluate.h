// Computing the contents of small tensors exactly as PyTorch's CPU kernels would, or not at all.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "refold/core/operator.h"

namespace refold::detail {

/// Scalars of one type, in row-major order. Integers may be symbolic.
using Elements = std::vector<Argument>;

/// A tensor with known contents.
struct Constant {
  DType dtype = DType::float32;
  std::vector<int64_t> sizes;
  Elements elements;
};

/// Whether contents of this dtype are tracked: `bool`, the usual integers, `float32` and `float64`.
bool is_tracked(DType dtype);

/// The scalar as an element of `dtype`. Empty where the conversion is not defined.
std::optional<Argument> converted(const Argument& value, DType dtype);

/// The elements that `strides` and `offset` pick from `storage`. Empty if they reach outside it.
std::optional<Elements> gathered(const Elements& storage, std::span<const int64_t> sizes,
                                 std::span<const int64_t> strides, int64_t offset);

/// A call whose tensor arguments are all constants.
struct ConstantCall {
  const Operator& op;
  std::span<const Argument> arguments;
  std::span<const Constant> tensors;
  /// Its elements are what is asked for.
  const Constant& result;
  ShapeEnv& shapes;
};

using ConstantRule = std::optional<Elements> (*)(const ConstantCall&);

/// Null for an operator that is not evaluated.
ConstantRule find_constant_rule(const Operator& op);

}  // namespace refold::detail
