// The key of one call: its operator, settings and arguments as tagged words.
//
// The low byte of a word is its tag, and the tag says how many words follow, so two different calls
// never have the same words. Storage ids and origins differ from call to call, so they stay out of
// the words and are collected beside them, for the entry's stubs to refer to by position.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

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

class DispatchKey {
 public:
  /// The bits of a `StorageId` that name its mode.
  static constexpr uint64_t mode_mask = uint64_t{0xffff} << 48;

  DispatchKey(uint64_t mode_bits, const ConstantStore& constants);

  /// Fills in trailing defaults. False if an argument is missing or belongs to another mode.
  /// Allocates only for a key longer than any before it.
  [[gnu::always_inline]] bool build(const Operator& op, SettingsId settings,
                                    std::span<const Argument> arguments) {
    const Schema& schema = op.schema;
    if (arguments.size() < schema.required) return false;
    Cursor cursor = start(arguments.size() + schema.defaults.size());
    cursor.put(op.index | uint64_t{static_cast<uint32_t>(settings)} << 32);
    for (const Argument& argument : arguments) {
      if (!add(cursor, argument)) return false;
    }
    for (size_t at = arguments.size(); at < schema.defaults.size(); ++at) {
      add(cursor, schema.defaults[at]);
    }
    length_ = cursor.next - words_.data();
    hash_ = cursor.hash;
    tensor_count_ = cursor.tensors;
    local_ = (cursor.local & 1) != 0;
    return true;
  }

  std::span<const uint64_t> words() const { return {words_.data(), length_}; }
  uint64_t hash() const { return hash_; }
  /// The key has a symbol or a body, so it means something only within its mode.
  bool is_local() const { return local_; }
  /// Of each tensor among the arguments, in order.
  std::span<const StorageId> storages() const { return {storages_.data(), tensor_count_}; }
  /// Of each symbolic scalar among the arguments, in order.
  std::span<const Origin> origins() const { return {origins_.data(), origin_count_}; }

 private:
  // Kept in registers while a key is built.
  struct Cursor {
    uint64_t* next;
    uint64_t hash;
    uint32_t tensors;
    uint32_t local;

    void put(uint64_t word) {
      *next++ = word;
      const auto product = static_cast<__uint128_t>(hash ^ word) * 0x9e3779b97f4a7c15;
      hash = static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
    }
  };

  // Up to this many tensors, scanning for an alias is quicker than a table.
  static constexpr uint32_t scanned_tensors = 32;

  Cursor start(size_t arguments) {
    origin_count_ = 0;
    // No argument but text and lists takes more than two words, and those make their own room.
    reserved_ = 1 + 2 * arguments;
    if (reserved_ > capacity_) [[unlikely]]
      grow();
    return {words_.data(), 0x243f6a8885a308d3, 0, 0};
  }

  void reserve(Cursor& cursor, size_t words) {
    reserved_ += words;
    if (reserved_ > capacity_) [[unlikely]] {
      const size_t used = cursor.next - words_.data();
      grow();
      cursor.next = words_.data() + used;
    }
  }

  [[gnu::always_inline]] bool add(Cursor& cursor, const Argument& argument) {
    if (!argument.is_list()) return add_item(cursor, argument);
    const std::span<const Argument> items = argument.items();
    reserve(cursor, 2 * items.size());
    cursor.put(static_cast<uint64_t>(ArgumentKind::list) | items.size() << 8);
    for (const Argument& item : items) {
      if (!add_item(cursor, item)) return false;
    }
    return true;
  }

  [[gnu::always_inline]] bool add_item(Cursor& cursor, const Argument& argument) {
    const ArgumentKind kind = argument.kind();
    if (kind == ArgumentKind::tensor) return add_tensor(cursor, argument.tensor());
    if (kind <= ArgumentKind::memory_format) {
      const uint64_t bits = argument.bits();
      if (static_cast<int64_t>(bits << 8) >> 8 == static_cast<int64_t>(bits)) {
        cursor.put(static_cast<uint64_t>(kind) | bits << 8);
      } else {
        cursor.put(static_cast<uint64_t>(kind) | wide_tag);
        cursor.put(bits);
      }
      return true;
    }
    if (argument.is_symbolic_scalar()) {
      origins_[origin_count_++] = argument.origin();
      cursor.local = 1;
      cursor.put(SymIntInputStub{kind, argument.expr()}.word());
      return true;
    }
    Cursor spilled = cursor;
    const bool added = add_indirect(spilled, argument);
    cursor = spilled;
    return added;
  }

  // Bits 8-30 are the position of the first tensor with this storage, bit 31 says that it holds a
  // constant, and bits 32-63 are the metadata.
  [[gnu::always_inline]] bool add_tensor(Cursor& cursor, FakeTensor tensor) {
    const auto meta = static_cast<uint32_t>(tensor.meta);
    uint64_t word = static_cast<uint64_t>(ArgumentKind::tensor) | uint64_t{meta} << 32;
    const uint64_t unusual = (static_cast<uint64_t>(tensor.storage) ^ mode_bits_) & (mode_mask | 1);
    if (unusual != 0) [[unlikely]] {
      if (unusual != 1) return false;
      if (constants_->holds(tensor.storage)) word |= uint64_t{1} << 31;
    }
    StorageId* const storages = storages_.data();
    storages[cursor.tensors] = tensor.storage;
    uint32_t first = 0;
    if (cursor.tensors < scanned_tensors) [[likely]] {
      while (storages[first] != tensor.storage) ++first;
    } else {
      first = first_with_storage(cursor.tensors);
      if (first >= max_tensors) return false;
    }
    ++cursor.tensors;
    cursor.local |= meta;
    cursor.put(word | first << 8);
    return true;
  }

  bool add_indirect(Cursor& cursor, const Argument& argument);
  uint32_t first_with_storage(uint32_t position);
  void grow();

  // The value did not fit beside its tag, and is in the next word.
  static constexpr uint64_t wide_tag = 0x80;
  static constexpr uint32_t max_tensors = uint32_t{1} << 23;

  uint64_t mode_bits_;
  const ConstantStore* constants_;
  size_t length_ = 0;
  uint64_t hash_ = 0;
  uint32_t tensor_count_ = 0;
  uint32_t origin_count_ = 0;
  bool local_ = false;
  size_t reserved_ = 0;
  // The size of each of the next three.
  size_t capacity_ = 0;
  std::vector<uint64_t> words_;
  std::vector<StorageId> storages_;
  std::vector<Origin> origins_;
  // Open addressing over `storages_`, for long lists. A slot is a position plus one.
  std::vector<uint32_t> storage_slots_;
};

}  // namespace refold::detail
