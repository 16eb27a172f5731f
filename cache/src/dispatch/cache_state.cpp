// Storing entries within a capacity, and the public controls over that.
#include "dispatch/cache_state.h"

#include <algorithm>

#include "dispatch/process_stats.h"
#include "refold/logging/channel.h"

namespace refold {
namespace detail {

CacheState& CacheState::of(Context& context) {
  if (!context.extension()) context.extension() = std::make_unique<CacheState>();
  return static_cast<CacheState&>(*context.extension());
}

CacheState::CacheState() : tables_{&shared_} { include_in_exit_report(*this); }

CacheState::~CacheState() {
  // It does not abort, since a mode that is never touched again does no harm.
  if (tables_.size() > 1) {
    warn(
        "a Context was destroyed before its FakeMode, which will crash if it is used or destroyed; "
        "declare the Context first");
  }
  retire_from_exit_report(*this);
}

void CacheState::detach(EntryTable& table) {
  clear(table);
  std::erase(tables_, &table);
}

void CacheState::insert(EntryTable& table, Entry::Pointer entry) {
  // Freeing a quarter or more at once keeps the cost of eviction constant for each entry.
  if (entries_ >= capacity_) evict_down_to(capacity_ - std::max<size_t>(1, capacity_ / 4));
  const size_t bytes = entry->bytes();
  if (!table.entries_.insert(std::move(entry)).second) return;
  ++entries_;
  entry_bytes_ += bytes;
}

void CacheState::evict_down_to(size_t entries) {
  const auto evict_if = [this](auto&& should_go) {
    for (EntryTable* table : tables_) {
      std::vector<Entry::Pointer> kept;
      for (const Entry::Pointer& entry : table->entries_) {
        if (should_go(*entry)) {
          --entries_;
          ++evictions_;
          entry_bytes_ -= entry->bytes();
        } else {
          // The set is cleared next, without a look at its keys.
          kept.push_back(std::move(const_cast<Entry::Pointer&>(entry)));
        }
      }
      table->entries_.clear();
      table->entries_.insert(std::move_iterator(kept.begin()), std::move_iterator(kept.end()));
    }
  };
  evict_if([](Entry& entry) { return !std::exchange(entry.was_used, false); });
  if (entries_ > entries) evict_if([&](const Entry& /*entry*/) { return entries_ > entries; });
}

void CacheState::clear(EntryTable& table) {
  if (table.entries_.empty()) return;
  entries_ -= table.entries_.size();
  for (const Entry::Pointer& entry : table.entries_) entry_bytes_ -= entry->bytes();
  table = EntryTable();
}

void CacheState::clear() {
  for (EntryTable* table : tables_) clear(*table);
}

void CacheState::set_capacity(size_t entries) {
  if (entries == 0) {
    throw UsageError("the dispatch cache's capacity must be positive; set_enabled turns it off");
  }
  capacity_ = entries;
  if (entries_ > capacity_) evict_down_to(capacity_);
}

CallCounts& CacheState::counts(OpId op) {
  const auto found = counts_by_operator_.find(op);
  if (found != counts_by_operator_.end()) return *found->second;
  OperatorCounts& counts = counts_.emplace_back();
  counts.op = op->name();
  counts_by_operator_.emplace(op, &counts);
  return counts;
}

void CacheState::reset_stats() {
  for (CallCounts& counts : counts_) counts = {};
  evictions_ = 0;
}

CacheStats CacheState::stats() const {
  CacheStats stats;
  stats.by_operator.assign(counts_.begin(), counts_.end());
  total_by_operator(stats);
  stats.entries = entries_;
  stats.bytes = entry_bytes_;
  for (const EntryTable* table : tables_) {
    stats.bytes += table->entries_.bucket_count() * 2 * sizeof(Entry::Pointer);
  }
  stats.evictions = evictions_;
  return stats;
}

}  // namespace detail

DispatchCache::DispatchCache(Context& context) : state_(&detail::CacheState::of(context)) {}

void DispatchCache::set_enabled(bool enabled) { state_->enabled = enabled; }
void DispatchCache::set_crosscheck(bool crosscheck) { state_->crosscheck = crosscheck; }
void DispatchCache::set_capacity(size_t entries) { state_->set_capacity(entries); }
void DispatchCache::clear() { state_->clear(); }
void DispatchCache::reset_stats() { state_->reset_stats(); }
CacheStats DispatchCache::stats() const { return state_->stats(); }

}  // namespace refold
