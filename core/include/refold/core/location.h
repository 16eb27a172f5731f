// Where a call comes from in the user's program.
#pragma once

#include <string>
#include <string_view>

namespace refold {

/// Labels for diagnostics, which are no part of any key or comparison. It does not own its text.
struct Location {
  /// The innermost line of the user's code, such as `model.py:41`.
  std::string_view source{};
  /// The module path, such as `model.layers.3.mlp`.
  std::string_view module{};
  /// The whole stack, outermost frame first, as Python prints a traceback.
  std::string_view stack{};
};

/// The innermost frame of a Python traceback that lies outside PyTorch itself, or else the
/// innermost of all, as `model.py:41`.
std::string user_source_line(std::string_view stack);

}  // namespace refold
