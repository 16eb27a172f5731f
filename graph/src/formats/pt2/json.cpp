#include "formats/pt2/json.h"

#include <fmt/core.h>

#include <cmath>

#include "formats/reading.h"

namespace refold::pt2 {
namespace {

// A bare float becomes a string that starts with a control character.
constexpr std::string_view bare_floats[] = {"-Infinity", "Infinity", "NaN"};

std::string marked_float(std::string_view spelling) {
  return fmt::format("\"\\u0001{}\"", spelling);
}

std::string with_floats_marked(std::string_view text) {
  std::string marked;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    if (in_string && text[at] == '\\') {
      marked += text.substr(at++, 2);
      continue;
    }
    in_string = in_string != (text[at] == '"');
    const auto* bare =
        in_string ? std::end(bare_floats) : std::ranges::find_if(bare_floats, [&](auto spelling) {
          return text.substr(at).starts_with(spelling);
        });
    if (bare == std::end(bare_floats)) {
      marked += text[at];
    } else {
      marked += marked_float(*bare);
      at += bare->size() - 1;
    }
  }
  return marked;
}

}  // namespace

Json parse_json(simdjson::dom::document& document, const PaddedText& padded) {
  const std::string_view text = detail::without_byte_order_mark(padded.view());
  simdjson::dom::parser parser;
  if (document.allocate(text.size()) != simdjson::SUCCESS ||
      parser.allocate(text.size()) != simdjson::SUCCESS) {
    throw std::bad_alloc();
  }
  prefer_huge_pages(document.tape.get(), 2 * text.size());
  prefer_huge_pages(document.string_buf.get(), text.size());
  prefer_huge_pages(parser.implementation->structural_indexes.get(), text.size());
  Json root;
  auto error = parser.parse_into_document(document, text.data(), text.size(), false).get(root);
  if (error == simdjson::TAPE_ERROR || error == simdjson::NUMBER_ERROR) {
    const std::string marked = with_floats_marked(text);
    if (marked.size() != text.size())
      error = parser.parse_into_document(document, marked).get(root);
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

void restore_bare_floats(std::string& text) {
  if (text.find("\"\\u0001") == std::string::npos) return;
  for (const std::string_view spelling : bare_floats) {
    const std::string marked = marked_float(spelling);
    std::string restored;
    size_t done = 0;
    for (size_t at = 0; (at = text.find(marked, done)) != std::string::npos;
         done = at + marked.size()) {
      const bool is_in_string = text[at - 1] == '\\';
      restored.append(text, done, at - done).append(is_in_string ? marked : spelling);
    }
    text = restored.append(text, done);
  }
}

void throw_wrong_type(std::string_view name, Json found) {
  throw FormatError(
      fmt::format("{} cannot be {}", detail::shown(name), detail::shown(simdjson::minify(found))));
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

}  // namespace refold::pt2
