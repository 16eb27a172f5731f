// Scalars that may be symbolic, as they are stored and passed. Arithmetic is in size.h.
#pragma once

#include <cstdint>

namespace refold {

/// An expression interned in a `Context`: equal normal forms have equal ids. Symbols are numbered
/// within their `ShapeEnv`, so an id means something only together with that environment.
enum class ExprId : uint32_t {};

/// A front end's tag, below 2^30, that says which of its values a symbolic scalar is.
enum class Origin : uint32_t { none = 0 };

namespace detail {
[[noreturn]] void throw_too_negative(int64_t value);
}  // namespace detail

/// An integer of at least -2^62, or an integer expression with an origin.
///
/// Top bits `10` mark an expression: bits 32-61 are the origin and bits 0-31 the id.
class SymInt {
 public:
  static constexpr int64_t min_integer = -(int64_t{1} << 62);
  static constexpr uint32_t max_origin = (uint32_t{1} << 30) - 1;

  constexpr SymInt() = default;
  /// Throws `ShapeError` below `min_integer`.
  constexpr SymInt(int64_t value) : bits_(value) {
    if (value < min_integer) detail::throw_too_negative(value);
  }
  constexpr explicit SymInt(ExprId expr, Origin origin = Origin::none)
      : bits_(static_cast<int64_t>(uint64_t{1} << 63 |
                                   uint64_t{static_cast<uint32_t>(origin) & max_origin} << 32 |
                                   static_cast<uint32_t>(expr))) {}

  constexpr bool is_symbolic() const { return bits_ < min_integer; }
  /// Only for a value that is not symbolic.
  constexpr int64_t integer() const { return bits_; }
  /// Only for a symbolic value.
  constexpr ExprId expr() const { return static_cast<ExprId>(bits_); }
  constexpr Origin origin() const {
    return is_symbolic() ? static_cast<Origin>((bits_ >> 32) & max_origin) : Origin::none;
  }
  /// The same value under another tag. An integer carries none.
  constexpr SymInt with_origin(Origin origin) const {
    return is_symbolic() ? SymInt(expr(), origin) : *this;
  }

  /// Identity, origin included. Ask a `ShapeEnv` whether two values are equal.
  friend constexpr bool operator==(SymInt, SymInt) = default;

 private:
  int64_t bits_ = 0;
};

/// A truth value that is symbolic. A known one is a `bool`.
struct SymBool {
  ExprId expr;
  Origin origin = Origin::none;
  friend constexpr bool operator==(SymBool, SymBool) = default;
};

/// A floating-point value that is symbolic. A known one is a `double`.
struct SymFloat {
  ExprId expr;
  Origin origin = Origin::none;
  friend constexpr bool operator==(SymFloat, SymFloat) = default;
};

}  // namespace refold
