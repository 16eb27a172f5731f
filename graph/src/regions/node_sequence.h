// What region finding needs to know of a graph, as tables by node, value and storage.
#pragma once

#include "compare/encoding.h"
#include "refold/graph/graph_writer.h"
#include "refold/graph/target.h"
#include "regions/repeats.h"

namespace refold::detail {

/// A node's position counts from 0. The cut at `p` lies just before node `p`.
struct NodeSequence {
  NodeSequence(BodyShapes& shapes, const Program& program, const KnownGraph& known,
               const Target& target, bool lifts_numbers);

  uint32_t size() const { return static_cast<uint32_t>(tokens.size()); }
  /// The cut just after the value is defined; 0 for an input.
  uint32_t defined_by(ValueId value) const { return index(graph.producer(value)) + 1; }
  bool is_used_from(ValueId value, uint32_t cut) const { return used_until[index(value)] > cut; }
  /// Whether a node between the value's definition and the cut changes its storage's metadata.
  bool is_changed_before(ValueId value, uint32_t cut) const {
    return !changed_at.empty() && changed_at[index(value)] < cut;
  }
  uint32_t storage(ValueId value) const { return encoder.storage(value); }
  /// Whether a node from the cut on writes to the value's storage.
  bool is_written_from(ValueId value, uint32_t cut) const {
    return storage(value) != RegionEncoder::no_storage && written_until[storage(value)] > cut;
  }
  /// Null if the value is not a tensor.
  const TensorMeta* meta(ValueId value) const;
  /// The values that the nodes from `begin` up to `end` take from outside, in order of first use.
  std::vector<ValueId> operands(uint32_t begin, uint32_t end) const;
  /// The results that some copy needs outside itself, as values of the first copy.
  std::vector<ValueId> outputs(const Copies& copies) const;
  /// The value of the copy at `start` that corresponds to `value` of the copy at `first`.
  ValueId counterpart(ValueId value, uint32_t first, uint32_t start) const;

  const Graph& graph;
  const GraphFacts& facts;
  /// What the encoder compares, if the target takes any offset.
  std::vector<Argument> values_without_offsets;
  RegionEncoder encoder;

  /// Equal for nodes with the same operator, constants, metadata and scope, whatever their wiring.
  std::vector<uint32_t> tokens;
  uint32_t token_count = 0;
  Weights weights;
  /// By value, the cut just after its last use. That of an output is past the end.
  std::vector<uint32_t> used_until;
  /// By storage, the cut just after it first appears.
  std::vector<uint32_t> storage_defined_by;
  /// By storage, the cut just after the last write to it, or 0.
  std::vector<uint32_t> written_until;
  /// By value, the next node that changes its storage's metadata. Empty if no node does.
  std::vector<uint32_t> changed_at;
  /// By cut, how many results are live across it, with extra for those still to be written.
  std::vector<uint32_t> crossing;
  /// By cut, the cut just after the node that opened the innermost scope, or 0. Empty without
  /// scopes.
  std::vector<uint32_t> scope;
  /// How many nodes call each body.
  std::map<GraphId, uint32_t> calls;

 private:
  void find_scopes();
  void find_tokens();
  void find_lifetimes();
  void find_metadata_changes();

  // By value. Scratch space, all zero between calls.
  mutable std::vector<uint8_t> is_taken_;
};

inline bool is_call(const Node& node) {
  return node.op->higher_order == HigherOrder::invoke_subgraph;
}

}  // namespace refold::detail
