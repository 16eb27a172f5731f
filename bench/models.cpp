// Whole programs: propagation with a cold, warm or no cache, comparison, folding and reading.
#include <algorithm>
#include <filesystem>

#include "formats/pt2/source.h"
#include "refold/graph/compare.h"
#include "refold/graph/files.h"
#include "refold/graph/fold.h"
#include "suite.h"

namespace refold::bench {
namespace {

struct Loaded {
  explicit Loaded(const MakeProgram& make) : program(make(mode)) {}

  Context context;
  FakeMode mode{context};
  Program program;
};

// A new context each time, so that nothing is interned or simplified yet.
void time_first_pass(benchmark::State& state, const MakeProgram& make) {
  CallCounts counts;
  for ([[maybe_unused]] const auto iteration : state) {
    state.PauseTiming();
    auto loaded = std::make_unique<Loaded>(make);
    loaded->mode.cache().clear();
    loaded->mode.cache().reset_stats();
    state.ResumeTiming();
    benchmark::DoNotOptimize(propagate(loaded->program));
    state.PauseTiming();
    counts += loaded->mode.cache().stats();
    loaded.reset();
    state.ResumeTiming();
  }
  report_counts(state, counts);
}

void time_later_pass(benchmark::State& state, const MakeProgram& make, bool is_cached) {
  Loaded loaded(make);
  loaded.mode.cache().set_enabled(is_cached);
  propagate(loaded.program);
  propagate(loaded.program);
  loaded.mode.cache().reset_stats();
  for ([[maybe_unused]] const auto iteration : state)
    benchmark::DoNotOptimize(propagate(loaded.program));
  report_counts(state, loaded.mode.cache().stats());
}

void time_parsing(benchmark::State& state, const pt2::PaddedText& text) {
  for ([[maybe_unused]] const auto iteration : state) {
    simdjson::dom::parser parser;
    benchmark::DoNotOptimize(parser.parse(text.view().data(), text.view().size(), false).error());
  }
}

}  // namespace

void register_model(const std::string& name, const MakeProgram& make) {
  const auto in_ms = [&](const std::string& what, const auto& run) {
    return add(name + '/' + what, run)->Unit(benchmark::kMillisecond);
  };
  in_ms("first_pass", [=](benchmark::State& state) {
    time_first_pass(state, make);
  })->Iterations(20);
  in_ms("warm_pass", [=](benchmark::State& state) { time_later_pass(state, make, true); });
  in_ms("no_cache", [=](benchmark::State& state) { time_later_pass(state, make, false); });
  in_ms("compare", [=](benchmark::State& state) {
    const Loaded loaded(make);
    for ([[maybe_unused]] const auto iteration : state)
      benchmark::DoNotOptimize(first_mismatch(loaded.program, loaded.program));
  });
  in_ms("fold", [=](benchmark::State& state) {
    const Loaded loaded(make);
    const GraphFacts facts = propagate(loaded.program);
    uint64_t nodes_left = 0;
    for ([[maybe_unused]] const auto iteration : state)
      nodes_left = fold(loaded.program, facts).analysis.nodes_left;
    state.counters["nodes"] = static_cast<double>(loaded.program.root().nodes().size());
    state.counters["nodes_left"] = static_cast<double>(nodes_left);
  });
}

void register_file(const std::string& path) {
  const std::string name = std::filesystem::path(path).stem().string();
  const MakeProgram load = [=](FakeMode& mode) { return load_program(path, mode); };
  register_model(name, load);
  add(name + "/load", [=](benchmark::State& state) {
    for ([[maybe_unused]] const auto iteration : state)
      benchmark::DoNotOptimize(Loaded(load).program.root_id());
  })->Unit(benchmark::kMillisecond);
  const Loaded loaded(load);
  const auto& source = loaded.program.source();
  if (!source || !source->archive) return;
  const auto text =
      std::make_shared<pt2::PaddedText>(source->archive->read(source->model.graph_member));
  add(name + "/simdjson", [=](benchmark::State& state) {
    time_parsing(state, *text);
  })->Unit(benchmark::kMillisecond);
}

}  // namespace refold::bench
