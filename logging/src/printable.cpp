// A strict UTF-8 decoder, and the escaping and cutting that are built on it.
#include "refold/logging/printable.h"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <cstdint>

namespace refold {
namespace {

struct DecodedCharacter {
  std::uint32_t code;
  std::size_t bytes;
  bool valid;
};

// Overlong forms are invalid: a lax reader would see a control character in one.
DecodedCharacter decode_first(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {lead, 1, true};
  const DecodedCharacter invalid{lead, 1, false};
  const auto bytes = static_cast<std::size_t>(std::countl_one(lead));
  if (bytes < 2 || bytes > 4 || bytes > text.size()) return invalid;
  std::uint32_t code = lead & (0x7FU >> bytes);
  for (const char byte : text.substr(1, bytes - 1)) {
    if ((byte & 0xC0) != 0x80) return invalid;
    code = code << 6 | (byte & 0x3F);
  }
  constexpr std::array<std::uint32_t, 3> smallest{0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  if (code < smallest[bytes - 2] || code > 0x10FFFF || surrogate) return invalid;
  return {code, bytes, true};
}

bool is_wide_control(std::uint32_t code) {
  return (code >= 0x80 && code <= 0x9F) || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

std::string printable(std::string_view text) {
  std::string shown;
  shown.reserve(text.size());
  while (!text.empty()) {
    const auto [code, bytes, valid] = decode_first(text);
    if (code == '\n') {
      shown += "\\n";
    } else if (code == '\r') {
      shown += "\\r";
    } else if (code == '\t') {
      shown += "\\t";
    } else if (!valid || code < 0x20 || code == 0x7F) {
      shown += fmt::format("\\x{:02x}", code);
    } else if (is_wide_control(code)) {
      shown += fmt::format("\\u{:04x}", code);
    } else {
      shown += text.substr(0, bytes);
    }
    text.remove_prefix(bytes);
  }
  return shown;
}

std::string_view detail::first_characters(std::string_view text, std::size_t count) {
  std::size_t end = 0;
  for (; count > 0 && end < text.size(); --count) end += decode_first(text.substr(end)).bytes;
  return text.substr(0, end);
}

}  // namespace refold
