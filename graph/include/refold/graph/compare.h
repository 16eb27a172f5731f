// Structural comparison of whole programs.
#pragma once

#include <optional>

#include "refold/graph/mismatch.h"
#include "refold/graph/program.h"

namespace refold {

/// The first difference in operators, constants, wiring, input metadata, aliasing among inputs,
/// settings or nested bodies; empty if there is none. Names, of symbols too, and locations do not
/// count. Symbols correspond in the order in which they were declared. The programs may belong to
/// different modes, but of one `Context`; otherwise this throws `UsageError`.
std::optional<Mismatch> first_mismatch(const Program& left, const Program& right);

}  // namespace refold
