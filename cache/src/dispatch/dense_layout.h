// Carrying a dense layout over to other sizes.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "refold/core/shape_env.h"

namespace refold::detail {

/// Dimensions from the innermost to the outermost.
using DimensionOrder = std::vector<size_t>;

/// The order of a contiguous tensor.
DimensionOrder row_major_order(size_t rank);

/// Whether `meta` is provably dense with its dimensions in `order`.
bool is_dense_in(const TensorMeta& meta, const DimensionOrder& order, ShapeEnv& shapes);

/// An order in which `meta` is provably dense, if there is one.
std::optional<DimensionOrder> dense_order(const TensorMeta& meta, ShapeEnv& shapes);

std::vector<SymInt> dense_strides(std::span<const SymInt> sizes, const DimensionOrder& order,
                                  ShapeEnv& shapes);

}  // namespace refold::detail
