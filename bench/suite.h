// The groups of benchmarks in refold_bench, and what they share.
#pragma once

#include <benchmark/benchmark.h>

#include <functional>
#include <string>

#include "refold/graph/program.h"

namespace refold::bench {

using MakeProgram = std::function<Program(FakeMode&)>;

void register_calls();
void register_guards();
void register_parallel();
void register_scaling();
/// Propagation, comparison and folding of one program.
void register_model(const std::string& name, const MakeProgram& make);
/// Those, and reading it.
void register_file(const std::string& path);

template <class Run>
benchmark::internal::Benchmark* add(const std::string& name, Run run) {
  return benchmark::RegisterBenchmark(name.c_str(), std::move(run));
}

/// Shows the cache's hits, misses and bypasses by reason, for each iteration.
void report_counts(benchmark::State& state, const CallCounts& counts);

/// A transformer of that many layers, without marks.
Program transformer(FakeMode& mode, int layers, bool is_symbolic);

enum class Pattern : uint8_t { layered, one_operator, no_repeats };
Program chain(FakeMode& mode, Pattern pattern, int64_t nodes);

}  // namespace refold::bench
