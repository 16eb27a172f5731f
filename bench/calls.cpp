// Single calls: hits, misses, bypasses and uncached rules, beside the floor of one table probe.
#include <tsl/robin_map.h>

#include "everyday_calls.h"
#include "suite.h"

namespace refold::bench {
namespace {

void time_call(benchmark::State& state, FakeMode& mode, OpId op,
               std::span<const Argument> arguments) {
  mode.call(op, arguments);
  mode.cache().reset_stats();
  for ([[maybe_unused]] const auto iteration : state)
    benchmark::DoNotOptimize(&mode.call(op, arguments));
  report_counts(state, mode.cache().stats());
}

void time_probe(benchmark::State& state) {
  using Key = std::array<uint64_t, 4>;
  struct Hash {
    size_t operator()(const Key& key) const {
      uint64_t hash = 0;
      for (const uint64_t word : key) hash = (hash ^ word) * 0x9e3779b97f4a7c15;
      return hash ^ hash >> 32;
    }
  };
  tsl::robin_map<Key, uint64_t, Hash> table;
  for (uint64_t at = 0; at < 8; ++at) table[{at, 1, 2, 3}] = at;
  Key key{5, 1, 2, 3};
  for ([[maybe_unused]] const auto iteration : state) {
    benchmark::DoNotOptimize(key);
    benchmark::DoNotOptimize(table.find(key)->second);
  }
}

void time_misses(benchmark::State& state, bool is_symbolic) {
  EverydayCalls everyday(is_symbolic);
  const Argument x = everyday.calls[0].arguments[0];
  const OpId mul = get_operator("aten.mul.Tensor");
  int64_t factor = 0;
  for ([[maybe_unused]] const auto iteration : state)
    benchmark::DoNotOptimize(&everyday.mode.call(mul, {x, ++factor}));
  report_counts(state, everyday.mode.cache().stats());
}

void time_invocation(benchmark::State& state) {
  Context context;
  FakeMode mode(context);
  const Program body = chain(mode, Pattern::layered, state.range(0));
  const std::array<Argument, 2> arguments{body.subgraph(body.root_id()),
                                          mode.tensor({8, 8}, DType::float32)};
  time_call(state, mode, get_operator("higher_order.invoke_subgraph"), arguments);
}

void time_threads(benchmark::State& state) {
  EverydayCalls everyday(false);
  for ([[maybe_unused]] const auto iteration : state) {
    for (const auto& call : everyday.calls)
      benchmark::DoNotOptimize(&everyday.mode.call(call.op, call.arguments));
  }
  state.SetItemsProcessed(state.iterations() * std::ssize(everyday.calls));
}

// What a `Context` keeps for each new shape of an input and of one result.
void measure_shape_memory(benchmark::State& state) {
  Context context;
  FakeMode mode(context);
  const OpId transpose = get_operator("aten.transpose.int");
  int64_t rows = 0;
  for ([[maybe_unused]] const auto iteration : state)
    mode.call(transpose, {mode.tensor({++rows, 8, 64}, DType::float32), 1, 2});
  const CacheStats stats = mode.cache().stats();
  state.counters["bytes_per_shape"] =
      static_cast<double>(context.interned_bytes()) / static_cast<double>(2 * rows);
  state.counters["bytes_per_entry"] =
      static_cast<double>(stats.bytes) / static_cast<double>(stats.entries);
}

}  // namespace

void report_counts(benchmark::State& state, const CallCounts& counts) {
  const auto show = [&](const std::string& name, uint64_t count) {
    state.counters[name] = {static_cast<double>(count), benchmark::Counter::kAvgIterations};
  };
  show("hits", counts.hits);
  show("misses", counts.misses);
  show("bypasses", counts.bypasses());
  for (size_t reason = 0; reason < bypass_reason_count; ++reason) {
    const uint64_t count = counts.bypasses_by_reason[reason];
    if (count > 0)
      show("bypasses: " + std::string(to_string(static_cast<BypassReason>(reason))), count);
  }
}

void register_calls() {
  add("probe", time_probe);
  const EverydayCalls named(false);
  for (const bool is_symbolic : {false, true}) {
    const std::string sizes = is_symbolic ? "symbolic" : "static";
    for (const bool is_cached : {true, false}) {
      for (size_t at = 0; at < named.calls.size(); ++at) {
        add((is_cached ? "hit/" : "uncached/") + sizes + '/' + named.calls[at].name,
            [=](benchmark::State& state) {
              EverydayCalls everyday(is_symbolic);
              everyday.mode.cache().set_enabled(is_cached);
              time_call(state, everyday.mode, everyday.calls[at].op, everyday.calls[at].arguments);
            });
      }
    }
    add("miss/" + sizes, [=](benchmark::State& state) { time_misses(state, is_symbolic); });
  }
  add("bypass/metadata_change", [](benchmark::State& state) {
    EverydayCalls everyday(false);
    time_call(state, everyday.mode, get_operator("aten.t_"),
              std::span(everyday.calls[0].arguments).first(1));
  });
  add("hit/invoke_subgraph", time_invocation)->Arg(50)->Arg(5000);
  add("throughput", time_threads)->Threads(1)->Threads(2)->UseRealTime();
  register_parallel();
  add("memory", measure_shape_memory)->Iterations(100'000);
}

}  // namespace refold::bench
