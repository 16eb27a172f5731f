// Histograms in one and in several dimensions.
#include "ops/family.h"
#include "ops/gradients.h"
#include "ops/options.h"

namespace refold::ops {
namespace {

Sizes bins_between(RuleContext& rule, const Tensor& self, List<Tensor> edges) {
  Sizes counts;
  for (const Tensor& along : edges) {
    rule.require_rank(along, 1);
    rule.same_dtype(self, along);
    counts.push_back(along.size(0) - 1);
  }
  return counts;
}

void require_range(RuleContext& rule, int64_t coordinates) {
  const Argument range = argument_named(rule, "range");
  if (!range.is_list()) return;
  const std::span<const Argument> bounds = range.items();
  rule.require(std::ssize(bounds) == 2 * coordinates, "expected {} bounds, but the range is {}",
               2 * coordinates, range);
  for (size_t at = 0; at < bounds.size(); at += 2)
    require_ordered(rule, bounds[at], bounds[at + 1]);
}

// Each row of `points` is one point, and a weight belongs to each.
Tensor counted_points(RuleContext& rule, const Tensor& points, List<Size> bins,
                      const Tensor* weight) {
  rule.require_rank(points, 2, INT64_MAX);
  require_floating(rule, points);
  rule.require_equal(points.size(-1), bins.size(), "the points {} do not match the bins {}", points,
                     bins);
  for (const Size count : bins) rule.require(count > 0, "the bins {} must be positive", bins);
  if (weight != nullptr) {
    rule.same_dtype(points, *weight);
    if (weight->rank() > 0) rule.require_shape(*weight, points.sizes.drop_last(1));
    rule.require_equal(weight->numel() * points.size(-1), points.numel(),
                       "the weights {} do not match the points {}", *weight, points);
  }
  return rule.contiguous(bins, points.dtype);
}

Tensor counts_in_bins(RuleContext& rule, const Tensor& self, List<Size> bins, Unused /*range*/,
                      const Tensor* weight) {
  require_range(rule, bins.size());
  return counted_points(rule, self, bins, weight);
}

Tensor counts_between_edges(RuleContext& rule, const Tensor& self, List<Tensor> edges,
                            const Tensor* weight) {
  return counted_points(rule, self, bins_between(rule, self, edges), weight);
}

Tensors even_edges(RuleContext& rule, const Tensor& self, List<Size> bins) {
  rule.require_rank(self, 2, INT64_MAX);
  require_floating(rule, self);
  rule.require_equal(self.size(-1), bins.size(), "the points {} do not match the bins {}", self,
                     bins);
  require_range(rule, bins.size());
  Tensors edges;
  for (const Size count : bins) edges.push_back(rule.contiguous({count + 1}, self.dtype));
  return edges;
}

void histogram_in_bins(RuleContext& rule, const Tensor& self, List<Size> bins, Unused range,
                       const Tensor* weight) {
  rule.emit(counts_in_bins(rule, self, bins, range, weight));
  rule.emit(even_edges(rule, self, bins));
}

// It returns the edges that it was given.
void histogram_between_edges(RuleContext& rule, const Tensor& self, List<Tensor> edges,
                             Unused /*range*/, const Tensor* weight) {
  rule.emit(counts_between_edges(rule, self, edges, weight));
  rule.emit(edges);
}

TensorPair histogram_of_values(RuleContext& rule, const Tensor& self, Size bins, Unused range,
                               const Tensor* weight) {
  const Tensor points = rule.contiguous({self.numel(), 1}, self.dtype);
  const Tensor weights =
      weight != nullptr ? rule.contiguous({weight->numel()}, weight->dtype) : Tensor();
  return {counts_in_bins(rule, points, {bins}, range, weight != nullptr ? &weights : nullptr),
          rule.contiguous({bins + 1}, self.dtype)};
}

TensorPair histogram_of_values_between(RuleContext& rule, const Tensor& self, const Tensor& edges,
                                       const Tensor* weight) {
  return histogram_of_values(rule, self, bins_between(rule, self, {&edges, 1})[0], {}, weight);
}

}  // namespace

#define REFOLD_WEIGHTED "Tensor? weight=None, bool density=False) -> "
#define REFOLD_RANGED "float[]? range=None, " REFOLD_WEIGHTED

void add_histograms(Registry& registry) {
  registry.add("histogram.bin_ct(Tensor self, int bins=100, *, " REFOLD_RANGED "(Tensor, Tensor)",
               histogram_of_values);
  registry.add("histogram.bins_tensor(Tensor self, Tensor bins, *, " REFOLD_WEIGHTED
               "(Tensor, Tensor)",
               histogram_of_values_between);
  registry.add("histogramdd(Tensor self, int[] bins, " REFOLD_RANGED "(Tensor, Tensor[])",
               histogram_in_bins);
  registry.add("histogramdd.TensorList_bins(Tensor self, Tensor[] bins, " REFOLD_RANGED
               "(Tensor, Tensor[])",
               histogram_between_edges);
  registry.add("_histogramdd_bin_edges(Tensor self, int[] bins, *, " REFOLD_RANGED "Tensor[]",
               even_edges);
  registry.add("_histogramdd_from_bin_cts(Tensor self, int[] bins, *, " REFOLD_RANGED "Tensor",
               counts_in_bins);
  registry.add("_histogramdd_from_bin_tensors(Tensor self, Tensor[] bins, *, " REFOLD_WEIGHTED
               "Tensor",
               counts_between_edges);
}

#undef REFOLD_RANGED
#undef REFOLD_WEIGHTED

}  // namespace refold::ops
