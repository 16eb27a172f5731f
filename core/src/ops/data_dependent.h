// Sizes that only a tensor's contents decide.
#pragma once

#include <optional>

#include "refold/core/rule.h"

namespace refold::ops {

/// A fresh symbol from 0 to `most`. Fails if the settings forbid one.
Size size_from_data(RuleContext& rule, std::optional<Size> most);

}  // namespace refold::ops
