// The key of one call: its operator, settings and arguments as tagged words.
//
// The low byte of a word is its tag, and the tag says how many words follow, so two different calls
// never have the same words. Storage ids and origins differ from call to call, so they stay out of
// the words and are collected beside them, for the entry's stubs to refer to by position.
#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "refold/cache/subgraph.h"
#include "refold/core/constant_store.h"
#include "refold/core/settings.h"

namespace refold::detail {

/// A symbolic integer, boolean or float as a key holds it: by value, and free of its origin.
struct SymIntInputStub {
  ArgumentKind kind;
  ExprId expr;

  constexpr uint64_t word() const {
    return static_cast<uint64_t>(kind) | uint64_t{static_cast<uint32_t>(expr)} << 32;
  }
};

/// A key that has been written, in buffers that it does not own.
struct KeyView {
  std::span<const uint64_t> words;
  uint64_t hash = 0;
  /// Of each tensor among the arguments, in order.
  std::span<const StorageId> storages;
  /// Of each symbolic scalar among the arguments, in order.
  std::span<const Origin> origins;
  /// The key has a symbol or a body, so it means something only within its mode.
  bool is_local = false;
};

/// The bits of a `StorageId` that name its mode.
inline constexpr uint64_t mode_mask = uint64_t{0xffff} << 48;

/// Appends words to buffers that have room. As a local variable it stays in registers.
class KeyWriter {
 public:
  KeyWriter(uint64_t* words, StorageId* storages, Origin* origins, const Operator& op,
            SettingsId settings)
      : words_(words),
        next_(words),
        storages_(storages),
        next_storage_(storages),
        origins_(origins) {
    put(op.index | uint64_t{static_cast<uint32_t>(settings)} << 32);
  }

  [[gnu::always_inline]] void put(uint64_t word) {
    *next_++ = word;
    // A factor of 31 bits fits in the instruction. `view` spreads the sum.
    hash_ = hash_ * 0x61c88647 + word;
  }

  [[gnu::always_inline]] void put_list(size_t length) {
    put(static_cast<uint64_t>(ArgumentKind::list) | length << 8);
  }

  /// For none, and the kinds from `integer` to `memory_format`. It takes one word or two.
  [[gnu::always_inline]] void put_plain(const Argument& argument) {
    constexpr uint64_t value_follows = 0x80;
    const auto tag = static_cast<uint64_t>(argument.kind());
    const uint64_t bits = argument.bits();
    if (static_cast<int32_t>(bits) == static_cast<int64_t>(bits)) [[likely]]
      return put(tag | bits << 8);
    put(tag | value_follows);
    put(bits);
  }

  [[gnu::always_inline]] void put_symbolic(const Argument& argument) {
    origins_[origin_count_++] = argument.origin();
    local_ |= 1;
    put(SymIntInputStub{argument.kind(), argument.expr()}.word());
  }

  [[gnu::always_inline]] void put_body(uint64_t id) {
    local_ |= 1;
    put(static_cast<uint64_t>(ArgumentKind::subgraph) | id << 8);
  }

  /// The position of the first tensor with this storage; the next position if there is none.
  [[gnu::always_inline]] uint64_t first_with(StorageId storage) const {
    *next_storage_ = storage;
    uint64_t first = 0;
    while (storages_[first] != storage) ++first;
    return first;
  }

  /// Bits 8-30 are `first_alias`, bit 31 says that it holds a constant, and 32-63 are the metadata.
  [[gnu::always_inline]] void put_tensor(FakeTensor tensor, uint64_t first_alias,
                                         bool is_constant) {
    const auto meta = static_cast<uint32_t>(tensor.meta);
    *next_storage_++ = tensor.storage;
    local_ |= meta;
    put(static_cast<uint64_t>(ArgumentKind::tensor) | first_alias << 8 |
        uint64_t{is_constant} << 31 | uint64_t{meta} << 32);
  }

  size_t word_count() const { return next_ - words_; }

  [[gnu::always_inline]] KeyView view() const {
    const auto spread = static_cast<__uint128_t>(hash_) * 0x9e3779b97f4a7c15;
    return {{words_, next_},
            static_cast<uint64_t>(spread >> 64) ^ static_cast<uint64_t>(spread),
            {storages_, next_storage_},
            {origins_, origin_count_},
            (local_ & 1) != 0};
  }

 private:
  uint64_t* words_;
  uint64_t* next_;
  StorageId* storages_;
  StorageId* next_storage_;
  Origin* origins_;
  size_t origin_count_ = 0;
  uint64_t hash_ = 0;
  uint32_t local_ = 0;
};

/// The key of the usual call, on the stack: a few tensors of this mode, numbers and flat lists.
class ShortKey {
 public:
  /// False for any other call, which `DispatchKey` then takes.
  [[gnu::always_inline]] bool build(const Operator& op, SettingsId settings, uint64_t mode_bits,
                                    std::span<const Argument> arguments, KeyView& key) {
    if (arguments.size() < op.schema.required || arguments.size() >= most_arguments) return false;
    KeyWriter writer(words_, storages_, origins_, op, settings);
    for (const Argument& argument : arguments) {
      if (!add(writer, argument, mode_bits)) return false;
    }
    const std::span<const Argument> defaults = op.schema.defaults;
    if (arguments.size_bytes() < defaults.size_bytes()) {
      if (defaults.size() >= most_arguments) return false;
      for (const Argument& argument : defaults.subspan(arguments.size())) {
        if (!add(writer, argument, mode_bits)) return false;
      }
    }
    key = writer.view();
    return true;
  }

 private:
  static constexpr size_t most_arguments = 32;
  static constexpr size_t most_words = 96;

  [[gnu::always_inline]] static bool add(KeyWriter& writer, const Argument& argument,
                                         uint64_t mode_bits) {
    if (add_item(writer, argument, mode_bits)) [[likely]]
      return true;
    if (argument.kind() == ArgumentKind::subgraph) {
      writer.put_body(argument.subgraph().id());
      return true;
    }
    // An item takes two words at most, and so does each argument that may follow the list.
    if (!argument.is_list() || writer.word_count() + 2 * argument.items().size() > most_words)
      return false;
    writer.put_list(argument.items().size());
    for (const Argument& item : argument.items()) {
      if (!add_item(writer, item, mode_bits)) return false;
    }
    return true;
  }

  [[gnu::always_inline]] static bool add_item(KeyWriter& writer, const Argument& argument,
                                              uint64_t mode_bits) {
    if (argument.is_tensor()) {
      const FakeTensor tensor = argument.tensor();
      if ((static_cast<uint64_t>(tensor.storage) & (mode_mask | 1)) != mode_bits) return false;
      writer.put_tensor(tensor, writer.first_with(tensor.storage), false);
    } else if (argument.kind() <= ArgumentKind::memory_format) {
      writer.put_plain(argument);
    } else if (argument.kind() <= ArgumentKind::sym_float) {
      writer.put_symbolic(argument);
    } else {
      return false;
    }
    return true;
  }

  uint64_t words_[most_words + 2 * most_arguments];
  StorageId storages_[most_words + most_arguments];
  Origin origins_[most_words + most_arguments];
};

/// The key of any call.
class DispatchKey : public KeyView {
 public:
  DispatchKey(uint64_t mode_bits, const ConstantStore& constants);

  /// Fills in trailing defaults. False if an argument is missing or belongs to another mode.
  /// Allocates only for a key longer than any before it.
  bool build(const Operator& op, SettingsId settings, std::span<const Argument> arguments);

 private:
  bool add(KeyWriter& writer, const Argument& argument);
  bool add_tensor(KeyWriter& writer, FakeTensor tensor);
  uint32_t first_with_storage(uint32_t position);

  uint64_t mode_bits_;
  const ConstantStore* constants_;
  // These three have one size.
  std::vector<uint64_t> word_buffer_;
  std::vector<StorageId> storage_buffer_;
  std::vector<Origin> origin_buffer_;
  // Open addressing over the storages, for long lists. A slot is a position plus one.
  std::vector<uint32_t> storage_slots_;
};

}  // namespace refold::detail
