// Makes each everyday call N times, for count_instructions.py: refold_hit_loop static|symbolic N.
#include "everyday_calls.h"

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  refold::bench::EverydayCalls everyday(std::string(argv[1]) == "symbolic");
  const uint64_t rounds = std::stoull(argv[2]);
  for (uint64_t round = 0; round < rounds; ++round) {
    for (const auto& call : everyday.calls) everyday.mode.call(call.op, call.arguments);
  }
  return everyday.mode.cache().stats().hits == (rounds - 1) * everyday.calls.size() ? 0 : 1;
}
