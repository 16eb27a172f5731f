// One argument or result of an operator.
#pragma once

#include <bit>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "refold/core/tensor_meta.h"

namespace refold {

class ShapeEnv;
class Subgraph;

enum class ArgumentKind : uint8_t {
  none,
  tensor,
  integer,
  floating,
  boolean,
  dtype,
  device,
  layout,
  memory_format,
  sym_int,
  sym_bool,
  sym_float,
  // The kinds from here on point to memory that the argument does not own.
  list,
  string,
  bytes,
  complex,
  subgraph,
};

/// A tagged value of 16 bytes. Like `std::string_view`, it does not own a list, a string, bytes or
/// a complex number; `Context::intern` makes a lasting copy.
///
/// Each accessor requires its kind.
class Argument {
 public:
  constexpr Argument() = default;
  constexpr Argument(std::nullopt_t) {}
  constexpr Argument(FakeTensor tensor)
      : Argument(ArgumentKind::tensor, static_cast<uint64_t>(tensor.storage),
                 static_cast<uint32_t>(tensor.meta)) {}
  constexpr Argument(std::optional<FakeTensor> tensor)
      : Argument(tensor ? Argument(*tensor) : Argument()) {}
  template <std::integral T>
  constexpr Argument(T value)
      : Argument(std::same_as<T, bool> ? ArgumentKind::boolean : ArgumentKind::integer,
                 static_cast<uint64_t>(value)) {}
  constexpr Argument(double value)
      : Argument(ArgumentKind::floating, std::bit_cast<uint64_t>(value)) {}
  constexpr Argument(DType value) : Argument(ArgumentKind::dtype, static_cast<uint64_t>(value)) {}
  constexpr Argument(Device value)
      : Argument(ArgumentKind::device,
                 static_cast<uint64_t>(value.kind) << 16 | static_cast<uint16_t>(value.index)) {}
  constexpr Argument(Layout value) : Argument(ArgumentKind::layout, static_cast<uint64_t>(value)) {}
  constexpr Argument(MemoryFormat value)
      : Argument(ArgumentKind::memory_format, static_cast<uint64_t>(value)) {}
  /// A `SymInt` that is not symbolic becomes an integer.
  constexpr Argument(SymInt value)
      : Argument(value.is_symbolic() ? symbolic(ArgumentKind::sym_int, value.expr(), value.origin())
                                     : Argument(value.integer())) {}
  constexpr Argument(SymBool value)
      : Argument(symbolic(ArgumentKind::sym_bool, value.expr, value.origin)) {}
  constexpr Argument(SymFloat value)
      : Argument(symbolic(ArgumentKind::sym_float, value.expr, value.origin)) {}
  Argument(std::string_view text) : Argument(ArgumentKind::string, text.data(), text.size()) {}
  Argument(const char* text) : Argument(std::string_view(text)) {}
  Argument(const Subgraph& body) : Argument(ArgumentKind::subgraph, &body, 0) {}

  static Argument list(std::span<const Argument> items) {
    return {ArgumentKind::list, items.data(), items.size()};
  }
  /// The items live until the end of the full expression, so write this within the call.
  static Argument list(std::initializer_list<Argument> items) {
    return {ArgumentKind::list, items.begin(), items.size()};
  }
  /// A front end's own attribute, compared byte for byte.
  static Argument bytes(std::string_view data) {
    return {ArgumentKind::bytes, data.data(), data.size()};
  }
  /// `parts` is the real part and then the imaginary one.
  static Argument complex(std::span<const double, 2> parts) {
    return {ArgumentKind::complex, parts.data(), parts.size_bytes()};
  }
  /// `kind` is `sym_int`, `sym_bool` or `sym_float`.
  static constexpr Argument symbolic(ArgumentKind kind, ExprId expr, Origin origin) {
    return {kind, static_cast<uint64_t>(origin), static_cast<uint32_t>(expr)};
  }

  constexpr ArgumentKind kind() const { return kind_; }
  constexpr bool is_none() const { return kind_ == ArgumentKind::none; }
  constexpr bool is_tensor() const { return kind_ == ArgumentKind::tensor; }
  constexpr bool is_list() const { return kind_ == ArgumentKind::list; }
  constexpr bool is_symbolic_scalar() const {
    return kind_ >= ArgumentKind::sym_int && kind_ <= ArgumentKind::sym_float;
  }

  constexpr FakeTensor tensor() const {
    return {static_cast<MetaId>(low_), static_cast<StorageId>(bits_)};
  }
  constexpr int64_t integer() const { return static_cast<int64_t>(bits_); }
  constexpr double floating() const { return std::bit_cast<double>(bits_); }
  constexpr bool boolean() const { return bits_ != 0; }
  constexpr DType dtype() const { return static_cast<DType>(bits_); }
  constexpr Device device() const {
    return {static_cast<DeviceKind>(bits_ >> 16), static_cast<int16_t>(bits_)};
  }
  constexpr Layout layout() const { return static_cast<Layout>(bits_); }
  constexpr MemoryFormat memory_format() const { return static_cast<MemoryFormat>(bits_); }
  /// Also for an integer.
  constexpr SymInt sym_int() const {
    return kind_ == ArgumentKind::integer ? SymInt(integer()) : SymInt(expr(), origin());
  }
  constexpr SymBool sym_bool() const { return {expr(), origin()}; }
  constexpr SymFloat sym_float() const { return {expr(), origin()}; }
  /// For any symbolic scalar.
  constexpr ExprId expr() const { return static_cast<ExprId>(low_); }
  constexpr Origin origin() const { return static_cast<Origin>(bits_); }
  std::span<const Argument> items() const { return {pointer<Argument>(), low_}; }
  /// The bytes of a string, of opaque bytes or of a complex number.
  std::string_view text() const { return {pointer<char>(), low_}; }
  std::span<const double, 2> complex_parts() const {
    return std::span<const double, 2>(pointer<double>(), 2);
  }
  const Subgraph& subgraph() const { return *pointer<Subgraph>(); }

  /// All of the value, for the kinds from `integer` to `memory_format`.
  constexpr uint64_t bits() const { return bits_; }

  /// Equal in type and bits, through lists: `1`, `1.0` and `true` differ, and a NaN equals itself.
  friend bool operator==(const Argument& a, const Argument& b);

 private:
  constexpr Argument(ArgumentKind kind, uint64_t bits, uint32_t low = 0)
      : bits_(bits), low_(low), kind_(kind) {}
  Argument(ArgumentKind kind, const void* data, size_t length)
      : Argument(kind, std::bit_cast<uint64_t>(data), static_cast<uint32_t>(length)) {}
  template <class T>
  const T* pointer() const {
    return std::bit_cast<const T*>(bits_);
  }

  uint64_t bits_ = 0;
  uint32_t low_ = 0;
  ArgumentKind kind_ = ArgumentKind::none;
};

/// Calls `visit` on each of `arguments` that is not a list, and on the items of lists, in order.
template <class Visit>
void for_each_leaf(std::span<const Argument> arguments, Visit&& visit) {
  for (const Argument& argument : arguments) {
    if (argument.is_list()) {
      for_each_leaf(argument.items(), visit);
    } else {
      visit(argument);
    }
  }
}

/// As Python would print it: `None`, `True`, `1`, `1.0`, `-0.0`, `nan`, `"text"`, `[1, s0]`,
/// `float32`. A tensor prints as `float32[s0, 8]`.
std::string to_string(const Argument& argument, const ShapeEnv& shapes);

}  // namespace refold
