// The intern tables. Each is a hash set of ids over values that are kept in one arena.
#include "refold/core/context.h"

#include <tsl/robin_set.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory_resource>
#include <set>
#include <string>

#include "refold/logging/error.h"
#include "schema.h"
#include "symbolic/expr_table.h"

namespace refold {
namespace {

constexpr uint64_t fold_word(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 29);
}

uint64_t untagged_bits(SymInt value) {
  return std::bit_cast<uint64_t>(value.with_origin(Origin::none));
}

// Every field of a tensor's metadata but its sizes, strides and offset.
uint64_t packed_fields(const TensorMeta& meta) {
  return Argument(meta.device).bits() | static_cast<uint64_t>(meta.dtype) << 24 |
         static_cast<uint64_t>(meta.layout) << 32 | uint64_t{meta.requires_grad} << 40 |
         uint64_t{meta.conjugate} << 41 | uint64_t{meta.negative} << 42 |
         uint64_t{meta.inference} << 43 | uint64_t{meta.sizes.size()} << 44;
}

uint64_t hash_of(const TensorMeta& meta) {
  uint64_t hash = fold_word(fold_word(0, packed_fields(meta)), untagged_bits(meta.offset));
  for (size_t i = 0; i < meta.sizes.size(); ++i) {
    hash = fold_word(hash,
                     untagged_bits(meta.sizes[i]) ^ std::rotl(untagged_bits(meta.strides[i]), 27));
  }
  return hash;
}

bool same_but_for_origins(const TensorMeta& a, const TensorMeta& b) {
  return packed_fields(a) == packed_fields(b) &&
         untagged_bits(a.offset) == untagged_bits(b.offset) &&
         std::ranges::equal(a.sizes, b.sizes, {}, untagged_bits, untagged_bits) &&
         std::ranges::equal(a.strides, b.strides, {}, untagged_bits, untagged_bits);
}

uint64_t hash_of(const Argument& constant) {
  uint64_t hash = fold_word(0, static_cast<uint64_t>(constant.kind()));
  if (constant.is_tensor() || constant.kind() == ArgumentKind::subgraph) {
    throw UsageError("a constant cannot hold a tensor or a subgraph");
  }
  if (constant.is_list()) {
    for (const Argument& item : constant.items()) hash = fold_word(hash, hash_of(item));
    return hash;
  }
  if (constant.is_symbolic_scalar()) return fold_word(hash, static_cast<uint32_t>(constant.expr()));
  return fold_word(hash, constant.kind() < ArgumentKind::list
                             ? constant.bits()
                             : std::hash<std::string_view>()(constant.text()));
}

bool same_but_for_origins(const Argument& a, const Argument& b) {
  if (a.kind() != b.kind()) return false;
  if (a.is_symbolic_scalar()) return a.expr() == b.expr();
  if (!a.is_list()) return a == b;
  return std::ranges::equal(a.items(), b.items(), [](const Argument& x, const Argument& y) {
    return same_but_for_origins(x, y);
  });
}

// Maps values, which it does not own, to ids.
template <class Value>
class InternIndex {
 public:
  struct Slot {
    const Value* value;
    uint32_t hash;
    uint32_t id;
  };

  static Slot probe_for(const Value& value) {
    return {&value, static_cast<uint32_t>(hash_of(value)), 0};
  }
  const Slot* find(const Slot& probe) const {
    const auto found = slots_.find(probe);
    return found == slots_.end() ? nullptr : &*found;
  }
  void insert(const Slot& slot) { slots_.insert(slot); }
  size_t bytes() const { return slots_.bucket_count() * (sizeof(Slot) + sizeof(uint64_t)); }

 private:
  struct Hash {
    size_t operator()(const Slot& slot) const { return slot.hash; }
  };
  struct Equal {
    bool operator()(const Slot& a, const Slot& b) const {
      return a.hash == b.hash && same_but_for_origins(*a.value, *b.value);
    }
  };
  tsl::robin_set<Slot, Hash, Equal> slots_;
};

void require_not_negative(SymInt value, const char* what) {
  if (!value.is_symbolic() && value.integer() < 0) {
    throw ShapeError(std::string("a tensor cannot have the negative ") + what + ' ' +
                     std::to_string(value.integer()));
  }
}

void require_valid(const TensorMeta& meta) {
  if (meta.sizes.size() > Context::max_rank) {
    throw LimitError("a tensor of rank " + std::to_string(meta.sizes.size()) +
                     " is past the limit of " + std::to_string(Context::max_rank));
  }
  require_not_negative(meta.offset, "offset");
  for (const SymInt stride : meta.strides) require_not_negative(stride, "stride");
  int64_t count = 1;
  for (const SymInt size : meta.sizes) {
    require_not_negative(size, "size");
    if (!size.is_symbolic() && __builtin_mul_overflow(count, size.integer(), &count)) {
      throw ShapeError("a tensor's element count overflows 64 bits at the size " +
                       std::to_string(size.integer()));
    }
  }
}

uint32_t next_id(size_t count) {
  if (count >= size_t{1} << 31) throw LimitError("a context holds at most 2^31 values of a kind");
  return static_cast<uint32_t>(count);
}

}  // namespace

struct Context::Tables {
  template <class T>
  T* allocate(size_t count) {
    arena_bytes += count * sizeof(T);
    return static_cast<T*>(arena.allocate(std::max<size_t>(count * sizeof(T), 1), alignof(double)));
  }

  std::span<const SymInt> copy(std::span<const SymInt> values) {
    SymInt* copied = allocate<SymInt>(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      std::construct_at(copied + i, values[i].with_origin(Origin::none));
    }
    return {copied, values.size()};
  }

  Argument copy(const Argument& value) {
    if (value.is_symbolic_scalar()) {
      return Argument::symbolic(value.kind(), value.expr(), Origin::none);
    }
    if (value.kind() < ArgumentKind::list) return value;
    if (value.is_list()) {
      const size_t count = value.items().size();
      auto* items = allocate<Argument>(count);
      for (size_t i = 0; i < count; ++i) std::construct_at(items + i, copy(value.items()[i]));
      return Argument::list(std::span<const Argument>(items, count));
    }
    if (value.kind() == ArgumentKind::complex) {
      auto* parts = allocate<double>(2);
      std::memcpy(parts, value.complex_parts().data(), value.complex_parts().size_bytes());
      return Argument::complex(std::span<const double, 2>(parts, 2));
    }
    char* data = allocate<char>(value.text().size());
    const std::string_view text(data, value.text().copy(data, value.text().size()));
    return value.kind() == ArgumentKind::bytes ? Argument::bytes(text) : Argument(text);
  }

  std::pmr::monotonic_buffer_resource arena;
  size_t arena_bytes = 0;
  InternIndex<TensorMeta> metas;
  InternIndex<Argument> constants;
  std::vector<Settings> settings = {Settings()};
  // Keyed by the name and then the argument names, and by whether it was pure from the start.
  std::map<std::pair<std::vector<std::string>, bool>, Operator> unknown_operators;
  std::set<std::string, std::less<>> pure_names;
};

Context::Context()
    : tables_(std::make_unique<Tables>()), expressions_(std::make_unique<detail::ExprTable>()) {
  intern(Argument());
}

Context::~Context() = default;

MetaId Context::intern(const TensorMeta& meta) {
  if (meta.strides.size() != meta.sizes.size()) {
    throw ShapeError("a tensor has " + std::to_string(meta.sizes.size()) + " sizes but " +
                     std::to_string(meta.strides.size()) + " strides");
  }
  auto slot = InternIndex<TensorMeta>::probe_for(meta);
  if (const auto* found = tables_->metas.find(slot)) return MetaId{found->id};

  require_valid(meta);
  const bool symbolic = meta.offset.is_symbolic() ||
                        std::ranges::any_of(meta.sizes, &SymInt::is_symbolic) ||
                        std::ranges::any_of(meta.strides, &SymInt::is_symbolic);
  slot.id = next_id(metas_.size()) << 1 | (symbolic ? 1 : 0);
  TensorMeta* copy = std::construct_at(tables_->allocate<TensorMeta>(1), meta);
  copy->sizes = tables_->copy(meta.sizes);
  copy->strides = tables_->copy(meta.strides);
  copy->offset = meta.offset.with_origin(Origin::none);
  slot.value = metas_.emplace_back(copy);
  tables_->metas.insert(slot);
  return MetaId{slot.id};
}

ConstantId Context::intern(const Argument& constant) {
  auto slot = InternIndex<Argument>::probe_for(constant);
  if (const auto* found = tables_->constants.find(slot)) return ConstantId{found->id};

  slot.id = next_id(constants_.size());
  slot.value = std::construct_at(tables_->allocate<Argument>(1), tables_->copy(constant));
  constants_.push_back(*slot.value);
  tables_->constants.insert(slot);
  return ConstantId{slot.id};
}

SettingsId Context::intern(const Settings& settings) {
  std::vector<Settings>& known = tables_->settings;
  const auto position = static_cast<uint32_t>(std::ranges::find(known, settings) - known.begin());
  if (position == known.size()) known.push_back(settings);
  return SettingsId{position};
}

Settings Context::settings(SettingsId id) const {
  return tables_->settings[static_cast<uint32_t>(id)];
}

OpId Context::unknown_operator(std::string_view name,
                               std::span<const std::string_view> argument_names, bool is_pure) {
  name = detail::short_operator_name(name);
  std::vector<std::string> key = {std::string(name)};
  for (const std::string_view argument : argument_names) key.emplace_back(argument);
  auto& operators = tables_->unknown_operators;
  if (tables_->pure_names.contains(detail::dotted_name(name))) {
    // One that was made before the declaration is pure now, and must go on standing for the name.
    const auto earlier = operators.find({key, false});
    if (earlier != operators.end()) return &earlier->second;
    is_pure = true;
  }
  const auto [entry, is_new] = operators.try_emplace({std::move(key), is_pure});
  Operator& op = entry->second;
  if (is_new) {
    op.schema.name = name;
    for (const std::string_view argument : argument_names) {
      op.schema.parameters.push_back({std::string(argument), "Any", !argument.empty()});
    }
    op.schema.required = argument_names.size();
    op.schema.defaults.resize(argument_names.size());
    op.effects = is_pure ? Effects::none : Effects::unknown;
  }
  return &op;
}

void Context::declare_pure(std::string_view name) {
  const std::string& plain = *tables_->pure_names.insert(detail::plain_operator_name(name)).first;
  for (auto& [key, op] : tables_->unknown_operators) {
    if (detail::dotted_name(op.name()) == plain) op.effects = Effects::none;
  }
}

size_t Context::interned_bytes() const {
  return tables_->arena_bytes + tables_->metas.bytes() + tables_->constants.bytes() +
         metas_.capacity() * sizeof(uintptr_t) + constants_.capacity() * sizeof(Argument) +
         tables_->settings.capacity() * sizeof(Settings) + expressions_->bytes();
}

}  // namespace refold
