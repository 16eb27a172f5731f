// Hits on two threads, beside two processes, which share nothing but the machine.
//
// Each worker is pinned, since the scheduler may leave two new ones on one core for longer than
// they run. All count their hits in the same few milliseconds.
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "everyday_calls.h"
#include "suite.h"

namespace refold::bench {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds time_to_start(4);
constexpr std::chrono::milliseconds time_to_count(2);

// Only this many, and those that the process may use.
std::vector<int> first_cores(size_t count) {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof(allowed), &allowed);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE && cores.size() < count; ++core) {
    if (CPU_ISSET(core, &allowed)) cores.push_back(core);
  }
  return cores;
}

void count_hits(int core, Clock::time_point start, std::atomic<uint64_t>& total) {
  cpu_set_t only{};
  CPU_SET(core, &only);
  sched_setaffinity(0, sizeof(only), &only);
  EverydayCalls everyday(false);
  const auto call_until = [&](Clock::time_point end) {
    everyday.mode.cache().reset_stats();
    while (Clock::now() < end) {
      for (int round = 0; round < 50; ++round) {
        for (const auto& call : everyday.calls) everyday.mode.call(call.op, call.arguments);
      }
    }
  };
  call_until(start);
  call_until(start + time_to_count);
  total += everyday.mode.cache().stats().hits;
}

// Nanoseconds for a hit, over all the workers.
double time_workers(size_t count, bool are_processes, std::atomic<uint64_t>& total) {
  total = 0;
  const Clock::time_point start = Clock::now() + time_to_start;
  std::vector<std::jthread> threads;
  for (const int core : first_cores(count)) {
    if (!are_processes) {
      threads.emplace_back(count_hits, core, start, std::ref(total));
    } else if (fork() == 0) {
      count_hits(core, start, total);
      _exit(0);
    }
  }
  threads.clear();
  while (wait(nullptr) > 0) continue;
  return std::chrono::duration<double, std::nano>(time_to_count).count() /
         static_cast<double>(std::max<uint64_t>(total, 1));
}

void compare_workers(benchmark::State& state) {
  using Total = std::atomic<uint64_t>;
  void* const shared =
      mmap(nullptr, sizeof(Total), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) return state.SkipWithError("cannot map shared memory");
  Total& total = *new (shared) Total;
  const auto keep_best = [&](const char* name, size_t count, bool are_processes) {
    const double time = time_workers(count, are_processes, total);
    double& best = state.counters.try_emplace(name, time).first->second.value;
    best = std::min(best, time);
  };
  for ([[maybe_unused]] const auto iteration : state) {
    keep_best("one_thread_ns", 1, false);
    keep_best("two_threads_ns", 2, false);
    keep_best("two_processes_ns", 2, true);
  }
  munmap(shared, sizeof(Total));
}

}  // namespace

void register_parallel() {
  add("parallel", compare_workers)->Iterations(20)->Unit(benchmark::kMillisecond);
}

}  // namespace refold::bench
