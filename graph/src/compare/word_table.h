// Numbers sequences of words: the hash picks a bucket, and the words themselves decide.
#pragma once

#include <tsl/robin_set.h>
#include <xxhash.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace refold::detail {

using Words = std::vector<uint64_t>;

class WordTable {
 public:
  WordTable() : slots_(0, Hash(), Equal{this}) {}
  WordTable(const WordTable&) = delete;
  WordTable& operator=(const WordTable&) = delete;

  /// Equal sequences get one number; a new one gets the next, from zero.
  uint32_t intern(std::span<const uint64_t> words) {
    const Probe probe{words, static_cast<uint32_t>(XXH3_64bits(words.data(), words.size_bytes()))};
    if (const auto found = slots_.find(probe); found != slots_.end()) return found->id;
    const uint32_t id = size();
    pool_.insert(pool_.end(), words.begin(), words.end());
    ends_.push_back(pool_.size());
    slots_.insert(Slot{id, probe.hash});
    return id;
  }

  uint32_t size() const { return static_cast<uint32_t>(ends_.size() - 1); }
  std::span<const uint64_t> words(uint32_t id) const {
    return std::span(pool_).subspan(ends_[id], ends_[id + 1] - ends_[id]);
  }

 private:
  struct Slot {
    uint32_t id;
    uint32_t hash;
  };
  struct Probe {
    std::span<const uint64_t> words;
    uint32_t hash;
  };
  struct Hash {
    size_t operator()(const auto& item) const { return item.hash; }
  };
  struct Equal {
    using is_transparent = void;
    const WordTable* table;
    bool operator()(Slot a, Slot b) const { return a.id == b.id; }
    bool operator()(Slot slot, const Probe& probe) const {
      return slot.hash == probe.hash && std::ranges::equal(table->words(slot.id), probe.words);
    }
  };

  Words pool_;
  std::vector<size_t> ends_{0};
  tsl::robin_set<Slot, Hash, Equal> slots_;
};

}  // namespace refold::detail
