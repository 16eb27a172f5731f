// The ambient state that an operator's result can depend on.
#pragma once

#include <cstdint>
#include <optional>

#include "refold/core/dtype.h"

namespace refold {

/// Every field is part of each cache key and of a region's identity.
struct Settings {
  DType default_dtype = DType::float32;
  Device default_device{};
  bool grad_enabled = true;
  bool inference_mode = false;
  /// The lower-precision type, where autocast is on for that kind of device.
  std::optional<DType> autocast_cpu{};
  std::optional<DType> autocast_cuda{};
  /// When false, a result whose size depends on data is an error and not a fresh symbol.
  bool allow_data_dependent_sizes = true;
  /// When false, no tensor's contents are tracked.
  bool evaluate_constants = true;

  friend bool operator==(const Settings&, const Settings&) = default;
};

/// Settings interned in a `Context`. The defaults are id 0.
enum class SettingsId : uint32_t {};

}  // namespace refold
