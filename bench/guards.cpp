// A hit in the compile cache on eight tensors.
#include <array>

#include "cache/allocation_counter.h"
#include "refold/cache/compiled_function.h"
#include "suite.h"

namespace refold::bench {
namespace {

void time_guards(benchmark::State& state, bool is_symbolic) {
  Context context;
  CompiledFunction<int()> function(context, Function({"f", "f.py", 1}), {},
                                   [](CompileRequest&) { return [] { return 0; }; },
                                   {.job_id = ""});
  std::array<SymInt, 3> sizes{4, 32, 64};
  const std::array<SymInt, 3> strides{2048, 64, 1};
  std::vector<CallInput> inputs;
  for (const char* name : {"a", "b", "c", "d", "e", "f", "g", "h"}) {
    inputs.push_back(
        CallInput::tensor(name, {.sizes = sizes, .strides = strides}, inputs.size() + 1));
  }
  const CallInputs call{inputs};
  function.call(call);
  if (is_symbolic) {
    function.clear();
    sizes[0] = 8;
    function.call(call);
    sizes[0] = 16;
  }
  const size_t before = testing::allocation_count();
  for ([[maybe_unused]] const auto iteration : state) benchmark::DoNotOptimize(function.call(call));
  const size_t allocations = testing::allocation_count() - before;
  state.counters["allocations"] = static_cast<double>(allocations);
  state.counters["entries"] = static_cast<double>(function.size());
}

}  // namespace

void register_guards() {
  add("guard_hit/static", [](benchmark::State& state) { time_guards(state, false); });
  add("guard_hit/symbolic", [](benchmark::State& state) { time_guards(state, true); });
}

}  // namespace refold::bench
