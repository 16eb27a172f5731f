// The text form: a program as lines that people can read and write. See docs/formats.md.
#pragma once

#include <string>
#include <string_view>

#include "refold/graph/program.h"

namespace refold {

/// The version that is written. Every earlier one can be read.
inline constexpr int text_form_version = 2;

/// What `print_program` includes.
struct PrintOptions {
  /// The source line and module of each node.
  bool locations = true;
  /// With `locations`, whole stacks too.
  bool stacks = true;
};

/// Parses and verifies a program, and creates its symbols and inputs in `mode`. Throws
/// `FormatError` or `LimitError`, with a message that starts with `origin` and the line.
///
///     input x: float32[8, 4]
///     y = aten.clamp(x, min=0.5)
///     return y
Program parse_program(std::string_view text, FakeMode& mode, std::string_view origin = "<text>");

/// Text that `parse_program` turns into an equal program. It holds no control character but the
/// newline.
std::string print_program(const Program& program, const PrintOptions& options = {});

}  // namespace refold
