#include "refold/logging/error.h"

#include <cstdio>
#include <cstdlib>

namespace refold::detail {

void check_failed(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "refold: internal error, please report it: %s is false at %s:%d\n",
               condition, file, line);
  std::abort();
}

}  // namespace refold::detail
