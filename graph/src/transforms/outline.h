// Writing out one graph of a plan.
#pragma once

#include <functional>

#include "refold/graph/graph_writer.h"
#include "refold/graph/plan.h"

namespace refold::detail {

/// A planned graph, with the way back to its source.
struct Outlined : GraphWriter {
  /// By cut, the same cut in the source.
  std::vector<uint32_t> cuts;
  /// For a preview: by value, the same value in the source. A lifted number has none.
  std::vector<ValueId> origins;
};

/// The graph of the program that stands for one of `Plan::graphs`.
using GraphOfPlanned = std::function<GraphId(uint32_t)>;

/// With the `facts` of the source, the result is a preview for the planner: it has facts too, and
/// its calls leave their numbers out. `calls_made` numbers the calls' names.
Outlined outline(Program& program, const PlannedGraph& planned, const GraphOfPlanned& graph_of,
                 const GraphFacts* facts, uint64_t& calls_made);

/// Whether the planned graph has the very nodes of its source.
inline bool is_unchanged(const PlannedGraph& planned) {
  return !planned.run && planned.calls.empty() && planned.replaced.empty();
}

}  // namespace refold::detail
