// From copies with equal tokens to families that are exactly equal and safe to share.
#pragma once

#include <functional>

#include "regions/safety.h"

namespace refold::detail {

struct SearchOptions {
  uint32_t min_nodes;
  /// Whether a new body may hold a call of this one.
  std::function<bool(GraphId)> may_nest;
  /// Whether new bodies will be searched for repeats of their own.
  bool searches_bodies = false;
};

/// The nodes, one in each copy, that an objection kept in the caller.
struct KeptOut : Objection {
  Copies repeat;
};

struct Confirmed {
  std::vector<Copies> families;
  std::vector<KeptOut> kept_out;

  int64_t saving(const Weights& weights) const;
  void add(Confirmed other);
};

class Confirmer {
 public:
  Confirmer(NodeSequence& nodes, const Safety& safety, const SearchOptions& options,
            int64_t& budget)
      : nodes_(nodes), safety_(safety), options_(options), budget_(budget) {}

  /// The families lie within the copies. Each node that is looked at is taken from the budget.
  Confirmed confirm(const Copies& copies) { return confirm(copies, 0); }

 private:
  Confirmed confirm(const Copies& copies, int depth);
  Confirmed confirm_equal(EqualCopies copies, int depth);
  Confirmed confirm_around(const Copies& copies, std::span<const uint32_t> left_out, int depth);
  uint32_t first_differing_node(uint32_t a, uint32_t b, uint32_t length);
  std::vector<uint32_t> unfit_calls(const Copies& copies) const;
  int64_t saving(const Copies& copies) const { return nodes_.weights.saving(copies); }
  bool is_only_calls(const Copies& copies) const;

  NodeSequence& nodes_;
  const Safety& safety_;
  const SearchOptions& options_;
  int64_t& budget_;
  Encoding encoding_;
};

}  // namespace refold::detail
