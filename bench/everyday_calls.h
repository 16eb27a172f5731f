// The eight calls that a hit is measured on. libtorch/meta_calls.cc makes the same ones.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "refold/cache/fake_mode.h"

namespace refold::bench {

struct EverydayCalls {
  struct Call {
    std::string name;
    OpId op;
    std::vector<Argument> arguments;
  };

  explicit EverydayCalls(bool is_symbolic) {
    const SymInt rows =
        is_symbolic ? mode.shapes().create_symbol("s0", {.hint = 32, .min = 2}) : 32;
    const FakeTensor x = mode.tensor({rows, 64}, DType::float32);
    const FakeTensor y = mode.tensor({rows, 64}, DType::float32);
    const FakeTensor weight = mode.tensor({64, 64}, DType::float32);
    const FakeTensor bias = mode.tensor({64}, DType::float32);
    shape = {rows, 8, 8};
    calls = {{"add", get_operator("aten.add.Tensor"), {x, y}},
             {"mul", get_operator("aten.mul.Tensor"), {x, y}},
             {"view", get_operator("aten.view"), {x, Argument::list(shape)}},
             {"transpose", get_operator("aten.transpose.int"), {x, 0, 1}},
             {"mm", get_operator("aten.mm"), {x, weight}},
             {"linear", get_operator("aten.linear"), {x, weight, bias}},
             {"mean", get_operator("aten.mean.dim"), {x, Argument::list(last_dim), true}},
             {"softmax", get_operator("aten.softmax.int"), {x, -1}}};
  }

  Context context;
  FakeMode mode{context};
  std::array<Argument, 3> shape;
  std::array<Argument, 1> last_dim{-1};
  std::vector<Call> calls;
};

}  // namespace refold::bench
