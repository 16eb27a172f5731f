// Building a graph and its facts from nodes of another, so that nothing is propagated again.
#pragma once

#include "regions/node_sequence.h"

namespace refold::detail {

struct OwnedGraph {
  Graph graph;
  GraphFacts facts;

  KnownGraph known() const { return {graph, facts}; }
};

class GraphCopy {
 public:
  /// `renumbered` has room for each value of the source, and may be shared by copies made in turn.
  GraphCopy(const KnownGraph& source, std::vector<ValueId>& renumbered)
      : source_(source), renumbered_(renumbered) {}

  /// Only an input that stays one keeps its example.
  void add_input(ValueId value, bool keeps_record);
  /// With `bodies`, the node's graphs are replaced by those, in order.
  void add_node(NodeId id, std::span<const GraphId> bodies = {});
  /// A call of `body` that stands for the nodes from `begin` up to `end`.
  void add_call(GraphId body, std::span<const ValueId> operands, std::span<const ValueId> results,
                const Graph::NewNode& labelled, uint32_t begin, uint32_t end);
  OwnedGraph finish(std::span<const Operand> outputs) &&;

 private:
  Operand translated(Operand operand) const {
    return operand.is_value() ? Operand(renumbered_[index(operand.value())]) : operand;
  }
  void define(ValueId source, ValueId copy, bool keeps_record);

  KnownGraph source_;
  std::vector<ValueId>& renumbered_;
  OwnedGraph copy_;
  std::vector<Operand> operands_;
};

}  // namespace refold::detail
