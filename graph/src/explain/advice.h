// What a user can do about a mismatch or a refusal.
#pragma once

#include "compare/difference.h"
#include "refold/graph/target.h"

namespace refold::detail {

const char* advice_for(const Difference& difference);

struct RefusalWords {
  /// Follows the operator's name.
  const char* problem;
  const char* advice;
};

RefusalWords words_for(RefusalReason reason, const Target& target, const Node& node);

}  // namespace refold::detail
