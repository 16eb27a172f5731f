// Keying any call, including what is off the hot path: text, constants, nested lists and long
// lists.
#include "dispatch/key.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace refold::detail {

namespace {

// Up to this many tensors, scanning for an alias is quicker than a table.
constexpr uint32_t scanned_tensors = 32;
constexpr uint32_t max_tensors = uint32_t{1} << 23;

size_t most_words(std::span<const Argument> arguments) {
  size_t words = 2 * arguments.size();
  for (const Argument& argument : arguments) {
    if (argument.is_list()) words += most_words(argument.items());
    if (argument.kind() > ArgumentKind::list) words += argument.text().size() / 8;
  }
  return words;
}

}  // namespace

DispatchKey::DispatchKey(uint64_t mode_bits, const ConstantStore& constants)
    : mode_bits_(mode_bits), constants_(&constants) {}

bool DispatchKey::build(const Operator& op, SettingsId settings,
                        std::span<const Argument> arguments) {
  if (arguments.size() < op.schema.required) return false;
  const auto defaults =
      std::span(op.schema.defaults).subspan(std::min(arguments.size(), op.schema.defaults.size()));
  if (const size_t needed = 1 + most_words(arguments) + most_words(defaults);
      needed > origin_buffer_.size()) {
    const size_t capacity = std::max<size_t>(std::bit_ceil(needed), 128);
    word_buffer_.resize(capacity);
    storage_buffer_.resize(capacity);
    origin_buffer_.resize(capacity);
  }
  KeyWriter writer(word_buffer_.data(), storage_buffer_.data(), origin_buffer_.data(), op,
                   settings);
  const auto added = [&](const Argument& argument) { return add(writer, argument); };
  if (!std::ranges::all_of(arguments, added) || !std::ranges::all_of(defaults, added)) return false;
  static_cast<KeyView&>(*this) = writer.view();
  return true;
}

bool DispatchKey::add(KeyWriter& writer, const Argument& argument) {
  if (argument.is_tensor()) return add_tensor(writer, argument.tensor());
  if (argument.is_list()) {
    writer.put_list(argument.items().size());
    return std::ranges::all_of(argument.items(),
                               [&](const Argument& item) { return add(writer, item); });
  }
  if (argument.kind() <= ArgumentKind::memory_format) {
    writer.put_plain(argument);
  } else if (argument.is_symbolic_scalar()) {
    writer.put_symbolic(argument);
  } else if (argument.kind() == ArgumentKind::subgraph) {
    writer.put_body(argument.subgraph().id());
  } else {
    const std::string_view text = argument.text();
    writer.put(static_cast<uint64_t>(argument.kind()) | text.size() << 8);
    for (size_t at = 0; at < text.size(); at += 8) {
      uint64_t word = 0;
      std::memcpy(&word, text.data() + at, std::min<size_t>(8, text.size() - at));
      writer.put(word);
    }
  }
  return true;
}

bool DispatchKey::add_tensor(KeyWriter& writer, FakeTensor tensor) {
  const auto position = static_cast<uint32_t>(writer.view().storages.size());
  if ((static_cast<uint64_t>(tensor.storage) & mode_mask) != mode_bits_ || position == max_tensors)
    return false;
  storage_buffer_[position] = tensor.storage;
  const uint64_t first =
      position < scanned_tensors ? writer.first_with(tensor.storage) : first_with_storage(position);
  writer.put_tensor(tensor, first, constants_->holds(tensor.storage));
  return true;
}

uint32_t DispatchKey::first_with_storage(uint32_t position) {
  const auto find_or_add = [this](uint32_t at) {
    const size_t mask = storage_slots_.size() - 1;
    size_t slot = (static_cast<uint64_t>(storage_buffer_[at]) * 0x9e3779b97f4a7c15 >> 32) & mask;
    for (; storage_slots_[slot] != 0; slot = (slot + 1) & mask) {
      if (storage_buffer_[storage_slots_[slot] - 1] == storage_buffer_[at])
        return storage_slots_[slot] - 1;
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
