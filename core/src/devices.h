// Comparing devices.
#pragma once

#include "refold/core/dtype.h"

namespace refold::detail {

/// The device that a tensor asked for on `device` reports: `cuda` is `cuda:0`, and `cpu:0` is
/// `cpu`.
constexpr Device resolved(Device device) {
  if (device.kind == DeviceKind::cpu || device.kind == DeviceKind::meta) return {device.kind};
  return device.index < 0 ? Device{device.kind, 0} : device;
}

constexpr bool same_device(Device a, Device b) { return resolved(a) == resolved(b); }

}  // namespace refold::detail
