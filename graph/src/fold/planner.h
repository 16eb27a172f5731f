// Choosing which runs of one graph's nodes become calls.
#pragma once

#include "fold/confirm.h"

namespace refold::detail {

struct PlanOptions {
  uint32_t min_nodes = 0;
  /// Whether a new body may hold a call of this one.
  std::function<bool(GraphId)> may_nest;
  /// Whether new bodies will be searched for repeats of their own.
  bool searches_bodies = false;
};

/// Families that do not overlap, in the order of their first copies.
Confirmed plan_regions(NodeSequence& nodes, const PlanOptions& options);

/// Moves the copies on by up to their slack, to where the fewest values cross between them.
void align_to_fewest_crossings(const NodeSequence& nodes, Repeat& repeat);

}  // namespace refold::detail
