// Adding counts up, for one cache and for the report that the `cache` channel prints at exit.
#pragma once

#include "refold/cache/cache_stats.h"

namespace refold::detail {

class CacheState;

/// Merges the rows of `by_operator` that have one name, drops the empty ones, sorts the rest and
/// sets the totals from them.
void total_by_operator(CacheStats& stats);

/// A cache that is still included at exit is read then, so no thread may be using it.
void include_in_exit_report(const CacheState& cache);
/// Keeps the cache's final counts in its place.
void retire_from_exit_report(const CacheState& cache);

}  // namespace refold::detail
