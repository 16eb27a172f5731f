// A program from its text form, with the state that it lives in.
#pragma once

#include "observers.h"
#include "refold/graph/fold.h"
#include "refold/graph/text_form.h"

namespace refold {

struct TextProgram {
  explicit TextProgram(std::string_view text) : program(parse_program(text, mode)) {}

  Context context;
  FakeMode mode{context};
  Program program;
};

/// `count` copies of `block`, in which `$` is the copy's number and `^` that of the next.
inline std::string repeated(std::string_view block, int count, int first = 0) {
  std::string text;
  for (int copy = first; copy < first + count; ++copy) {
    for (const char c : block)
      text += c == '$'   ? std::to_string(copy)
              : c == '^' ? std::to_string(copy + 1)
                         : std::string(1, c);
    text += '\n';
  }
  return text;
}

}  // namespace refold
