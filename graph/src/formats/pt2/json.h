// Reading PyTorch's JSON: accessors whose errors name the field, and numbers that simdjson lacks.
#pragma once

#include <simdjson.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "formats/pt2/archive.h"

namespace refold::pt2 {

using Json = simdjson::dom::element;
using JsonArray = simdjson::dom::array;
using JsonObject = simdjson::dom::object;

/// A value that is parsed already, or its text within a `PaddedText`.
using JsonPiece = std::variant<std::string_view, Json>;

/// Takes PyTorch 2.6's bare `Infinity` and `NaN` too, and integers of any size.
class JsonParser {
 public:
  using Document = std::unique_ptr<simdjson::dom::document>;

  /// What is parsed from text lasts until the next call, unless it is released.
  Json parse(const JsonPiece& piece);
  /// What holds the value that was last parsed from text.
  Document release() { return std::move(document_); }

 private:
  simdjson::dom::parser parser_;
  Document document_;
};

/// Undoes, in JSON that was printed from a parsed value, what made those numbers parse.
void restore_bare_numbers(std::string& text);

/// `text` as a JSON string.
std::string json_string(std::string_view text);

[[noreturn]] void throw_wrong_type(std::string_view name, Json found);

template <class T>
T as(Json value, std::string_view name) {
  T result;
  if (value.get(result) != simdjson::SUCCESS) throw_wrong_type(name, value);
  return result;
}

/// Empty if the field is missing or null.
[[gnu::flatten]] inline std::optional<Json> find_field(JsonObject object, std::string_view name) {
  for (auto at = object.begin(), end = object.end(); at != end; ++at) {
    // A call to `memcmp` costs more than comparing a short key here.
    const std::string_view key = at.key();
    if (key.size() != name.size() || std::ranges::mismatch(key, name).in1 != key.end()) continue;
    if (at.value().is_null()) break;
    return at.value();
  }
  return std::nullopt;
}

[[noreturn]] void throw_missing(std::string_view name);

template <class T>
T field(JsonObject object, std::string_view name) {
  const std::optional<Json> value = find_field(object, name);
  if (!value) throw_missing(name);
  return as<T>(*value, name);
}

template <class T>
T field_or(JsonObject object, std::string_view name, T fallback) {
  const std::optional<Json> value = find_field(object, name);
  return value ? as<T>(*value, name) : fallback;
}

/// A field of an object.
struct Entry {
  std::string_view key;
  Json value;
};

/// The field of a union that is set: the first whose name starts with `as_`.
Entry chosen(Json value, std::string_view name);

double as_float(Json value);

/// Decimal digits, after an optional minus sign.
bool is_integer_spelling(std::string_view text);
/// The spelling of an integer that does not fit `int64_t`.
std::string wide_integer_digits(Json value, std::string_view name);
/// The nearest `int64_t`, for a bound.
int64_t clamped_integer(Json value, std::string_view name);

}  // namespace refold::pt2
