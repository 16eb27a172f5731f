// Comparing devices.
#pragma once

#include "refold/core/dtype.h"

namespace refold::detail {

/// The device that a tensor asked for on `device` reports. `cpu:0` is `cpu`. `cuda` is `current` if
/// that is a GPU with an index, and otherwise `cuda:0`.
constexpr Device resolved(Device device, Device current = {}) {
  if (device.kind == DeviceKind::cpu || device.kind == DeviceKind::meta) return {device.kind};
  if (device.index >= 0) return device;
  return current.kind == device.kind && current.index >= 0 ? current : Device{device.kind, 0};
}

constexpr bool same_device(Device a, Device b) { return resolved(a) == resolved(b); }

}  // namespace refold::detail
