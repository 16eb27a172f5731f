// The controls of the dispatch cache.
#pragma once

#include <cstddef>

#include "refold/cache/cache_stats.h"
#include "refold/logging/error.h"

namespace refold {

class Context;

/// With crosscheck on, a hit differed from the rule: the rule is not a pure function.
class CrosscheckError : public Error {
 public:
  using Error::Error;
};

namespace detail {
class CacheState;
}  // namespace detail

/// A handle on the one cache that serves every `FakeMode` of a `Context`.
class DispatchCache {
 public:
  static constexpr size_t default_capacity = size_t{1} << 17;

  explicit DispatchCache(Context& context);

  /// While off, every call runs its rule, and only recorded results are counted.
  void set_enabled(bool enabled);
  /// While on, every hit is recomputed, and a difference throws `CrosscheckError`.
  void set_crosscheck(bool crosscheck);
  /// The most entries held at once, which must be positive. A full cache drops the entries that
  /// were not hit since it was last full.
  void set_capacity(size_t entries);

  /// Drops every entry. The counts stay.
  void clear();
  /// Sets every count to zero. The entries stay.
  void reset_stats();
  CacheStats stats() const;

 private:
  detail::CacheState* state_;
};

}  // namespace refold
