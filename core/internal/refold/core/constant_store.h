// The contents of small tensors, where they are known.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include "refold/core/run_rule.h"

namespace refold::detail {

/// Holds contents by storage, so that views share them. It is bounded, and forgets the oldest.
class ConstantStore {
 public:
  static constexpr size_t max_elements = 64;

  ConstantStore();
  ~ConstantStore();

  bool holds(StorageId storage) const { return began_as_constant(storage) && find(storage); }
  /// Forgets the contents, if there are any.
  void drop(StorageId storage);

  /// The element at `offset`, if the storage is held and was made with that dtype.
  std::optional<Argument> element(StorageId storage, std::optional<DType> dtype,
                                  int64_t offset) const;

  /// Gives the contiguous `tensor`, whose storage is new, these scalars as its contents, and
  /// returns it with its storage marked. Returns it as it was if it is too large or of an untracked
  /// dtype.
  FakeTensor assign(FakeTensor tensor, std::span<const Argument> values, ShapeEnv& shapes);

  /// Called by `run_rule` after a rule has succeeded. If the operator can be evaluated on these
  /// arguments, marks the new storage in `outcome` and keeps its contents.
  void evaluate(const Operator& op, std::span<const Argument> arguments, ShapeEnv& shapes,
                Outcome& outcome);

 private:
  bool find(StorageId storage) const;

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace refold::detail
