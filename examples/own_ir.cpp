// Folds an IR that has nothing to do with ATen: a chain of audio filters.
#include <iostream>
#include <string>
#include <vector>

#include "refold/graph/builder.h"

namespace {

struct Filter {
  std::string kind;
  /// Earlier filters; -1 is the microphone.
  std::vector<int> inputs;
  double setting = 0;
};

std::vector<Filter> four_echoes() {
  std::vector<Filter> chain;
  for (const double gain : {0.5, 0.5, 0.9, 0.5}) {
    const int dry = static_cast<int>(chain.size()) - 1;
    chain.insert(chain.end(), {{"delay", {dry}, 0.02},
                               {"low_pass", {dry + 1}, 4000},
                               {"high_pass", {dry + 2}, 80},
                               {"compress", {dry + 3}, 3},
                               {"clip", {dry + 4}, 1},
                               {"mix", {dry, dry + 5}},
                               {"gain", {dry + 6}, gain}});
  }
  return chain;
}

}  // namespace

int main() {
  const std::vector<Filter> chain = four_echoes();
  refold::Context context;
  refold::FakeMode mode(context);
  const refold::DType sample = refold::register_dtype("pcm24", refold::DTypeCategory::integer, 3);

  refold::GraphBuilder builder(mode);
  std::vector<refold::ValueId> signals{
      builder.add_input({mode.tensor({2, 1024}, sample), 1000, "microphone"})};
  for (size_t at = 0; at < chain.size(); ++at) {
    std::vector<refold::Operand> operands{builder.constant(chain[at].setting)};
    for (const int input : chain[at].inputs) operands.emplace_back(signals[input + 1]);
    const refold::GraphBuilder::NewValue result{mode.tensor({2, 1024}, sample), at};
    const std::string name = "filter_" + std::to_string(at);
    signals.push_back(builder.add_node({.op = chain[at].kind,
                                        .operands = operands,
                                        .results = {&result, 1},
                                        .tag = at,
                                        .name = name})[0]);
  }
  builder.add_output(signals.back());

  const refold::Regions regions = builder.find_regions();
  for (const std::vector<refold::RegionCall>& calls : regions.calls) {
    for (const refold::RegionCall& call : calls) {
      std::cout << "filters " << call.nodes.front() << " to " << call.nodes.back()
                << " are one call\n";
    }
  }
  for (const refold::NearMiss& miss : regions.analysis.mismatches)
    std::cout << to_string(miss.mismatch) << '\n';
}
