// What the dispatch cache counts.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace refold {

/// Why a call cannot be cached.
enum class BypassReason : uint8_t {
  /// The size of a result is a fresh symbol.
  dynamic_output_shape,
  /// A scalar result is a fresh symbol.
  data_dependent_value,
  /// The call reads or makes a tensor whose contents are known.
  constant,
  /// An argument's own metadata changes.
  metadata_change,
  /// A recorded result stood in for the rule.
  no_rule,
  /// The operator is registered as uncacheable.
  uncacheable,
  /// An argument belongs to another `FakeMode`.
  foreign_tensor,
  /// Rules do not apply to batched tensors, so a recorded result stood in.
  vmap_scope,
};

inline constexpr size_t bypass_reason_count = 8;

/// In words, such as `dynamic output shape`.
std::string_view to_string(BypassReason reason);

/// Each call that succeeds with the cache on counts once. So does each call that a body makes.
struct CallCounts {
  uint64_t hits = 0;
  uint64_t misses = 0;
  /// Indexed by `BypassReason`.
  std::array<uint64_t, bypass_reason_count> bypasses_by_reason{};

  uint64_t bypasses() const;
  uint64_t bypasses(BypassReason reason) const {
    return bypasses_by_reason[static_cast<size_t>(reason)];
  }
  uint64_t calls() const { return hits + misses + bypasses(); }
  /// The share of the calls that were hits, from 0 to 1; zero if there were none.
  double hit_rate() const;

  CallCounts& operator+=(const CallCounts& other);
};

/// Such as `45 hits, 3 misses, 2 bypasses (90.0% hits)`.
std::string to_string(const CallCounts& counts);

/// The counts of one operator.
struct OperatorCounts : CallCounts {
  std::string op;
};

/// The totals over every mode of one `Context`.
struct CacheStats : CallCounts {
  /// The most called first.
  std::vector<OperatorCounts> by_operator;
  /// What is stored now, remembered bypasses included.
  size_t entries = 0;
  size_t bytes = 0;
  /// Entries dropped to stay within the capacity.
  uint64_t evictions = 0;
};

}  // namespace refold
