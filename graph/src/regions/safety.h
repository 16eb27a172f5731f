// A target's rules, applied to one graph. Nothing else decides whether a call is safe.
#pragma once

#include "refold/graph/plan.h"
#include "regions/gradient_paths.h"
#include "regions/gradients.h"
#include "regions/seals.h"

namespace refold::detail {

/// A node that must stay in the caller, by its place in each copy.
struct Objection {
  uint32_t offset;
  RefusalReason reason;
  /// The position of the node at fault, if that is another.
  std::optional<uint32_t> cause;
  /// False if it only follows from another objection.
  bool is_reported = true;
};

/// Copies with equal encodings.
struct EqualCopies : Copies {
  /// For each copy, the values that it takes from outside.
  std::vector<std::vector<ValueId>> operands;
};

class Safety {
 public:
  /// The first two must outlive it. `paths` are for a target that may be trained.
  Safety(const NodeSequence& nodes, const Target& target, std::optional<GradientPaths> paths);

  const Target& target() const { return target_; }
  const std::string& obstacle() const { return seals_.obstacle; }
  bool is_sealed(uint32_t cut) const { return seals_.at(cut) != nullptr; }

  /// Removes the copies that are sealed at an end, unless it is better to shrink all, and says why.
  std::optional<Objection> remove_sealed_copies(EqualCopies& copies) const;
  /// In order, at most one for each node. The pieces between these nodes have boundaries of their
  /// own, and must be checked again.
  std::vector<Objection> objections(const EqualCopies& copies) const;
  /// PyTorch finds the mode to trace a body in from its tensor operands, so there must be one.
  bool has_tensor_operand(const EqualCopies& copies) const;
  /// Removes the copies whose calls would be wrong beside the others, and says why.
  std::optional<Objection> remove_unsafe_calls(EqualCopies& copies) const;
  /// Whether a compiler could wrongly merge two calls of these nodes that have equal operands.
  bool could_lose_effect(uint32_t begin, uint32_t end) const;

  /// Fills in what a body must detach, and what its calls must copy. `runs` are all its calls.
  void protect(std::span<const Run> runs, PlannedGraph& body) const;

 private:
  void protect_gradients(std::span<const Run> runs, PlannedGraph& body) const;
  std::vector<Objection> dead_ends(const EqualCopies& copies) const;
  std::vector<Objection> partial_gradients(const EqualCopies& copies) const;
  std::optional<size_t> partial_gradient(std::span<const ValueId> operands,
                                         std::span<const ValueId> results) const;
  std::optional<Objection> remove_other_gradients(EqualCopies& copies) const;
  std::optional<Objection> remove_lost_effects(EqualCopies& copies) const;
  std::vector<uint32_t> unreached(std::span<const ValueId> results) const;
  bool takes_gradient(std::span<const ValueId> operands) const;

  const NodeSequence& nodes_;
  const Target& target_;
  Seals seals_;
  std::optional<Gradients> gradients_;
  std::optional<GradientPaths> paths_;
};

}  // namespace refold::detail
