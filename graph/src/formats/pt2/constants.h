// The arguments of an export that are constants, in both directions.
#pragma once

#include "formats/pt2/json.h"
#include "refold/core/context.h"

namespace refold::pt2 {

/// Throws `FormatError` for an unknown kind. What `Argument` has no kind for becomes bytes.
ConstantId read_constant(const Entry& entry, Context& context);

/// Whether this is an integer outside the range of `int64_t`, as `read_constant` keeps it.
bool is_wide_integer(const Argument& constant);

/// For the constants that may be a graph's operand or output. Throws `UsageError` for others.
std::string constant_json(const Argument& value);

}  // namespace refold::pt2
