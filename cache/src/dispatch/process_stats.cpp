#include "dispatch/process_stats.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <numeric>

#include "dispatch/cache_state.h"
#include "refold/logging/channel.h"

namespace refold {

std::string_view to_string(BypassReason reason) {
  constexpr std::array<std::string_view, bypass_reason_count> words = {
      "dynamic output shape", "data-dependent value",   "constant",  "metadata change", "no rule",
      "uncacheable operator", "tensor of another mode", "vmap scope"};
  return words.at(static_cast<size_t>(reason));
}

uint64_t CallCounts::bypasses() const {
  return std::accumulate(bypasses_by_reason.begin(), bypasses_by_reason.end(), uint64_t{0});
}

double CallCounts::hit_rate() const {
  return calls() == 0 ? 0 : static_cast<double>(hits) / static_cast<double>(calls());
}

std::string to_string(const CallCounts& counts) {
  const auto counted = [](uint64_t count, const char* noun, const char* plural_ending) {
    return fmt::format("{} {}{}", count, noun, count == 1 ? "" : plural_ending);
  };
  return fmt::format("{}, {}, {} ({:.1f}% hits)", counted(counts.hits, "hit", "s"),
                     counted(counts.misses, "miss", "es"),
                     counted(counts.bypasses(), "bypass", "es"), 100 * counts.hit_rate());
}

CallCounts& CallCounts::operator+=(const CallCounts& other) {
  hits += other.hits;
  misses += other.misses;
  for (size_t reason = 0; reason < bypass_reason_count; ++reason) {
    bypasses_by_reason[reason] += other.bypasses_by_reason[reason];
  }
  return *this;
}

namespace detail {
namespace {

struct ProcessStats {
  std::mutex mutex;
  std::vector<const CacheState*> live;
  CacheStats retired;
};

void add_cache(CacheStats& total, const CacheState& cache) {
  const CacheStats stats = cache.stats();
  total.by_operator.insert(total.by_operator.end(), stats.by_operator.begin(),
                           stats.by_operator.end());
  total.evictions += stats.evictions;
  total_by_operator(total);
}

void log_stats(const CacheStats& stats) {
  REFOLD_LOG(channels::cache, "dispatch cache: {}, {} evictions", to_string(stats),
             stats.evictions);
  for (const OperatorCounts& counts : stats.by_operator) {
    REFOLD_LOG_DETAIL(channels::cache, "  {}: {} hits, {} misses, {} bypasses", counts.op,
                      counts.hits, counts.misses, counts.bypasses());
    for (size_t reason = 0; reason < bypass_reason_count; ++reason) {
      if (counts.bypasses_by_reason[reason] == 0) continue;
      REFOLD_LOG(channels::cache, "  {}: {} bypasses for {}", counts.op,
                 counts.bypasses_by_reason[reason], to_string(static_cast<BypassReason>(reason)));
    }
  }
}

void report_at_exit();

// Never destroyed, since a static Context may outlive any static of this file.
ProcessStats& process_stats() {
  static ProcessStats* const stats = [] {
    std::atexit(report_at_exit);
    return new ProcessStats;
  }();
  return *stats;
}

void report_at_exit() {
  if (!channels::cache.enabled()) return;
  ProcessStats& process = process_stats();
  std::unique_lock lock(process.mutex);
  CacheStats total = process.retired;
  for (const CacheState* cache : process.live) add_cache(total, *cache);
  lock.unlock();
  log_stats(total);
}

}  // namespace

void total_by_operator(CacheStats& stats) {
  std::vector<OperatorCounts> rows = std::exchange(stats.by_operator, {});
  std::ranges::sort(rows, {}, &OperatorCounts::op);
  static_cast<CallCounts&>(stats) = {};
  for (OperatorCounts& row : rows) {
    if (row.calls() == 0) continue;
    stats += row;
    if (!stats.by_operator.empty() && stats.by_operator.back().op == row.op) {
      stats.by_operator.back() += row;
    } else {
      stats.by_operator.push_back(std::move(row));
    }
  }
  std::ranges::stable_sort(stats.by_operator, std::greater(), &OperatorCounts::calls);
}

void include_in_exit_report(const CacheState& cache) {
  ProcessStats& process = process_stats();
  const std::scoped_lock lock(process.mutex);
  process.live.push_back(&cache);
}

void retire_from_exit_report(const CacheState& cache) {
  ProcessStats& process = process_stats();
  const std::scoped_lock lock(process.mutex);
  std::erase(process.live, &cache);
  add_cache(process.retired, cache);
}

}  // namespace detail
}  // namespace refold
