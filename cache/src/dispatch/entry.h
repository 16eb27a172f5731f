// What the cache keeps of a call: results that refer to the arguments by position, or a verdict.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "dispatch/key.h"
#include "refold/cache/cache_stats.h"
#include "refold/core/context.h"

namespace refold::detail {

/// Where a symbolic scalar result gets its origin from: nowhere, or the caller's argument.
struct SymIntOutputStub {
  /// While a rule runs for an entry, its symbolic scalar number `position` has this origin.
  static constexpr Origin marker(size_t position) { return static_cast<Origin>(position + 1); }

  /// The position of the argument that `result` copies, if it copies one.
  static std::optional<uint32_t> copied_argument(const Argument& result, const KeyView& key) {
    if (!result.is_symbolic_scalar()) return std::nullopt;
    const uint32_t position = static_cast<uint32_t>(result.origin()) - 1;
    return position < key.origins.size() ? std::optional(position) : std::nullopt;
  }

  static Argument for_caller(const Argument& result, uint32_t position, const KeyView& key) {
    return Argument::symbolic(result.kind(), result.expr(), key.origins[position]);
  }
};

struct ResultStub {
  enum class Source : uint8_t {
    /// A tensor with the call's new storage number `position`, which results may share.
    new_storage,
    /// A tensor with the storage of the key's tensor number `position`.
    argument_storage,
    /// A `SymIntOutputStub` for the key's symbolic scalar number `position`.
    argument_origin,
    /// `value` itself.
    literal,
  };

  /// Without a storage or an origin.
  Argument value;
  uint32_t position = 0;
  Source source = Source::literal;

  friend bool operator==(const ResultStub&, const ResultStub&) = default;
};

/// An outcome with all that is particular to one call taken out.
struct Recipe {
  std::vector<ResultStub> results;
  /// Positions among the key's tensors.
  std::vector<uint32_t> written;
  uint32_t new_storages = 0;
  Effects effects = Effects::none;

  /// `first_new` is the lowest storage id that the call could have made. False if the outcome
  /// involves a tensor or a symbol that the key does not account for.
  bool derive(const Outcome& outcome, const KeyView& key, StorageId first_new, Context& context);

  friend bool operator==(const Recipe&, const Recipe&) = default;
};

/// One allocation, so that a hit reads adjacent memory: this header, the key's words, the result
/// stubs and the written positions.
struct Entry {
  struct Deleter {
    void operator()(Entry* entry) const { ::operator delete(entry); }
  };
  using Pointer = std::unique_ptr<Entry, Deleter>;

  static Pointer make(const KeyView& key, const Recipe& recipe, CallCounts& counts);

  std::span<const uint64_t> words() const {
    return {reinterpret_cast<const uint64_t*>(this + 1), word_count};
  }
  std::span<const ResultStub> results() const {
    return {reinterpret_cast<const ResultStub*>(words().data() + word_count), result_count};
  }
  std::span<const uint32_t> written() const {
    return {reinterpret_cast<const uint32_t*>(results().data() + result_count), written_count};
  }
  size_t bytes() const {
    return sizeof(Entry) + words().size_bytes() + results().size_bytes() + written().size_bytes();
  }
  Recipe recipe() const;

  CallCounts* counts;
  uint64_t hash;
  uint32_t word_count;
  uint32_t result_count;
  uint32_t written_count;
  uint32_t new_storages;
  Effects effects;
  /// The call gives one tensor, and does nothing else.
  bool is_one_tensor;
  bool was_used = false;
  /// If set, the entry holds no results: it remembers that this call cannot be cached.
  std::optional<BypassReason> bypass;
};

}  // namespace refold::detail
