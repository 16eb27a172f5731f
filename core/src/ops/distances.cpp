// Distances and similarities between vectors.
#include "ops/broadcast.h"
#include "ops/family.h"
#include "ops/options.h"
#include "ops/promotion.h"
#include "ops/reductions.h"

namespace refold::ops {
namespace {

Tensor cdist(RuleContext& rule, const Tensor& a, const Tensor& b) {
  rule.require_rank(a, 2, INT64_MAX);
  rule.require_rank(b, 2, INT64_MAX);
  require_floating(rule, a);
  require_at_least(rule, "p", 0);
  const Argument mode = argument_named(rule, "compute_mode");
  const double choice = real_value(mode).value_or(0);
  rule.require(choice >= 0 && choice <= 2, "the compute_mode {} is unknown", mode);
  rule.require_equal(a.size(-1), b.size(-1), "the vectors of {} and {} differ in length", a, b);
  Sizes sizes = broadcast(rule, a.sizes.drop_last(2), b.sizes.drop_last(2));
  sizes.append({a.size(-2), b.size(-2)});
  return rule.contiguous(sizes, rule.same_dtype(a, b));
}

Tensor pdist(RuleContext& rule, const Tensor& self) {
  rule.require_rank(self, 2);
  require_floating(rule, self);
  return rule.contiguous({floor_div(self.size(0) * (self.size(0) - 1), 2)}, self.dtype);
}

Tensor norm_of_difference(RuleContext& rule, const Tensor& a, const Tensor& b, List<int64_t> dims,
                          bool keepdim) {
  const Tensor difference = arithmetic(rule, a, b);
  return reduce(rule, difference, dims, keepdim, to_real(to_inexact(rule, difference.dtype)));
}

}  // namespace

void add_distances(Registry& registry) {
  registry.add("cdist(Tensor x1, Tensor x2, float p=2, int? compute_mode=None) -> Tensor", cdist);
  registry.add("_cdist_forward(Tensor x1, Tensor x2, float p, int? compute_mode) -> Tensor", cdist);
  registry.add("_euclidean_dist(Tensor x1, Tensor x2) -> Tensor", cdist);
  registry.add("_pdist_forward(Tensor self, float p=2) -> Tensor", pdist);
  registry.add("pdist(Tensor self, float p=2) -> Tensor",
               [](RuleContext& rule, const Tensor& self) {
                 require_at_least(rule, "p", 0);
                 return pdist(rule, self);
               });
  registry.add("dist(Tensor self, Tensor other, Scalar p=2) -> Tensor",
               [](RuleContext& rule, const Tensor& a, const Tensor& b) {
                 return norm_of_difference(rule, a, b, {}, false);
               });
  registry.add(
      "pairwise_distance(Tensor x1, Tensor x2, float p=2, float eps=1e-06, bool keepdim=False) -> "
      "Tensor",
      [](RuleContext& rule, const Tensor& a, const Tensor& b, Unused, Unused, bool keepdim) {
        return norm_of_difference(rule, a, b, {-1}, keepdim);
      });
  registry.add("cosine_similarity(Tensor x1, Tensor x2, int dim=1, float eps=1e-08) -> Tensor",
               [](RuleContext& rule, const Tensor& a, const Tensor& b, int64_t dim) {
                 require_at_least(rule, "eps", 0);
                 return norm_of_difference(rule, a, b, {dim}, false);
               });
}

}  // namespace refold::ops
