// refold_bench [FILE...] [Google Benchmark's flags]. With files, only those are timed.
#include <iostream>

#include "refold/graph/files.h"
#include "suite.h"

int main(int argc, char** argv) {
  using namespace refold::bench;
  // A flag of the user's comes later, and so overrides this one.
  std::string brief = "--benchmark_min_time=0.1";
  std::vector<char*> arguments{argv[0], brief.data()};
  arguments.insert(arguments.end(), argv + 1, argv + argc++);
  argv = arguments.data();
  benchmark::Initialize(&argc, argv);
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
    benchmark::RunSpecifiedBenchmarks();
  } catch (const refold::Error& error) {
    std::cerr << "refold_bench: " << error.what() << '\n';
    return 2;
  }
  benchmark::Shutdown();
}
