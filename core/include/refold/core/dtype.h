// Element types, devices, layouts and memory formats. Names are spelled as in PyTorch.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace refold {

/// Values past the last named one come from `register_dtype`.
enum class DType : uint8_t {
  boolean,
  uint8,
  int8,
  int16,
  int32,
  int64,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  float8_e4m3fn,
  float8_e5m2,
  float8_e4m3fnuz,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  complex32,
  complex64,
  complex128,
};

/// In promotion order.
enum class DTypeCategory : uint8_t { boolean, integer, floating, complex };

/// Values past the last named one come from `device_kind`.
enum class DeviceKind : uint8_t { cpu, cuda, meta };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  /// -1 if there is none.
  int16_t index = -1;
  friend constexpr bool operator==(Device, Device) = default;
};

enum class Layout : uint8_t {
  strided,
  sparse_coo,
  sparse_csr,
  sparse_csc,
  sparse_bsr,
  sparse_bsc,
  mkldnn
};

enum class MemoryFormat : uint8_t {
  contiguous_format,
  channels_last,
  channels_last_3d,
  preserve_format
};

/// Adds an element type for the whole process. It promotes only with itself. A taken name is a
/// `UsageError`.
DType register_dtype(std::string_view name, DTypeCategory category, int bytes);
/// The device kind of that name, which is added for the whole process if it is new.
DeviceKind device_kind(std::string_view name);

DTypeCategory category(DType dtype);
int element_bytes(DType dtype);

std::string_view to_string(DType dtype);
std::string_view to_string(Layout layout);
std::string_view to_string(MemoryFormat format);
/// Such as `cpu` or `cuda:0`.
std::string to_string(Device device);

std::optional<DType> parse_dtype(std::string_view name);
std::optional<Layout> parse_layout(std::string_view name);
std::optional<MemoryFormat> parse_memory_format(std::string_view name);
std::optional<Device> parse_device(std::string_view name);

}  // namespace refold
