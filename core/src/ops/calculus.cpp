// Integrals and derivatives of sampled functions.
#include "ops/broadcast.h"
#include "ops/copies.h"
#include "ops/family.h"
#include "ops/gradients.h"
#include "ops/options.h"
#include "ops/promotion.h"
#include "ops/reductions.h"
#include "ops/strides.h"
#include "ops/views.h"
#include "refold/core/shape_env.h"

namespace refold::ops {
namespace {

int64_t sampled_dim(RuleContext& rule, const Tensor& samples, int64_t dim) {
  rule.require_rank(samples, 1, INT64_MAX);
  rule.require(samples.dtype != DType::boolean, "the samples may not be bool");
  return rule.wrap_dim(dim, samples.rank());
}

// One value for each pair of neighbours.
Tensor between_samples(RuleContext& rule, const Tensor& samples, int64_t dim) {
  return slice(rule, samples, dim, 1, std::nullopt, 1);
}

// The area of each trapezoid. Without positions, they are evenly spaced.
Tensor trapezoids(RuleContext& rule, const Tensor& y, const Tensor* x, int64_t dim) {
  Tensor areas = between_samples(rule, y, dim);
  if (x != nullptr) {
    rule.require(x->dtype != DType::boolean, "the positions may not be bool");
    Sizes sizes(std::max<int64_t>(y.rank() - x->rank(), 0), 1);
    sizes.append(x->sizes);
    if (x->rank() == 1) {
      rule.require_equal(x->size(0), y.size(dim), "the positions {} do not match the samples {}",
                         *x, y);
      std::swap(sizes[dim], sizes.back());
    }
    areas = arithmetic(rule, areas, between_samples(rule, rule.contiguous(sizes, x->dtype), dim));
  }
  // They are added up by `sum` or `cumsum`, which CUDA's autocast runs in float32.
  const DType dtype = to_inexact(rule, areas.dtype);
  const bool is_widened = y.device.kind == DeviceKind::cuda && rule.settings().autocast_cuda &&
                          is_floating(dtype) && dtype != DType::float64;
  return rule.contiguous(areas.sizes, is_widened ? DType::float32 : dtype);
}

template <bool is_cumulative>
Tensor integral(RuleContext& rule, const Tensor& y, Unused /*spacing*/, int64_t dim) {
  if (!is_cumulative && is_zero(y.size(rule.wrap_dim(dim, y.rank()))))
    return without_grad(reduce(rule, y, {dim}, false, y.dtype));
  dim = sampled_dim(rule, y, dim);
  const Tensor* const x = rule.tensors().size() > 1 ? &rule.tensors()[1] : nullptr;
  const Tensor areas = trapezoids(rule, y, x, dim);
  return is_cumulative ? areas : reduce(rule, areas, {dim}, false, areas.dtype);
}

// Central differences, joined with a one-sided one at each end.
Tensor derivative(RuleContext& rule, const Tensor& self, const Tensor* positions, int64_t dim,
                  int64_t edge_order) {
  rule.require(self.size(dim) > edge_order, "dimension {} of {} is too short for edges of order {}",
               dim, self, edge_order);
  if (positions != nullptr) {
    rule.require_rank(*positions, 1);
    if (!same_sizes(positions->sizes, {self.size(dim)}))
      rule.unsupported("the positions {} do not match dimension {} of {}", *positions, dim, self);
  }
  const DType dtype = to_inexact(rule, result_type(rule, {&self, positions}));
  const auto differences = [&](Size length) {
    const Tensor part = narrow(rule, self, dim, 0, length);
    return elementwise(rule, {&part}, dtype);
  };
  return cat(rule, {differences(1), differences(self.size(dim) - 2), differences(1)}, dim);
}

// Every overload: the spacing is one number, a list of them or of positions, or not given.
void derivatives(RuleContext& rule, const Tensor& self) {
  const Argument spacing = argument_named(rule, "spacing");
  const Argument given = argument_named(rule, "dim");
  const Argument order = argument_named(rule, "edge_order");
  rule.require(order == Argument(1) || order == Argument(2), "edge_order must be 1 or 2, but is {}",
               order);
  rule.require(self.dtype != DType::uint8 && self.dtype != DType::boolean,
               "cannot take differences of {}", self.dtype);
  Dims dims;
  for (int64_t d = 0; given.is_none() && d < self.rank(); ++d) dims.push_back(d);
  for_each_leaf({&given, given.is_none() ? 0U : 1U}, [&](const Argument& dim) {
    dims.push_back(specialize(rule.shapes().size(dim.sym_int())));
  });
  rule.require(!spacing.is_list() || std::ssize(spacing.items()) == dims.size(),
               "expected one spacing for each of the dimensions {}", dims);
  const List<Tensor> positions = rule.tensors().drop_first(1);
  dims = wrap_dims(rule, dims, self.rank());
  for (int64_t at = 0; at < dims.size(); ++at) {
    const Tensor* const along = positions.empty() ? nullptr : &positions[at];
    rule.emit(
        with_grad_from(derivative(rule, self, along, dims[at], order.integer()), {&self, along}));
  }
}

}  // namespace

#define REFOLD_EDGES ", int edge_order=1) -> Tensor[]"

void add_calculus(Registry& registry) {
  const char* const at_positions = "(Tensor y, Tensor x, *, int dim=-1) -> Tensor";
  const char* const evenly = "(Tensor y, *, Scalar dx=1, int dim=-1) -> Tensor";
  registry.add({"trapezoid.x", "trapz.x"}, at_positions, integral<false>);
  registry.add({"trapezoid.dx"}, evenly, integral<false>);
  registry.add("trapz.dx(Tensor y, *, float dx=1.0, int dim=-1) -> Tensor", integral<false>);
  registry.add({"cumulative_trapezoid.x"}, at_positions, integral<true>);
  registry.add({"cumulative_trapezoid.dx"}, evenly, integral<true>);

  for (const char* const schema : {
           "gradient.scalarint(Tensor self, *, Scalar? spacing=None, int? dim=None" REFOLD_EDGES,
           "gradient.scalararray(Tensor self, *, Scalar spacing, int[] dim" REFOLD_EDGES,
           "gradient.array(Tensor self, *, int[] dim" REFOLD_EDGES,
           "gradient.scalarrayint(Tensor self, *, Scalar[] spacing, int? dim=None" REFOLD_EDGES,
           "gradient.scalarrayarray(Tensor self, *, Scalar[] spacing, int[] dim" REFOLD_EDGES,
           "gradient.tensorarrayint(Tensor self, *, Tensor[] spacing, int? dim=None" REFOLD_EDGES,
           "gradient.tensorarray(Tensor self, *, Tensor[] spacing, int[] dim" REFOLD_EDGES,
       }) {
    registry.add(schema, derivatives);
  }
}

#undef REFOLD_EDGES

}  // namespace refold::ops
