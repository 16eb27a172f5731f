// The list of built-in families. Each is defined in the file of its name.
#include "ops/family.h"

namespace refold::ops {

// clang-format off
#define REFOLD_FAMILIES(family) \
  family(higher_order)          \
  family(softmax)
// clang-format on

#define REFOLD_DECLARE(name) void add_##name(Registry& registry);
REFOLD_FAMILIES(REFOLD_DECLARE)

void add_builtin_operators(Registry& registry) {
#define REFOLD_ADD(name) add_##name(registry);
  REFOLD_FAMILIES(REFOLD_ADD)
}

}  // namespace refold::ops
