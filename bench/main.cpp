// refold_bench [FILE...] [Google Benchmark's flags]. With files, only those are timed.
#include <fmt/format.h>

#include <iostream>
#include <span>

#include "refold/graph/files.h"
#include "suite.h"

namespace {

void print_help() {
  std::cout << "usage: refold_bench [FILE...] [flags]\n\n"
               "Times reading, propagating, comparing and folding each FILE, which is a .pt2 "
               "archive,\nits model.json or the text form. Without a FILE, times the built-in "
               "cases.\nThe flags are Google Benchmark's:\n\n";
  benchmark::PrintDefaultHelp();
}

// Keeps the counts of the dispatch cache out of the timings, and ends with a table of them.
class TableReporter : public benchmark::ConsoleReporter {
 public:
  TableReporter() : ConsoleReporter(OO_None) {}

  void ReportRuns(const std::vector<Run>& runs) override {
    std::vector<Run> timings = runs;
    for (Run& run : timings) {
      if (!run.counters.contains("hits")) continue;
      if (run.run_type == Run::RT_Iteration) add_row(run.benchmark_name(), run.counters);
      std::erase_if(run.counters, [](const auto& counter) {
        return counter.first == "hits" || counter.first == "misses" ||
               counter.first.starts_with("bypasses");
      });
    }
    ConsoleReporter::ReportRuns(timings);
  }

  void Finalize() override {
    if (rows_.empty()) return;
    GetOutputStream() << fmt::format("\n{:{}} {:>9} {:>9} {:>9} {:>9}\n",
                                     "Dispatch cache, each iteration", name_field_width_, "hits",
                                     "misses", "bypasses", "hit rate")
                      << rows_;
  }

 private:
  void add_row(const std::string& name, const benchmark::UserCounters& counters) {
    const double hits = counters.at("hits");
    const double misses = counters.at("misses");
    const double bypasses = counters.at("bypasses");
    if (hits + misses + bypasses == 0) return;
    name_field_width_ = std::max<size_t>(name_field_width_, 30);
    rows_ += fmt::format("{:{}} {:9.0f} {:9.0f} {:9.0f} {:8.1f}%\n", name, name_field_width_, hits,
                         misses, bypasses, 100 * hits / (hits + misses + bypasses));
    constexpr std::string_view prefix = "bypasses: ";
    for (const auto& [counter, count] : counters) {
      if (!counter.starts_with(prefix)) continue;
      rows_ += fmt::format("  {:{}} {:9.0f}\n", counter.substr(prefix.size()),
                           name_field_width_ + 18, count.value);
    }
  }

  std::string rows_;
};

bool is_for_console(std::span<char* const> arguments) {
  const char* format = std::getenv("BENCHMARK_FORMAT");
  std::string_view chosen = format != nullptr ? format : "console";
  constexpr std::string_view flag = "--benchmark_format=";
  for (const std::string_view argument : arguments) {
    if (argument.starts_with(flag)) chosen = argument.substr(flag.size());
  }
  return chosen == "console";
}

}  // namespace

int main(int argc, char** argv) {
  using namespace refold::bench;
  // A flag of the user's comes later, and so overrides this one.
  std::string brief = "--benchmark_min_time=0.1";
  std::vector<char*> arguments{argv[0], brief.data()};
  arguments.insert(arguments.end(), argv + 1, argv + argc++);
  argv = arguments.data();
  const bool has_table = is_for_console(arguments);
  benchmark::Initialize(&argc, argv, print_help);
  try {
    for (int at = 1; at < argc; ++at) {
      // A file that cannot be read is found out before anything is timed.
      refold::Context context;
      refold::FakeMode mode(context);
      refold::load_program(argv[at], mode);
      register_file(argv[at]);
    }
    if (argc == 1) {
      register_calls();
      register_guards();
      register_model("transformer80.static",
                     [](refold::FakeMode& mode) { return transformer(mode, 80, false); });
      register_model("transformer80.symbolic",
                     [](refold::FakeMode& mode) { return transformer(mode, 80, true); });
      register_scaling();
    }
    TableReporter table;
    benchmark::RunSpecifiedBenchmarks(has_table ? &table : nullptr);
  } catch (const refold::Error& error) {
    std::cerr << "refold_bench: " << error.what() << '\n';
    return 2;
  }
  benchmark::Shutdown();
}
