// Interval arithmetic on integers, and the checked arithmetic beneath it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "refold/logging/error.h"

namespace refold::detail {

/// Holds any sum or product of two `int64_t`.
using Wide = __int128_t;

constexpr bool fits_int64(Wide value) { return value == static_cast<int64_t>(value); }

inline int64_t checked(Wide value) {
  if (!fits_int64(value)) throw ShapeError("arithmetic on sizes overflows 64 bits");
  return static_cast<int64_t>(value);
}

constexpr Wide divide_down(Wide a, Wide b) {
  const Wide quotient = a / b;
  return quotient * b != a && (a < 0) != (b < 0) ? quotient - 1 : quotient;
}
constexpr Wide divide_up(Wide a, Wide b) { return -divide_down(-a, b); }

/// The result of `compute`, or nothing if it overflows or passes a limit. For steps that are
/// optional, such as one attempt at a proof.
template <class Compute>
auto attempt(const Compute& compute) -> std::optional<decltype(compute())> {
  try {
    return compute();
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// The integers from `low` to `high`. An end at `infinity` is open; one beyond it is widened.
struct Range {
  static constexpr Wide infinity = (Wide{1} << 63) + 1;

  Wide low = -infinity;
  Wide high = infinity;

  constexpr Range() = default;
  constexpr Range(Wide from, Wide to)
      : low(std::clamp(from, -infinity, infinity - 1)),
        high(std::clamp(to, -infinity + 1, infinity)) {}
  static constexpr Range point(Wide value) { return {value, value}; }
  static constexpr Range at_least(Wide value) { return {value, infinity}; }
  static constexpr Range at_most(Wide value) { return {-infinity, value}; }

  constexpr bool has_low() const { return low != -infinity; }
  constexpr bool has_high() const { return high != infinity; }
  constexpr bool is_empty() const { return low > high; }
  constexpr bool is_point() const { return low == high && fits_int64(low); }
  constexpr bool contains(Wide value) const {
    return (!has_low() || low <= value) && (!has_high() || value <= high);
  }

  friend constexpr bool operator==(const Range&, const Range&) = default;
};

constexpr Range intersect(Range a, Range b) {
  return {std::max(a.low, b.low), std::min(a.high, b.high)};
}
constexpr Range hull(Range a, Range b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

constexpr Range operator-(Range a) { return {-a.high, -a.low}; }

constexpr Range operator+(Range a, Range b) {
  return {a.has_low() && b.has_low() ? a.low + b.low : -Range::infinity,
          a.has_high() && b.has_high() ? a.high + b.high : Range::infinity};
}

constexpr Range operator*(Range a, Range b) {
  // An infinite end times anything but zero lies at or beyond infinity, so it needs no case.
  const auto corners = {a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high};
  return {std::min(corners), std::max(corners)};
}

/// The range of `a // b` wherever `b` is not zero.
constexpr Range divide_down(Range a, Range b) {
  if (b.low < 0 && b.high > 0) {
    return hull(divide_down(a, Range(b.low, -1)), divide_down(a, Range(1, b.high)));
  }
  if (b.low < 0) return divide_down(-a, -b);
  if (b.high < 1) return {};
  b.low = std::max<Wide>(b.low, 1);
  return {a.has_low() ? divide_down(a.low, a.low < 0 ? b.low : b.high) : a.low,
          a.has_high() ? divide_down(a.high, a.high < 0 ? b.high : b.low) : a.high};
}

/// The integers `x` for which `x * scale` lies in `range`. `scale` is not zero.
constexpr Range unscale(Range range, Wide scale) {
  if (scale < 0) return unscale(-range, -scale);
  return {range.has_low() ? divide_up(range.low, scale) : range.low,
          range.has_high() ? divide_down(range.high, scale) : range.high};
}

}  // namespace refold::detail
