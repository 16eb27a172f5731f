// The tables and counts of the dispatch cache, which live on a `Context`.
#pragma once

#include <tsl/robin_map.h>
#include <tsl/robin_set.h>

#include <deque>
#include <vector>

#include "dispatch/entry.h"
#include "refold/cache/dispatch_cache.h"

namespace refold::detail {

class EntryTable {
 public:
  [[gnu::always_inline]] Entry* find(const KeyView& key) const {
    const auto found = entries_.find(key, key.hash);
    return found == entries_.end() ? nullptr : found->get();
  }

 private:
  friend class CacheState;

  struct Hash {
    size_t operator()(const Entry::Pointer& entry) const { return entry->hash; }
    size_t operator()(const KeyView& key) const { return key.hash; }
  };
  struct Equal {
    using is_transparent = void;
    bool operator()(const Entry::Pointer& a, const Entry::Pointer& b) const {
      return same(a->words(), b->words());
    }
    bool operator()(const Entry::Pointer& entry, const KeyView& key) const {
      return same(entry->words(), key.words);
    }
    // Keys are a few words long, where a call to memcmp would cost more than the loop.
    static bool same(std::span<const uint64_t> a, std::span<const uint64_t> b) {
      if (a.size() != b.size()) return false;
      // No key is empty.
      auto at = std::ssize(b) - 1;
      do {
        if (a[at] != b[at]) return false;
      } while (--at >= 0);
      return true;
    }
  };

  tsl::robin_set<Entry::Pointer, Hash, Equal, std::allocator<Entry::Pointer>, true> entries_;
};

class CacheState : public ContextExtension {
 public:
  /// Made on first use.
  static CacheState& of(Context& context);

  CacheState();
  ~CacheState() override;

  /// Entries without symbols or bodies, which serve every mode.
  EntryTable& shared() { return shared_; }
  /// Puts a mode's own table under this cache's capacity, until it is detached.
  void attach(EntryTable& table) { tables_.push_back(&table); }
  void detach(EntryTable& table);

  /// May drop other entries of any table.
  void insert(EntryTable& table, Entry::Pointer entry);
  void clear(EntryTable& table);
  void clear();
  void set_capacity(size_t entries);

  /// The reference lasts as long as the cache.
  CallCounts& counts(OpId op);
  void reset_stats();
  CacheStats stats() const;

  /// Shared by the modes of the `Context`; see `StorageSource`.
  uint64_t storage_counter = 0;
  bool enabled = true;
  bool crosscheck = false;

 private:
  void evict_down_to(size_t entries);

  EntryTable shared_;
  std::vector<EntryTable*> tables_;
  size_t capacity_ = DispatchCache::default_capacity;
  size_t entries_ = 0;
  size_t entry_bytes_ = 0;
  uint64_t evictions_ = 0;

  struct OperatorHash {
    size_t operator()(OpId op) const {
      return std::bit_cast<size_t>(op) * 0x9e3779b97f4a7c15 >> 32;
    }
  };
  std::deque<OperatorCounts> counts_;
  tsl::robin_map<OpId, CallCounts*, OperatorHash> counts_by_operator_;
};

}  // namespace refold::detail
