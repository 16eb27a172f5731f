// Running an operator's rule, uncached. Front ends go through `FakeMode`.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "refold/core/operator.h"
#include "refold/core/settings.h"

namespace refold::detail {

class ConstantStore;

/// Hands out the storage ids of one mode, in the layout that `StorageId` describes.
struct StorageSource {
  uint64_t mode_bits = 0;
  /// Shared by the modes of a `Context`, so that ids differ even if mode tags come round again.
  uint64_t* counter = nullptr;

  StorageId fresh() const { return StorageId{mode_bits | (*counter += 2)}; }
};

constexpr bool began_as_constant(StorageId storage) {
  return (static_cast<uint64_t>(storage) & 1) != 0;
}
constexpr StorageId marked_as_constant(StorageId storage) {
  return StorageId{static_cast<uint64_t>(storage) | 1};
}

/// The state that a rule runs in.
struct RuleEnvironment {
  ShapeEnv& shapes;
  const Settings& settings;
  const StorageSource& storages;
  ConstantStore& constants;
};

struct Outcome {
  /// Tensors and scalars, with returned lists flattened, and none for an absent tensor. A view has
  /// its argument's storage.
  std::vector<Argument> results;
  /// The storages of the arguments whose contents were written.
  std::vector<StorageId> written;
  Effects effects = Effects::none;
  /// The contents of a constant were read or made, or an attempt was. While this is false, the
  /// outcome must follow from the arguments' metadata and from which of them are constants.
  bool used_constants = false;
  /// An argument's own metadata changed, as in `t_`: it is now that of the result with its storage.
  bool changed_metadata = false;

  void clear() {
    results.clear();
    written.clear();
    effects = Effects::none;
    used_constants = changed_metadata = false;
  }
};

/// Checks the arguments' types, applies autocast, runs the rule, sets `requires_grad` and the
/// inference bit, evaluates constants and drops those that were written. `arguments` has one entry
/// for each parameter, and `outcome` is clear. Throws `ShapeError` or `NoRuleError`, with a message
/// that starts with the operator's name; the caller then rolls the `ShapeEnv` back.
void run_rule(const Operator& op, std::span<const Argument> arguments,
              const RuleEnvironment& environment, Outcome& outcome);

}  // namespace refold::detail
