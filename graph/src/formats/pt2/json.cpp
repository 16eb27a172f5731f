#include "formats/pt2/json.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/reading.h"

namespace refold::pt2 {
namespace {

// A number that simdjson refuses becomes a string that starts with this control character.
constexpr std::string_view number_mark = "\"\\u0001";

bool is_refused_number(std::string_view token) {
  if (token == "Infinity" || token == "-Infinity" || token == "NaN") return true;
  int64_t value = 0;
  return is_integer_spelling(token) &&
         std::from_chars(token.data(), token.data() + token.size(), value).ec != std::errc();
}

// The length of the string, with its quotes, that starts `text`.
size_t string_length(std::string_view text) {
  size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

std::string with_numbers_marked(std::string_view text) {
  std::string marked;
  while (!text.empty()) {
    const size_t length = text[0] == '"'
                              ? string_length(text)
                              : std::max<size_t>(text.find_first_of("\"{}[]:, \t\r\n"), 1);
    const std::string_view token = text.substr(0, length);
    if (is_refused_number(token)) {
      marked.append(number_mark).append(token) += '"';
    } else {
      marked += token;
    }
    text.remove_prefix(token.size());
  }
  return marked;
}

}  // namespace

Json JsonParser::parse(const JsonPiece& piece) {
  if (const Json* parsed = std::get_if<Json>(&piece)) return *parsed;
  const auto text = std::get<std::string_view>(piece);
  if (!document_) document_ = std::make_unique<simdjson::dom::document>();
  Json root;
  auto error = parser_.parse_into_document(*document_, text.data(), text.size(), false).get(root);
  // Versions of simdjson give different errors for such a number.
  if (error != simdjson::SUCCESS && error != simdjson::MEMALLOC) {
    const std::string marked = with_numbers_marked(text);
    if (marked.size() != text.size())
      error = parser_.parse_into_document(*document_, marked).get(root);
  }
  if (error == simdjson::MEMALLOC) throw std::bad_alloc();
  if (error == simdjson::DEPTH_ERROR) {
    detail::throw_past_limit("the nesting of the JSON", simdjson::DEFAULT_MAX_DEPTH, "JSON depth");
  }
  if (error != simdjson::SUCCESS) {
    throw FormatError(fmt::format("the graph's JSON is truncated or malformed: {}",
                                  simdjson::error_message(error)));
  }
  return root;
}

void restore_bare_numbers(std::string& text) {
  if (text.find(number_mark) == std::string::npos) return;
  std::string restored;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view token =
        rest.substr(0, rest[0] == '"' ? string_length(rest) : rest.find('"'));
    const std::string_view number =
        token.starts_with(number_mark)
            ? token.substr(number_mark.size(), token.size() - number_mark.size() - 1)
            : "";
    restored += is_refused_number(number) ? number : token;
    rest.remove_prefix(token.size());
  }
  text = std::move(restored);
}

std::string json_string(std::string_view text) {
  if (detail::is_identifier(text)) return fmt::format("\"{}\"", text);
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

void throw_wrong_type(std::string_view name, Json found) {
  std::string spelling = simdjson::minify(found);
  restore_bare_numbers(spelling);
  throw FormatError(fmt::format("{} cannot be {}", detail::shown(name), detail::shown(spelling)));
}

void throw_missing(std::string_view name) {
  throw FormatError(fmt::format("the field {} is missing", detail::shown(name)));
}

Entry chosen(Json value, std::string_view name) {
  for (const auto entry : as<JsonObject>(value, name)) {
    if (entry.key.starts_with("as_")) return {entry.key, entry.value};
  }
  throw_wrong_type(name, value);
}

double as_float(Json value) {
  if (!value.is_string()) return as<double>(value, "a float");
  auto spelling = as<std::string_view>(value, "a float");
  if (spelling.starts_with('\1')) spelling.remove_prefix(1);
  if (spelling == "NaN") return NAN;
  if (spelling != "Infinity" && spelling != "-Infinity") throw_wrong_type("a float", value);
  return spelling[0] == '-' ? -INFINITY : INFINITY;
}

bool is_integer_spelling(std::string_view text) {
  if (text.starts_with('-')) text.remove_prefix(1);
  return !text.empty() && std::ranges::all_of(text, [](char c) { return c >= '0' && c <= '9'; });
}

std::string wide_integer_digits(Json value, std::string_view name) {
  if (value.is_uint64()) return simdjson::minify(value);
  std::string_view marked;
  if (value.get(marked) != simdjson::SUCCESS || !marked.starts_with('\1') ||
      !is_integer_spelling(marked.substr(1))) {
    throw_wrong_type(name, value);
  }
  return std::string(marked.substr(1));
}

int64_t clamped_integer(Json value, std::string_view name) {
  if (value.is_int64()) return as<int64_t>(value, name);
  return wide_integer_digits(value, name).starts_with('-') ? INT64_MIN : INT64_MAX;
}

}  // namespace refold::pt2
