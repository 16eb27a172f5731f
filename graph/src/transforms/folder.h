// Folding, for `fold` and for the builder.
#pragma once

#include <set>

#include "refold/graph/fold.h"

namespace refold::detail {

struct FoldedWithIds {
  Folded folded;
  /// The graph of each of `Analysis::bodies`.
  std::vector<GraphId> bodies;
};

/// With `facts_are_given`, results follow from no rule, so they are part of what a body is.
FoldedWithIds fold_program(const Program& program, const GraphFacts& facts,
                           const FoldOptions& options, bool facts_are_given);

/// Fills in the counts, bodies and segments, and returns the graph of each body.
std::vector<GraphId> survey(const Program& before, const Program& after,
                            const std::set<GraphId>& marked, Analysis& analysis);

}  // namespace refold::detail
