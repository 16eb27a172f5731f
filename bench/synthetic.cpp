// Programs that need no file.
#include "refold/graph/tracer.h"
#include "suite.h"

namespace refold::bench {

Program transformer(FakeMode& mode, int layers, bool is_symbolic) {
  const SymInt batch = is_symbolic ? mode.shapes().create_symbol("s0", {.hint = 4, .min = 2}) : 4;
  const SymInt length =
      is_symbolic ? mode.shapes().create_symbol("s1", {.hint = 32, .min = 2}) : 32;
  Tracer t(mode);
  int weights = 0;
  const auto project = [&](const Value& x, int64_t to, int64_t from) {
    return t.call("aten.linear",
                  {x, t.input("w" + std::to_string(weights++), {to, from}, DType::float32)});
  };
  const auto heads = [&](const Value& x) {
    return t.call("aten.transpose.int",
                  {t.call("aten.view", {project(x, 64, 64), {batch, length, 4, 16}}), 1, 2});
  };
  Value h = t.input("x", {batch, length, 64}, DType::float32);
  for (int layer = 0; layer < layers; ++layer) {
    const Value x = t.call("aten.layer_norm", {h, {64}});
    const Value attended =
        t.call("aten.scaled_dot_product_attention", {heads(x), heads(x), heads(x)});
    const Value merged = t.call(
        "aten.reshape", {t.call("aten.transpose.int", {attended, 1, 2}), {batch, length, 64}});
    h = t.call("aten.add", {h, project(merged, 64, 64)});
    const Value y = t.call("aten.layer_norm", {h, {64}});
    h = t.call("aten.add",
               {h, project(t.call("aten.mul", {t.call("aten.silu", {project(y, 256, 64)}),
                                               project(y, 256, 64)}),
                           64, 256)});
  }
  return t.finish({h});
}

Program chain(FakeMode& mode, Pattern pattern, int64_t nodes) {
  constexpr int64_t layer_length = 50;
  const OpId mul = get_operator("aten.mul.Tensor");
  Graph graph;
  ValueId last = graph.add_input({"x"});
  graph.record(last, mode.tensor({8, 8}, DType::float32));
  ValueId residual = last;
  for (int64_t at = 0; at < nodes; ++at) {
    const int64_t factor = pattern == Pattern::no_repeats ? at
                           : pattern == Pattern::layered  ? at % layer_length
                                                          : 1;
    const bool ends_layer = pattern == Pattern::layered && factor == layer_length - 1;
    const Operand operands[] = {last,
                                ends_layer ? Operand(residual) : mode.context().intern(factor)};
    graph.add_node({mul, operands});
    last = graph.add_result({});
    if (ends_layer) residual = last;
  }
  graph.set_outputs({last});
  Program program(mode);
  program.set_root(program.add_graph(std::move(graph)));
  return program;
}

}  // namespace refold::bench
