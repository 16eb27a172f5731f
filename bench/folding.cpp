// How the time and memory of folding grow from 100,000 nodes to 1,000,000.
#include <malloc.h>

#include <fstream>

#include "refold/graph/fold.h"
#include "suite.h"

namespace refold::bench {
namespace {

double process_megabytes(std::string_view field) {
  std::ifstream status("/proc/self/status");
  double kilobytes = 0;
  for (std::string word; status >> word;) {
    if (word == field) status >> kilobytes;
  }
  return kilobytes / 1024;
}

void time_folding(benchmark::State& state, Pattern pattern) {
  Context context;
  FakeMode mode(context);
  const Program program = chain(mode, pattern, state.range(0));
  const GraphFacts facts = propagate(program);
  double peak = 0;
  uint64_t nodes_left = 0;
  for ([[maybe_unused]] const auto iteration : state) {
    // Each fold starts without spare memory, as in a new process, and with the peak reset.
    state.PauseTiming();
    malloc_trim(0);
    std::ofstream("/proc/self/clear_refs") << '5';
    const double before = process_megabytes("VmRSS:");
    state.ResumeTiming();
    nodes_left = fold(program, facts).analysis.nodes_left;
    state.PauseTiming();
    peak = std::max(peak, process_megabytes("VmHWM:") - before);
    state.ResumeTiming();
  }
  state.counters["peak_mb"] = peak;
  state.counters["nodes_left"] = static_cast<double>(nodes_left);
}

}  // namespace

void register_scaling() {
  for (const auto& named : {std::pair{"layered", Pattern::layered},
                            {"one_operator", Pattern::one_operator},
                            {"no_repeats", Pattern::no_repeats}}) {
    add(std::string("fold/") + named.first,
        [pattern = named.second](benchmark::State& state) { time_folding(state, pattern); })
        ->Arg(100'000)
        ->Arg(1'000'000)
        ->Iterations(3)
        ->Unit(benchmark::kMillisecond);
  }
}

}  // namespace refold::bench
