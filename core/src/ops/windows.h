// What the rules with a sliding window share.
#pragma once

#include "refold/core/rule.h"

namespace refold::ops {

/// One value for each of `dims` spatial dimensions, from a list of that many or of one.
inline Sizes per_dimension(RuleContext& rule, List<Size> given, int64_t dims, int64_t least,
                           const char* name) {
  rule.require(given.size() == 1 || given.size() == dims,
               "expected 1 or {} values of {}, but got {}", dims, name, given);
  for (const Size value : given) {
    rule.require(value >= least, "{} must be at least {}, but is {}", name, least, given);
  }
  return given.size() == dims ? Sizes(given) : Sizes(dims, given[0]);
}

/// How many elements a dilated window spans.
inline Size window_span(Size kernel, Size dilation) { return dilation * (kernel - 1) + 1; }

}  // namespace refold::ops
