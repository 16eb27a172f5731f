// Tells design from accident among the blocks of one list.
#pragma once

#include "explain/explanations.h"

namespace refold::detail {

/// What each node leaves to compile under a plan.
class NodeCosts {
 public:
  NodeCosts(uint32_t nodes, std::span<const Copies> families);

  double of(uint32_t begin, uint32_t end) const { return before_[end] - before_[begin]; }

 private:
  std::vector<double> before_;
};

struct ListContext {
  NodeSequence& nodes;
  const NodeCosts& costs;
  uint32_t min_nodes;
  /// By node, what the refusals there have been said to cost.
  const std::vector<double>& refused;
  /// The blocks were found by their operators, which short runs have in common by chance.
  bool is_guessed = false;
};

struct ListFindings {
  /// Something other than safety keeps its blocks apart.
  bool has_differences = false;
  /// The nodes at which they differ only because each has a size of its own that depends on data.
  std::vector<KeptOut> data_dependent;
  std::optional<Design> design;
};

/// Adds the accidents to `out`.
ListFindings explain_list(const ListContext& context, const BlockList& list, Explanations& out);

/// The sizes that a tensor has in the example, as one number.
uint64_t example_shape(const NodeSequence& nodes, ValueId value);
/// That of the last tensor that the block passes on.
std::optional<uint64_t> output_shape(const NodeSequence& nodes, const Block& block);

}  // namespace refold::detail
