// Dropout and stochastic depth, whose rates often differ from layer to layer.
#pragma once

#include "explain/block_lists.h"

namespace refold::detail {

/// The nodes of a block that drop values at random. At a rate of 0 a block may have none.
class Drops {
 public:
  struct Drop {
    /// Of the node that has the number.
    uint32_t position = 0;
    double rate = 0;
  };

  /// Both must outlive it.
  Drops(const NodeSequence& nodes, const Block& block);

  const Block& block() const { return block_; }
  std::span<const Drop> all() const { return drops_; }
  /// Whether the node does nothing but drop.
  bool includes(uint32_t position) const { return is_included_[position - block_.begin]; }
  /// The operators, shapes and wiring that the block would have without them.
  std::vector<uint64_t> outline() const;

 private:
  const Node& node(uint32_t position) const { return nodes_.graph.nodes()[position]; }
  void include(uint32_t position) { is_included_[position - block_.begin] = true; }
  void include_if_only_used_once(ValueId value);
  void add_mask(uint32_t draw);

  const NodeSequence& nodes_;
  const Block& block_;
  std::vector<Drop> drops_;
  std::vector<bool> is_included_;
  // By node, how often the block uses its results.
  std::vector<uint32_t> use_counts_;
  // For each result that is dropped from, the value that it would be at a rate of 0.
  std::map<ValueId, ValueId> undropped_;
};

/// Blocks that would be equal if they had one rate.
struct RateGroup {
  struct Member {
    /// In the list.
    size_t number = 0;
    /// The rates that not all of the group have, as text.
    std::string rate;
    /// Of the node that has the first of them.
    std::optional<uint32_t> position;
  };
  std::vector<Member> members;
};

/// Each has two rates or more.
std::vector<RateGroup> group_by_all_but_rates(NodeSequence& nodes, const BlockList& list);

/// Adds one entry for all of `groups`. The first is shown side by side.
void explain_rates(NodeSequence& nodes, const BlockList& list, std::span<const RateGroup> groups,
                   uint64_t cost, Explanations& out);

}  // namespace refold::detail
