// Describes a folded program: how many nodes it has, its bodies and their calls.
#pragma once

#include <set>

#include "refold/graph/plan.h"

namespace refold::detail {

/// Fills in the counts, bodies, segments and layers, and returns the graph of each body.
std::vector<GraphId> survey(const Program& before, const Plan& plan, const Program& after,
                            const std::set<GraphId>& marked, Analysis& analysis);

}  // namespace refold::detail
