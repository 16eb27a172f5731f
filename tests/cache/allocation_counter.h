// Counts heap allocations, for tests that a path makes none.
#pragma once

#include <cstddef>

namespace refold::testing {

/// How often this thread has called `operator new`.
size_t allocation_count();

}  // namespace refold::testing
