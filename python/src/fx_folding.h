// A folded program, of any source, in the form that Python makes FX from.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <map>

#include "refold/graph/plan.h"

namespace refold::python {

namespace nb = nanobind;

/// A call that folding has made.
struct BodyCall {
  uint32_t body = 0;
  nb::list operands;
  /// What it passes after them: an int for an index, and otherwise a float.
  nb::list numbers;
  nb::list results;
  /// The positions, in the graph that it came from, of the nodes that it stands for.
  std::pair<uint32_t, uint32_t> run;
};

/// What `apply` has built. Graphs go by their numbers in that program. For a target that compiles
/// pieces, the root is the driver.
class Folding {
 public:
  Folding(const Program& program, const GraphFacts& facts, const detail::Target& target,
          const FoldOptions& options, Analysis& analysis);

  const Program& program() const { return program_; }
  const std::string& obstacle() const { return plan_.obstacle; }
  /// Null for a graph that is as it came.
  const detail::PlannedGraph* planned(uint32_t graph) const;
  /// False for a piece.
  bool repeats(uint32_t body) const { return numbers_.at(GraphId{body}) < first_piece_; }
  /// The positions of those that a body of the root writes to.
  std::vector<uint32_t> written_operands(uint32_t body) const;
  /// See `body_key`.
  nb::bytes key(uint32_t body) const;

 private:
  detail::Plan plan_;
  Program program_;
  GraphFacts facts_;
  std::map<GraphId, size_t> numbers_;
  size_t first_piece_;
};

/// `(inputs, nodes, outputs)`. A node is a `BodyCall`, or what `node` makes of one of the source's.
nb::tuple read_graph(const Graph& graph, const detail::PlannedGraph* planned,
                     const std::function<nb::object(Operand)>& value,
                     const std::function<nb::object(NodeId)>& node);

}  // namespace refold::python
