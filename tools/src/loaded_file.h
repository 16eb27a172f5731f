// A program that the command has read, with the state that it lives in.
#pragma once

#include <chrono>

#include "refold/logging/compile_scope.h"
#include "refold/tools/report.h"

namespace refold::tools {

class Stopwatch {
 public:
  /// The seconds since it was made or last asked.
  double lap() {
    return std::chrono::duration<double>(Clock::now() - std::exchange(start_, Clock::now()))
        .count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

struct LoadedFile {
  /// Sets up the cache and the pure operators of `context` as the job asks, and reads `path`.
  LoadedFile(Context& context, const Job& job, const std::string& path);

  FakeMode mode;
  Program program;
};

std::vector<FailedNode> failed_nodes(const Program& program, const GraphFacts& facts);

}  // namespace refold::tools
