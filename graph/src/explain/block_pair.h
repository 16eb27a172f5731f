// Two blocks side by side: which nodes correspond, and what first sets them apart.
#pragma once

#include "compare/difference.h"
#include "explain/layers.h"
#include "regions/node_sequence.h"

namespace refold::detail {

/// A difference that does not follow from an earlier one.
struct Cause {
  Difference difference;
  /// The positions of the two nodes in the graph.
  uint32_t left = 0;
  uint32_t right = 0;
  /// In the alignment of the blocks.
  uint32_t row = 0;
  /// If it is in the metadata of something that the right block is given, that value.
  std::optional<ValueId> input;
};

/// Pairs of positions in order. One is `no_partner` where only one block has a node.
using Alignment = std::vector<std::pair<uint32_t, uint32_t>>;
inline constexpr uint32_t no_partner = UINT32_MAX;

/// `add` for every overload of `aten.add` and `aten.add_`, and for `torch.add` or `Tensor.add_`.
std::string_view operator_family(const Node& node);

class BlockPair {
 public:
  /// All three must outlive it.
  BlockPair(NodeSequence& nodes, const Block& left, const Block& right);

  /// Constants that change no result's metadata are causes of their own. Any other difference
  /// spreads to later nodes, so it is the last. Empty for equal blocks.
  std::vector<Cause> causes() { return find_causes(false); }
  /// The same, apart from whether a computed tensor needs a gradient, which has its cause
  /// elsewhere.
  std::vector<Cause> own_causes() { return find_causes(true); }
  /// Whether they share too few operators to be meant as copies.
  bool are_of_other_kinds();
  /// Whether only the right one has a node that gives a size, or a result that later blocks use.
  bool right_computes_for_others();
  /// Whether all such nodes give sizes, which an export computes once, where they are first used.
  bool right_computes_only_sizes();
  /// The first own cause beside such nodes and those that lead to them. Wiring is not compared.
  std::vector<Cause> causes_beside_those();
  std::vector<ComparedLine> lines_around(const Cause& cause) { return lines_at(cause.row); }
  /// Around a node of either block.
  std::vector<ComparedLine> lines_around(uint32_t position);

 private:
  std::vector<ComparedLine> lines_at(int64_t row);
  std::vector<Cause> find_causes(bool are_own);
  bool differs_in_gradient_only(size_t field) const;
  const Alignment& alignment();
  bool has_equal_operators(std::pair<uint32_t, uint32_t> row) const;
  bool is_for_others(uint32_t position) const;
  Cause cause_at(size_t left_field, size_t right_field);
  Cause in_operators(uint32_t row);
  std::optional<Cause> in_weights(size_t left_field, size_t right_field, Property property);

  NodeSequence& nodes_;
  const Block& left_;
  const Block& right_;
  DescribedRegion a_;
  DescribedRegion b_;
  Alignment alignment_;
};

}  // namespace refold::detail
