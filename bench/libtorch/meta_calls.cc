// The calls of everyday_calls.h on libtorch's meta tensors. `speed.py --libtorch` builds and runs
// it.
#include <ATen/ATen.h>

#include <algorithm>
#include <chrono>
#include <iostream>

namespace {

// Prints the nanoseconds of the best of several batches.
template <class Call>
void time_call(const char* name, const Call& call) {
  constexpr int batch = 20'000;
  double best = 1e9;
  for (int round = 0; round < 10; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int at = 0; at < batch; ++at) call();
    const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, taken.count() / batch);
  }
  std::cout << name << ' ' << best << '\n';
}

}  // namespace

int main() {
  const c10::InferenceMode fastest;
  const at::Tensor x = at::empty({32, 64}, at::kMeta);
  const at::Tensor y = at::empty({32, 64}, at::kMeta);
  const at::Tensor weight = at::empty({64, 64}, at::kMeta);
  const at::Tensor bias = at::empty({64}, at::kMeta);
  time_call("add", [&] { return at::add(x, y); });
  time_call("mul", [&] { return at::mul(x, y); });
  time_call("view", [&] { return x.view({32, 8, 8}); });
  time_call("transpose", [&] { return at::transpose(x, 0, 1); });
  time_call("mm", [&] { return at::mm(x, weight); });
  time_call("linear", [&] { return at::linear(x, weight, bias); });
  time_call("mean", [&] { return at::mean(x, {-1}, true); });
  time_call("softmax", [&] { return at::softmax(x, -1); });
}
