// Sizes that were declared dynamic, but that the program does not leave as free as declared.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "refold/graph/program.h"

namespace refold {

/// What a guard has made of a symbol.
enum class ConstraintKind : uint8_t {
  /// It has one value.
  specialised,
  /// Its range is smaller.
  narrowed,
  /// It follows from other symbols.
  tied,
  /// Any other condition, such as that it is even.
  restricted,
};

/// As the enumerator is spelled.
std::string_view to_string(ConstraintKind kind);

/// One guard that the declarations do not imply.
struct ConstraintViolation {
  ConstraintKind kind = ConstraintKind::restricted;
  std::string symbol;
  /// The first input that has the symbol in a size. `dimension` is -1 for a scalar input.
  std::string input;
  int dimension = -1;
  /// The condition, and the call that added it.
  std::string guard, op, source, module, stack;
  /// A declaration that would hold, in the terms of `torch.export.Dim`.
  std::string declaration;
};

/// Every violation among the guards that the program's mode has so far, in order. Call it after
/// `propagate`.
std::vector<ConstraintViolation> constraint_violations(const Program& program);

}  // namespace refold
