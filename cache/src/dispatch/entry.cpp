// Turning one call's outcome into an entry that serves every call with its key.
#include "dispatch/entry.h"

#include <tsl/robin_map.h>

#include <algorithm>
#include <new>

namespace refold::detail {
namespace {

// The position of each storage's first appearance in a list that may grow.
class StoragePositions {
 public:
  std::optional<uint32_t> find(std::span<const StorageId> storages, StorageId storage) {
    constexpr size_t longest_scan = 32;
    if (storages.size() <= longest_scan) {
      const auto found = std::ranges::find(storages, storage);
      if (found == storages.end()) return std::nullopt;
      return static_cast<uint32_t>(found - storages.begin());
    }
    // The low bit of most ids is clear, so they are shifted to use every bucket.
    for (; indexed_ < storages.size(); ++indexed_) {
      positions_.try_emplace(static_cast<uint64_t>(storages[indexed_]) >> 1, indexed_);
    }
    const auto found = positions_.find(static_cast<uint64_t>(storage) >> 1);
    return found == positions_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  tsl::robin_map<uint64_t, uint32_t> positions_;
  uint32_t indexed_ = 0;
};

}  // namespace

bool Recipe::derive(const Outcome& outcome, const KeyView& key, StorageId first_new,
                    Context& context) {
  using Source = ResultStub::Source;
  results.clear();
  written.clear();
  effects = outcome.effects;
  StoragePositions among_arguments;
  StoragePositions among_new;
  std::vector<StorageId> made;

  for (const Argument& result : outcome.results) {
    if (result.is_tensor()) {
      const auto [meta, storage] = result.tensor();
      if (is_symbolic(meta) && !key.is_local) return false;
      if (const auto position = among_arguments.find(key.storages, storage)) {
        results.push_back({FakeTensor{meta}, *position, Source::argument_storage});
        continue;
      }
      const uint64_t differing = static_cast<uint64_t>(storage) ^ static_cast<uint64_t>(first_new);
      if ((differing & mode_mask) != 0 || storage < first_new) return false;
      const auto position = among_new.find(made, storage);
      results.push_back({FakeTensor{meta}, position.value_or(made.size()), Source::new_storage});
      if (!position) made.push_back(storage);
    } else if (result.is_symbolic_scalar()) {
      if (!key.is_local) return false;
      const auto position = SymIntOutputStub::copied_argument(result, key);
      results.push_back({Argument::symbolic(result.kind(), result.expr(), Origin::none),
                         position.value_or(0),
                         position ? Source::argument_origin : Source::literal});
    } else if (result.is_list() || result.kind() == ArgumentKind::subgraph) {
      return false;
    } else {
      const bool borrows = result.kind() > ArgumentKind::list;
      results.push_back({borrows ? context.constant(context.intern(result)) : result});
    }
  }
  new_storages = static_cast<uint32_t>(made.size());

  for (const StorageId storage : outcome.written) {
    const auto position = among_arguments.find(key.storages, storage);
    if (!position) return false;
    written.push_back(*position);
  }
  return true;
}

Entry::Pointer Entry::make(const KeyView& key, const Recipe& recipe, CallCounts& counts) {
  const Entry header{.counts = &counts,
                     .hash = key.hash,
                     .word_count = static_cast<uint32_t>(key.words.size()),
                     .result_count = static_cast<uint32_t>(recipe.results.size()),
                     .written_count = static_cast<uint32_t>(recipe.written.size()),
                     .new_storages = recipe.new_storages,
                     .effects = recipe.effects,
                     .is_one_tensor = recipe.results.size() == 1 &&
                                      recipe.results[0].value.is_tensor() &&
                                      recipe.written.empty() && recipe.effects == Effects::none};
  const size_t bytes = sizeof(Entry) + key.words.size_bytes() +
                       std::span(recipe.results).size_bytes() +
                       std::span(recipe.written).size_bytes();
  Pointer entry(new (::operator new(bytes)) Entry(header));
  std::uninitialized_copy(key.words.begin(), key.words.end(),
                          const_cast<uint64_t*>(entry->words().data()));
  std::uninitialized_copy(recipe.results.begin(), recipe.results.end(),
                          const_cast<ResultStub*>(entry->results().data()));
  std::uninitialized_copy(recipe.written.begin(), recipe.written.end(),
                          const_cast<uint32_t*>(entry->written().data()));
  return entry;
}

Recipe Entry::recipe() const {
  return {{results().begin(), results().end()},
          {written().begin(), written().end()},
          new_storages,
          effects};
}

}  // namespace refold::detail
