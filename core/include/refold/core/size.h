// Arithmetic and questions on integers that may be symbolic.
//
// Plain integers take an inline path. Overflow and division by zero throw `ShapeError`.
#pragma once

#include <cstdint>

#include "refold/core/sym_int.h"

namespace refold {

class ShapeEnv;

/// An integer, or an expression together with its `ShapeEnv`, which must outlive it.
/// `ShapeEnv::size` makes one from a `SymInt`. A rule's parameter has its argument's origin, in the
/// upper half of the value; what is computed from it has none.
class Size {
 public:
  constexpr Size(int64_t value = 0) : value_(value) {}
  constexpr Size(ExprId expr, ShapeEnv& shapes, Origin origin = Origin::none)
      : value_(static_cast<int64_t>(origin) << 32 | static_cast<uint32_t>(expr)),
        shapes_(&shapes) {}

  constexpr bool is_symbolic() const { return shapes_ != nullptr; }
  /// Only for a value that is not symbolic.
  constexpr int64_t integer() const { return value_; }
  /// Only for a symbolic value.
  constexpr ExprId expr() const { return static_cast<ExprId>(value_); }
  constexpr ShapeEnv* shapes() const { return shapes_; }
  constexpr SymInt sym_int() const {
    return is_symbolic() ? SymInt(expr(), static_cast<Origin>(value_ >> 32)) : SymInt(value_);
  }

  /// True if both are the same integer or the same expression. Asks nothing and builds nothing.
  constexpr bool is(Size other) const {
    return shapes_ == other.shapes_ &&
           (is_symbolic() ? expr() == other.expr() : value_ == other.value_);
  }

 private:
  int64_t value_;
  ShapeEnv* shapes_ = nullptr;
};

/// A question about sizes. It is not a `bool`: settle it with `known`, `decide` or `expect`.
class Condition {
 public:
  constexpr Condition(bool value) : value_(value ? 1 : 0) {}
  constexpr Condition(ExprId expr, ShapeEnv& shapes)
      : value_(static_cast<uint32_t>(expr)), shapes_(&shapes) {}

  constexpr bool is_symbolic() const { return shapes_ != nullptr; }
  /// Only for a condition that is not symbolic.
  constexpr bool boolean() const { return value_ != 0; }
  /// Only for a symbolic condition.
  constexpr ExprId expr() const { return static_cast<ExprId>(value_); }
  constexpr ShapeEnv* shapes() const { return shapes_; }

 private:
  uint32_t value_;
  ShapeEnv* shapes_ = nullptr;
};

namespace detail {
// The out-of-line halves: an operand is symbolic, or the plain operation fails.
Size add(Size a, Size b);
Size subtract(Size a, Size b);
Size multiply(Size a, Size b);
Size floor_div(Size a, Size b);
Size mod(Size a, Size b);
Size min(Size a, Size b);
Size max(Size a, Size b);
Condition equal(Size a, Size b);
Condition less_equal(Size a, Size b);
Condition negate(Condition a);
Condition both(Condition a, Condition b);
bool known(Condition a);
bool decide(Condition a);
bool decide_or(Condition a, bool fallback);
bool expect(Condition a);
int64_t specialize(Size a);

constexpr bool are_integers(Size a, Size b) { return !a.is_symbolic() && !b.is_symbolic(); }
}  // namespace detail

inline Size operator+(Size a, Size b) {
  int64_t sum = 0;
  if (detail::are_integers(a, b) && !__builtin_add_overflow(a.integer(), b.integer(), &sum))
    return sum;
  return detail::add(a, b);
}
inline Size operator-(Size a, Size b) {
  int64_t difference = 0;
  if (detail::are_integers(a, b) && !__builtin_sub_overflow(a.integer(), b.integer(), &difference))
    return difference;
  return detail::subtract(a, b);
}
inline Size operator*(Size a, Size b) {
  int64_t product = 0;
  if (detail::are_integers(a, b) && !__builtin_mul_overflow(a.integer(), b.integer(), &product))
    return product;
  return detail::multiply(a, b);
}
inline Size operator-(Size a) { return Size(0) - a; }
inline Size& operator+=(Size& a, Size b) { return a = a + b; }
inline Size& operator-=(Size& a, Size b) { return a = a - b; }
inline Size& operator*=(Size& a, Size b) { return a = a * b; }

/// Python's `a // b`.
inline Size floor_div(Size a, Size b) {
  if (detail::are_integers(a, b) && a.integer() >= 0 && b.integer() > 0)
    return a.integer() / b.integer();
  return detail::floor_div(a, b);
}
/// `a / b`, rounded up.
inline Size ceil_div(Size a, Size b) {
  return !b.is_symbolic() && b.integer() > 0 ? floor_div(a + (b - 1), b) : -floor_div(-a, b);
}
/// Python's `a % b`: the result has the sign of `b`.
inline Size mod(Size a, Size b) {
  if (detail::are_integers(a, b) && a.integer() >= 0 && b.integer() > 0)
    return a.integer() % b.integer();
  return detail::mod(a, b);
}
inline Size min(Size a, Size b) {
  if (detail::are_integers(a, b)) return a.integer() < b.integer() ? a : b;
  return detail::min(a, b);
}
inline Size max(Size a, Size b) {
  if (detail::are_integers(a, b)) return a.integer() < b.integer() ? b : a;
  return detail::max(a, b);
}

/// `floor(size * factor)`, computed in doubles, as for the scale factor of an upsampling.
Size scale_size(Size size, double factor);

inline Condition operator!(Condition a) {
  return a.is_symbolic() ? detail::negate(a) : Condition(!a.boolean());
}
inline Condition operator&(Condition a, Condition b) {
  if (!a.is_symbolic()) return a.boolean() ? b : a;
  if (!b.is_symbolic()) return b.boolean() ? a : b;
  return detail::both(a, b);
}
inline Condition operator|(Condition a, Condition b) { return !((!a) & (!b)); }

inline Condition operator==(Size a, Size b) {
  if (a.is(b)) return true;
  return detail::are_integers(a, b) ? Condition(false) : detail::equal(a, b);
}
inline Condition operator!=(Size a, Size b) { return !(a == b); }
inline Condition operator<=(Size a, Size b) {
  return detail::are_integers(a, b) ? Condition(a.integer() <= b.integer())
                                    : detail::less_equal(a, b);
}
inline Condition operator>=(Size a, Size b) { return b <= a; }
inline Condition operator<(Size a, Size b) { return !(b <= a); }
inline Condition operator>(Size a, Size b) { return !(a <= b); }

/// True if the condition is proved. Adds no guard; false means "false or unknown".
inline bool known(Condition a) { return a.is_symbolic() ? detail::known(a) : a.boolean(); }

/// Settles the condition, from hints if need be, and then records a guard.
/// Throws `DataDependentError` if it depends on data.
inline bool decide(Condition a) { return a.is_symbolic() ? detail::decide(a) : a.boolean(); }

/// As `decide`, but gives `fallback` where the answer depends on data.
inline bool decide_or(Condition a, bool fallback) {
  return a.is_symbolic() ? detail::decide_or(a, fallback) : a.boolean();
}

/// For a requirement. As `decide`, but a condition that depends on data is taken to hold from now
/// on, as a runtime assert.
inline bool expect(Condition a) { return a.is_symbolic() ? detail::expect(a) : a.boolean(); }

/// The value as a plain integer, guarding that it keeps its hint if it is symbolic.
inline int64_t specialize(Size a) { return a.is_symbolic() ? detail::specialize(a) : a.integer(); }

}  // namespace refold
