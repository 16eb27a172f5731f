// One call of a compiled function, as its guards see it.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "refold/core/argument.h"
#include "refold/core/settings.h"
#include "refold/logging/compile_id.h"

namespace refold {

/// One real argument. It owns nothing and interns nothing, so a new size costs no memory. Pass a
/// container of tensors as its items, with its length as a constant.
struct CallInput {
  enum class Kind : uint8_t { tensor, size, constant };

  /// `storage` is any number that is equal exactly for tensors that share memory.
  static CallInput tensor(std::string_view name, const TensorMeta& meta, uint64_t storage) {
    return {name, Kind::tensor, meta, storage, {}};
  }
  /// An integer that becomes symbolic once it has changed, as a tensor's size does.
  static CallInput size(std::string_view name, int64_t value) {
    return {name, Kind::size, {}, 0, value};
  }
  /// Guarded by type and bits. It must hold no tensor, symbol or subgraph.
  static CallInput constant(std::string_view name, Argument value) {
    return {name, Kind::constant, {}, 0, value};
  }

  std::string_view name{};  ///< Guarded too. An empty one is shown as `input0`, `input1` and so on.
  Kind kind = Kind::constant;
  TensorMeta meta{};
  uint64_t storage = 0;
  Argument value{};
  /// Bit d makes size d symbolic from the first compile. For a `size`, bit 0 does.
  uint64_t dynamic_dimensions = 0;
  /// It never turns dynamic by itself, as suits a weight.
  bool is_static = false;
};

/// All that an artifact's guards look at.
struct CallInputs {
  std::span<const CallInput> inputs{};
  Settings settings{};
};

/// The first guard that failed in the entry that came closest to a call.
struct RecompileReason {
  std::string input{};  ///< An input's name, or `settings`, `inputs` or `predicate`.
  std::string field{};  ///< Such as `size(0)`, `dtype`, `storage` or a predicate's name.
  std::string old_value{};
  std::string new_value{};
  std::string guard{};  ///< The condition on symbolic sizes that failed, if it was one.
  CompileId entry{};    ///< The compile that made the entry.
};

/// Such as `x, size(0): was 4, now 8 (closest entry [0/0])`.
std::string to_string(const RecompileReason& reason);

}  // namespace refold
