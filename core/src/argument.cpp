// Comparing and printing arguments.
#include "refold/core/argument.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "refold/core/context.h"
#include "refold/core/shape_env.h"
#include "refold/logging/printable.h"

namespace refold {
namespace {

// The shortest digits that read back exactly, with an exponent where Python uses one.
std::string python_digits(double value) {
  if (std::isnan(value)) return "nan";
  const double magnitude = std::abs(value);
  const bool plain = magnitude == 0 || (magnitude >= 1e-4 && magnitude < 1e16);
  std::array<char, 48> buffer{};
  const auto written =
      std::to_chars(buffer.data(), buffer.data() + buffer.size(), value,
                    plain ? std::chars_format::fixed : std::chars_format::scientific);
  return {buffer.data(), written.ptr};
}

std::string python_float(double value) {
  const std::string digits = python_digits(value);
  return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
}

std::string python_complex(std::span<const double, 2> parts) {
  const std::string imaginary = python_digits(parts[1]);
  return std::string("(") + python_digits(parts[0]) + (imaginary[0] == '-' ? "" : "+") + imaginary +
         "j)";
}

std::string python_string(std::string_view text) {
  std::string escaped = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') escaped += '\\';
    escaped += c;
  }
  return printable(escaped) + '"';
}

std::string tensor_type(const TensorMeta& meta, const ShapeEnv& shapes) {
  std::string text = std::string(to_string(meta.dtype)) + '[';
  for (const SymInt& size : meta.sizes) {
    if (&size != meta.sizes.data()) text += ", ";
    text += shapes.to_string(size);
  }
  return text + ']';
}

}  // namespace

bool operator==(const Argument& a, const Argument& b) {
  if (a.kind_ != b.kind_ || a.low_ != b.low_) return false;
  if (a.bits_ == b.bits_) return true;
  switch (a.kind_) {
    case ArgumentKind::list: return std::ranges::equal(a.items(), b.items());
    case ArgumentKind::string:
    case ArgumentKind::bytes:
    case ArgumentKind::complex: return a.text() == b.text();
    default: return false;
  }
}

std::string to_string(const Argument& argument, const ShapeEnv& shapes) {
  switch (argument.kind()) {
    case ArgumentKind::none: return "None";
    case ArgumentKind::tensor:
      return tensor_type(shapes.context().meta(argument.tensor().meta), shapes);
    case ArgumentKind::integer: return std::to_string(argument.integer());
    case ArgumentKind::floating: return python_float(argument.floating());
    case ArgumentKind::boolean: return argument.boolean() ? "True" : "False";
    case ArgumentKind::dtype: return std::string(to_string(argument.dtype()));
    case ArgumentKind::device: return to_string(argument.device());
    case ArgumentKind::layout: return std::string(to_string(argument.layout()));
    case ArgumentKind::memory_format: return std::string(to_string(argument.memory_format()));
    case ArgumentKind::sym_int:
    case ArgumentKind::sym_bool:
    case ArgumentKind::sym_float: return shapes.to_string(argument.expr());
    case ArgumentKind::string: return python_string(argument.text());
    case ArgumentKind::bytes: return python_string(argument.text()).insert(0, 1, 'b');
    case ArgumentKind::complex: return python_complex(argument.complex_parts());
    case ArgumentKind::subgraph: return "<subgraph>";
    case ArgumentKind::list: break;
  }
  std::string text = "[";
  for (const Argument& item : argument.items()) {
    if (&item != argument.items().data()) text += ", ";
    text += to_string(item, shapes);
  }
  return text + ']';
}

}  // namespace refold
