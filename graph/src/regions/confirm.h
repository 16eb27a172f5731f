// From copies with equal tokens to families that are exactly equal and safe to share.
#pragma once

#include <functional>

#include "regions/safety.h"

namespace refold::detail {

struct PlanOptions {
  const FoldOptions& fold;
  /// Whether a new body may hold a call of this one.
  std::function<bool(GraphId)> may_nest;
  /// Whether new bodies will be searched for repeats of their own.
  bool searches_bodies = false;
};

/// The nodes, one in each copy, that an objection kept in the caller.
struct KeptOut {
  RefusalReason reason;
  Copies repeat;
  uint32_t offset;
};

struct Confirmed {
  std::vector<Copies> families;
  std::vector<KeptOut> kept_out;

  int64_t saving() const;
  void add(Confirmed other);
};

class Confirmer {
 public:
  Confirmer(NodeSequence& nodes, const PlanOptions& options, int64_t& budget)
      : nodes_(nodes), options_(options), budget_(budget) {}

  /// The families lie within the copies. Each node that is looked at is taken from the budget.
  Confirmed confirm(const Copies& copies) { return confirm(copies, 0); }

 private:
  struct Group {
    Copies copies;
    std::vector<std::vector<ValueId>> operands;
  };

  Confirmed confirm(const Copies& copies, int depth);
  Confirmed confirm_equal(Group group, int depth);
  Confirmed confirm_around(const Copies& copies, std::span<const uint32_t> left_out, int depth);
  uint32_t first_differing_node(uint32_t a, uint32_t b, uint32_t length);
  std::vector<uint32_t> unfit_calls(const Copies& copies) const;
  bool is_only_calls(const Copies& copies) const;

  NodeSequence& nodes_;
  const PlanOptions& options_;
  int64_t& budget_;
  Encoding encoding_;
};

}  // namespace refold::detail
