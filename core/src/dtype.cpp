// The names and properties of dtypes, devices, layouts and memory formats.
#include "refold/core/dtype.h"

#include <array>
#include <atomic>
#include <charconv>
#include <mutex>

#include "refold/logging/error.h"
#include "refold/logging/printable.h"

namespace refold {
namespace {

struct NamedKind {
  std::string_view name;
  DTypeCategory category = DTypeCategory::boolean;
  int bytes = 0;
};

// Grows only. An entry is complete before `count` covers it, so readers take no lock.
struct KindTable {
  std::array<NamedKind, 256> entries;
  std::atomic<size_t> count;
  std::mutex adding;

  std::optional<uint8_t> find(std::string_view name) const {
    const size_t known = count.load(std::memory_order_acquire);
    for (size_t i = 0; i < known; ++i) {
      if (entries[i].name == name) return static_cast<uint8_t>(i);
    }
    return std::nullopt;
  }

  // The caller holds `adding`.
  uint8_t add(NamedKind kind) {
    const size_t next = count.load(std::memory_order_relaxed);
    if (next == entries.size()) {
      throw LimitError("cannot add '" + std::string(kind.name) +
                       "': the limit is 256 dtypes and 256 kinds of device");
    }
    char* name = new char[kind.name.size()];  // Lasts as long as the process.
    kind.name = {name, kind.name.copy(name, kind.name.size())};
    entries[next] = kind;
    count.store(next + 1, std::memory_order_release);
    return static_cast<uint8_t>(next);
  }
};

constinit KindTable dtype_table{{{{"bool", DTypeCategory::boolean, 1},
                                  {"uint8", DTypeCategory::integer, 1},
                                  {"int8", DTypeCategory::integer, 1},
                                  {"int16", DTypeCategory::integer, 2},
                                  {"int32", DTypeCategory::integer, 4},
                                  {"int64", DTypeCategory::integer, 8},
                                  {"uint16", DTypeCategory::integer, 2},
                                  {"uint32", DTypeCategory::integer, 4},
                                  {"uint64", DTypeCategory::integer, 8},
                                  {"float16", DTypeCategory::floating, 2},
                                  {"bfloat16", DTypeCategory::floating, 2},
                                  {"float32", DTypeCategory::floating, 4},
                                  {"float64", DTypeCategory::floating, 8},
                                  {"float8_e4m3fn", DTypeCategory::floating, 1},
                                  {"float8_e5m2", DTypeCategory::floating, 1},
                                  {"float8_e4m3fnuz", DTypeCategory::floating, 1},
                                  {"float8_e5m2fnuz", DTypeCategory::floating, 1},
                                  {"float8_e8m0fnu", DTypeCategory::floating, 1},
                                  {"complex32", DTypeCategory::complex, 4},
                                  {"complex64", DTypeCategory::complex, 8},
                                  {"complex128", DTypeCategory::complex, 16}}},
                                static_cast<size_t>(DType::complex128) + 1};

constinit KindTable device_table{{{{"cpu"}, {"cuda"}, {"meta"}}}, 3};

constexpr std::array<std::string_view, 7> layout_names = {
    "strided", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc", "mkldnn"};
constexpr std::array<std::string_view, 4> memory_format_names = {
    "contiguous_format", "channels_last", "channels_last_3d", "preserve_format"};

template <class Enum, size_t count>
std::optional<Enum> enum_named(const std::array<std::string_view, count>& names,
                               std::string_view name) {
  for (size_t i = 0; i < count; ++i) {
    if (names[i] == name) return static_cast<Enum>(i);
  }
  return std::nullopt;
}

// The text form must be able to print and parse every name.
void require_kind_name(std::string_view name) {
  constexpr std::string_view letters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";
  if (name.empty() || name.find_first_not_of(letters) != std::string_view::npos ||
      (name[0] >= '0' && name[0] <= '9')) {
    throw UsageError("'" + printable(name) +
                     "' cannot name a dtype or device: use letters, digits and underscores");
  }
}

}  // namespace

DType register_dtype(std::string_view name, DTypeCategory category, int bytes) {
  require_kind_name(name);
  if (bytes < 1) {
    throw UsageError("dtype " + std::string(name) + " needs at least 1 byte, not " +
                     std::to_string(bytes));
  }
  const std::lock_guard lock(dtype_table.adding);
  if (dtype_table.find(name)) {
    throw UsageError("dtype " + std::string(name) + " is already registered");
  }
  return static_cast<DType>(dtype_table.add({name, category, bytes}));
}

DeviceKind device_kind(std::string_view name) {
  if (const auto known = device_table.find(name)) return static_cast<DeviceKind>(*known);
  require_kind_name(name);
  const std::lock_guard lock(device_table.adding);
  const auto known = device_table.find(name);
  return static_cast<DeviceKind>(known ? *known : device_table.add({name}));
}

DTypeCategory category(DType dtype) {
  return dtype_table.entries[static_cast<uint8_t>(dtype)].category;
}

int element_bytes(DType dtype) { return dtype_table.entries[static_cast<uint8_t>(dtype)].bytes; }

std::string_view to_string(DType dtype) {
  return dtype_table.entries[static_cast<uint8_t>(dtype)].name;
}

std::string_view to_string(Layout layout) { return layout_names.at(static_cast<uint8_t>(layout)); }

std::string_view to_string(MemoryFormat format) {
  return memory_format_names.at(static_cast<uint8_t>(format));
}

std::string to_string(Device device) {
  std::string text(device_table.entries[static_cast<uint8_t>(device.kind)].name);
  if (device.index >= 0) text.append(":").append(std::to_string(device.index));
  return text;
}

std::optional<DType> parse_dtype(std::string_view name) {
  const auto known = dtype_table.find(name);
  return known ? std::optional(static_cast<DType>(*known)) : std::nullopt;
}

std::optional<Layout> parse_layout(std::string_view name) {
  return enum_named<Layout>(layout_names, name);
}

std::optional<MemoryFormat> parse_memory_format(std::string_view name) {
  return enum_named<MemoryFormat>(memory_format_names, name);
}

std::optional<Device> parse_device(std::string_view name) {
  const size_t colon = name.find(':');
  const auto kind = device_table.find(name.substr(0, colon));
  if (!kind) return std::nullopt;
  Device device{static_cast<DeviceKind>(*kind)};
  if (colon == std::string_view::npos) return device;
  const char* end = name.data() + name.size();
  const auto parsed = std::from_chars(name.data() + colon + 1, end, device.index);
  if (parsed.ec != std::errc() || parsed.ptr != end || device.index < 0) return std::nullopt;
  return device;
}

}  // namespace refold
