// A program that the command has read, with the state that it lives in.
#pragma once

#include <chrono>

#include "refold/tools/job.h"

namespace refold::tools {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

/// Sets up the cache and the pure operators of `context` as the job asks.
void configure(Context& context, const Job& job);

}  // namespace refold::tools
