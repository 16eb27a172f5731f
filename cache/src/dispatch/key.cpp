// The parts of keying that are off the hot path: text, bodies, nested lists and long lists.
#include "dispatch/key.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "refold/cache/subgraph.h"

namespace refold::detail {

DispatchKey::DispatchKey(uint64_t mode_bits, const ConstantStore& constants)
    : mode_bits_(mode_bits), constants_(&constants), reserved_(128) {
  grow();
}

void DispatchKey::grow() {
  const size_t capacity = std::bit_ceil(reserved_);
  words_.resize(capacity);
  storages_.resize(capacity);
  origins_.resize(capacity);
  capacity_ = capacity;
}

bool DispatchKey::add_indirect(Cursor& cursor, const Argument& argument) {
  if (argument.is_list()) return add(cursor, argument);
  const auto tag = static_cast<uint64_t>(argument.kind());
  if (argument.kind() == ArgumentKind::subgraph) {
    cursor.local = 1;
    cursor.put(tag | argument.subgraph().id() << 8);
    return true;
  }
  const std::string_view text = argument.text();
  reserve(cursor, text.size() / 8);
  cursor.put(tag | text.size() << 8);
  for (size_t at = 0; at < text.size(); at += 8) {
    uint64_t word = 0;
    std::memcpy(&word, text.data() + at, std::min<size_t>(8, text.size() - at));
    cursor.put(word);
  }
  return true;
}

uint32_t DispatchKey::first_with_storage(uint32_t position) {
  const auto find_or_add = [this](uint32_t at) {
    const size_t mask = storage_slots_.size() - 1;
    size_t slot = (static_cast<uint64_t>(storages_[at]) * 0x9e3779b97f4a7c15 >> 32) & mask;
    for (; storage_slots_[slot] != 0; slot = (slot + 1) & mask) {
      if (storages_[storage_slots_[slot] - 1] == storages_[at]) return storage_slots_[slot] - 1;
    }
    storage_slots_[slot] = at + 1;
    return at;
  };
  // Rebuilding at each power of two, the first of which starts a key's table, keeps it half empty.
  static_assert(std::has_single_bit(scanned_tensors));
  if (std::has_single_bit(position)) {
    storage_slots_.assign(4 * size_t{position}, 0);
    for (uint32_t at = 0; at < position; ++at) find_or_add(at);
  }
  return find_or_add(position);
}

}  // namespace refold::detail
