// The cuts at which no call may begin or end.
#pragma once

#include "refold/graph/mismatch.h"
#include "regions/node_sequence.h"

namespace refold::detail {

struct Seal {
  RefusalReason reason;
  /// The node that is the cause.
  uint32_t node;
};

struct Seals {
  const Seal* at(uint32_t cut) const {
    return by_cut.empty() || !by_cut[cut] ? nullptr : &*by_cut[cut];
  }

  /// Empty if no cut is sealed.
  std::vector<std::optional<Seal>> by_cut;
  /// By storage, the inputs that a function must not write to in place; empty if there is none.
  std::vector<bool> needs_write_back;
  /// Why the graph cannot even be one function with operands of its own; empty if it can.
  std::string obstacle;
};

Seals find_seals(const NodeSequence& nodes, const Target& target);

/// Whether a size of the value, or the value itself, is known only when the program runs.
bool depends_on_data(const NodeSequence& nodes, ValueId id);

}  // namespace refold::detail
