// The tokens of the text form. A newline ends a statement, except between brackets.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "refold/core/argument.h"

namespace refold::text {

/// A position in the text; copy it to look ahead. Each read first skips blanks and comments, and
/// each failure is a `FormatError` that says what was expected and what was found.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  /// The next character, or a newline at the end of the text.
  char peek();
  bool accept(char c);
  void expect(char c);

  /// The next run of letters, digits and `_`, which may be empty.
  std::string_view peek_word();
  bool accept(std::string_view word);
  /// A run that is not empty. `what` describes it for the error.
  std::string_view word(std::string_view what);
  /// Words joined by dots.
  std::string_view dotted_word(std::string_view what);

  bool at_string() { return peek() == '"' || peek() == '\''; }
  /// The bytes of a quoted string.
  std::string string();
  /// An integer or a float, if one is next. Besides digits it reads `inf`, `nan` and `nan(0xBITS)`.
  std::optional<Argument> number();
  int64_t integer();
  /// The text up to the next comma or closing bracket that is not within brackets of its own.
  std::string_view expression();

  /// Calls `item` for each element of a comma-separated list between the two brackets.
  template <class Item>
  void list(char open, char close, const Item& item) {
    expect(open);
    ++brackets_;
    while (peek() != close) {
      item();
      if (!accept(',')) break;
    }
    expect(close);
    --brackets_;
  }

  /// Skips empty statements. False at the end of the text.
  bool next_statement();
  /// Whether a newline, `;` or `}` is next.
  bool at_end_of_statement();

  size_t line() const;
  [[noreturn]] void fail_expecting(std::string_view what);

 private:
  char escape();
  Argument not_a_number();

  std::string_view text_;
  size_t at_ = 0;
  int brackets_ = 0;
};

}  // namespace refold::text
