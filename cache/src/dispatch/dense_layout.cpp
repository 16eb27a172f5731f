#include "dispatch/dense_layout.h"

#include <algorithm>
#include <numeric>

namespace refold::detail {
namespace {

// The strides of a tensor that may be empty are written either way.
bool is_step(Size stride, Size product, Size product_of_at_least_one) {
  return refold::known(stride == product) || refold::known(stride == product_of_at_least_one);
}

}  // namespace

DimensionOrder row_major_order(size_t rank) {
  DimensionOrder order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

bool is_dense_in(const TensorMeta& meta, const DimensionOrder& order, ShapeEnv& shapes) {
  Size product = 1;
  Size product_of_at_least_one = 1;
  for (const size_t dimension : order) {
    const Size size = shapes.size(meta.sizes[dimension]);
    if (size.is(1)) continue;
    if (!is_step(shapes.size(meta.strides[dimension]), product, product_of_at_least_one)) {
      return false;
    }
    product *= size;
    product_of_at_least_one *= refold::max(size, 1);
  }
  return true;
}

std::optional<DimensionOrder> dense_order(const TensorMeta& meta, ShapeEnv& shapes) {
  DimensionOrder order = row_major_order(meta.sizes.size());
  if (is_dense_in(meta, order, shapes)) return order;
  Size product = 1;
  Size product_of_at_least_one = 1;
  for (auto next = order.begin(); next != order.end(); ++next) {
    const auto found = std::find_if(next, order.end(), [&](size_t dimension) {
      return meta.sizes[dimension] == SymInt(1) ||
             is_step(shapes.size(meta.strides[dimension]), product, product_of_at_least_one);
    });
    if (found == order.end()) return std::nullopt;
    std::rotate(next, found, found + 1);
    product *= shapes.size(meta.sizes[*next]);
    product_of_at_least_one *= refold::max(shapes.size(meta.sizes[*next]), 1);
  }
  return order;
}

std::vector<SymInt> dense_strides(std::span<const SymInt> sizes, const DimensionOrder& order,
                                  ShapeEnv& shapes) {
  std::vector<SymInt> strides(sizes.size());
  Size step = 1;
  for (const size_t dimension : order) {
    strides[dimension] = step.sym_int();
    step *= refold::max(shapes.size(sizes[dimension]), 1);
  }
  return strides;
}

}  // namespace refold::detail
