// Reads words, strings and numbers.
#include "formats/text/scanner.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

#include "formats/reading.h"

namespace refold::text {
namespace {

bool is_decimal_digit(char c) { return c >= '0' && c <= '9'; }

bool is_word_character(char c) {
  return c == '_' || is_decimal_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

template <class T, class... Base>
std::optional<T> whole_number(std::string_view digits, Base... base) {
  T value{};
  const char* end = digits.data() + digits.size();
  const std::from_chars_result read = std::from_chars(digits.data(), end, value, base...);
  if (read.ec != std::errc() || read.ptr != end) return std::nullopt;
  return value;
}

}  // namespace

char Scanner::peek() {
  while (at_ < text_.size()) {
    const char c = text_[at_];
    if (c == '#') {
      at_ = std::min(text_.find('\n', at_), text_.size());
    } else if (c == ' ' || c == '\t' || (c == '\n' && brackets_ > 0)) {
      ++at_;
    } else {
      return c;
    }
  }
  return '\n';
}

bool Scanner::accept(char c) {
  if (peek() != c || at_ == text_.size()) return false;
  ++at_;
  return true;
}

void Scanner::expect(char c) {
  if (!accept(c)) fail_expecting(fmt::format("'{}'", c));
}

std::string_view Scanner::peek_word() {
  peek();
  size_t end = at_;
  while (end < text_.size() && is_word_character(text_[end])) ++end;
  return text_.substr(at_, end - at_);
}

bool Scanner::accept(std::string_view word) {
  if (peek_word() != word) return false;
  at_ += word.size();
  return true;
}

std::string_view Scanner::word(std::string_view what) {
  const std::string_view word = peek_word();
  if (word.empty()) fail_expecting(what);
  at_ += word.size();
  return word;
}

std::string_view Scanner::dotted_word(std::string_view what) {
  const size_t length = word(what).size();
  const size_t start = at_ - length;
  while (at_ < text_.size() && (text_[at_] == '.' || is_word_character(text_[at_]))) ++at_;
  return text_.substr(start, at_ - start);
}

std::string Scanner::string() {
  if (!at_string()) fail_expecting("a quoted string");
  const char quote = text_[at_++];
  std::string bytes;
  while (at_ < text_.size() && text_[at_] != '\n') {
    const char c = text_[at_++];
    if (c == quote) return bytes;
    bytes += c == '\\' ? escape() : c;
  }
  throw FormatError("a string has no closing quote");
}

char Scanner::escape() {
  const std::string_view rest = text_.substr(at_, 3);
  if (rest.size() == 3 && rest[0] == 'x') {
    if (const auto byte = whole_number<uint8_t>(rest.substr(1), 16)) {
      at_ += 3;
      return static_cast<char>(*byte);
    }
  }
  const size_t which = rest.empty() ? 6 : std::string_view("ntr\\\"'").find(rest[0]);
  if (which >= 6) {
    throw FormatError(R"(a backslash must start one of \n \t \r \\ \" \' and \xHH)");
  }
  ++at_;
  return "\n\t\r\\\"'"[which];
}

std::optional<Argument> Scanner::number() {
  const char first = peek();
  if (accept("nan")) return not_a_number();
  if (accept("inf")) return std::numeric_limits<double>::infinity();
  if (first != '-' && !is_decimal_digit(first)) return std::nullopt;

  const size_t start = at_++;
  const auto continues = [&](char c) {
    const bool after_exponent = text_[at_ - 1] == 'e' || text_[at_ - 1] == 'E';
    return is_word_character(c) || c == '.' || (after_exponent && (c == '-' || c == '+'));
  };
  while (at_ < text_.size() && continues(text_[at_])) ++at_;
  const std::string_view token = text_.substr(start, at_ - start);
  if (token.find_first_not_of("-0123456789") == std::string_view::npos) {
    if (const auto value = whole_number<int64_t>(token)) return *value;
  } else if (const auto value = whole_number<double>(token)) {
    return *value;
  }
  throw FormatError(fmt::format("{} is not a number that fits in 64 bits", detail::shown(token)));
}

Argument Scanner::not_a_number() {
  if (!accept('(')) return std::numeric_limits<double>::quiet_NaN();
  const std::string_view token = word("the bits of a NaN");
  const auto bits =
      token.starts_with("0x") ? whole_number<uint64_t>(token.substr(2), 16) : std::nullopt;
  if (!bits || !std::isnan(std::bit_cast<double>(*bits))) {
    throw FormatError(fmt::format("{} is not the bits of a NaN", detail::shown(token)));
  }
  expect(')');
  return std::bit_cast<double>(*bits);
}

int64_t Scanner::integer() {
  Scanner before = *this;
  const std::optional<Argument> value = number();
  if (!value || value->kind() != ArgumentKind::integer) before.fail_expecting("an integer");
  return value->integer();
}

std::string_view Scanner::expression() {
  peek();
  const size_t start = at_;
  for (size_t depth = 0; at_ < text_.size(); ++at_) {
    const char c = text_[at_];
    if (c == '\n' || c == ']' || (depth == 0 && (c == ',' || c == ')'))) break;
    if (c == '(') ++depth;
    if (c == ')') --depth;
  }
  if (at_ == start) fail_expecting("an expression");
  return text_.substr(start, at_ - start);
}

bool Scanner::next_statement() {
  while (accept('\n') || accept(';')) continue;
  return at_ < text_.size();
}

bool Scanner::at_end_of_statement() {
  const char c = peek();
  return c == '\n' || c == ';' || c == '}';
}

size_t Scanner::line() const { return 1 + std::count(text_.begin(), text_.begin() + at_, '\n'); }

void Scanner::fail_expecting(std::string_view what) {
  std::string found;
  if (peek() == '\n') {
    found = at_ == text_.size() ? "the end of the text" : "the end of the line";
  } else if (static_cast<unsigned char>(peek()) >= 0x80) {
    found = "a character outside ASCII, which only a string or a comment may hold";
  } else {
    found = detail::shown(peek_word().empty() ? text_.substr(at_, 1) : peek_word());
  }
  throw FormatError(fmt::format("expected {}, found {}", what, found));
}

}  // namespace refold::text
