// A small front end. It registers an operator, traces a model with source lines, and compiles it
// through the compile cache for three batch sizes.
//
// With `--trouble`, it also shows a restart, a failure and a backward graph, for a trace to hold.
#include <array>
#include <iostream>
#include <string>

#include "refold/cache/compiled_function.h"
#include "refold/core/registry.h"
#include "refold/graph/fold.h"
#include "refold/graph/tracer.h"
#include "refold/logging/channel.h"

namespace {

using refold::Value;
/// Stands for machine code: it says how many nodes had to be compiled.
using Model = refold::CompiledFunction<uint64_t()>;

refold::Tensor gate(refold::RuleContext& rule, const refold::Tensor& x) {
  rule.require(mod(x.size(-1), 2) == 0, "the last size of {} must be even", x);
  refold::Sizes sizes = x.sizes;
  sizes.back() = floor_div(sizes.back(), 2);
  return rule.contiguous(sizes, x.dtype);
}

Value layer(refold::Tracer& trace, const Value& x, const Value& weight, double scale) {
  const refold::LocationScope line(trace.mode(), {.source = "model.toy:3"});
  const Value gated = trace.call("toy.gate", {trace.call("aten.linear", {x, weight})});
  const refold::LocationScope next_line(trace.mode(), {.source = "model.toy:4"});
  return trace.call("aten.add", {x, trace.call("aten.mul", {gated, scale})});
}

Model::Artifact compile_model(refold::CompileRequest& request) {
  refold::Tracer trace(request.mode());
  Value h = trace.input("x", request.inputs()[0]);
  for (const int number : {0, 1, 2, 3}) {
    const std::string module = "layers." + std::to_string(number);
    const refold::LocationScope in_module(request.mode(), {.module = module});
    const Value weight = trace.input(module + ".weight", {32, 16}, refold::DType::float32);
    h = trace.region("layer", {h, weight}, [&](refold::Tracer& t, auto in) {
      return layer(t, in[0], in[1], number == 2 ? 0.25 : 0.5);
    });
  }
  const uint64_t nodes = refold::analyze(trace.finish({h})).nodes_left;
  std::cout << "compiled " << to_string(request.id()) << '\n';
  return [nodes] { return nodes; };
}

uint64_t run(Model& model, int64_t batch, int64_t width = 16) {
  const std::array<refold::SymInt, 2> sizes{batch, width};
  const std::array<refold::SymInt, 2> strides{width, 1};
  const refold::CallInput x =
      refold::CallInput::tensor("x", {.sizes = sizes, .strides = strides}, /*storage=*/1);
  return model.call({.inputs = {&x, 1}});
}

void show_trouble(refold::Context& context, Model& model) {
  try {
    run(model, 4, 10);
  } catch (const refold::ShapeError& error) {
    std::cout << "failed: " << error.what() << '\n';
  }
  refold::CompileId forward;
  Model hesitant(context, refold::Function({"hesitant", "model.toy", 9}), {},
                 [&](refold::CompileRequest& request) {
                   if (request.id().attempt == 0)
                     request.restart("the first plan needs too much memory");
                   forward = request.id();
                   return compile_model(request);
                 });
  run(hesitant, 4);
  refold::CompileScope::backward(forward).run(
      [] { refold::metrics::set("graph_op_count", int64_t{7}); });
  const refold::CompiledAutogradScope autograd(3);
  Model gradient(context, refold::Function({"gradient", "model.toy", 12}), {}, compile_model);
  run(gradient, 4);
}

}  // namespace

int main(int argc, char** argv) {
  refold::register_operator("toy::gate(Tensor x) -> Tensor", gate);
  int step = 0;
  const refold::Registration hook =
      refold::add_user_context_hook([&] { return "step " + std::to_string(step); });

  refold::Context context;
  Model model(context, refold::Function({"model", "model.toy", 1}), /*uncompiled=*/{},
              compile_model);
  for (const int64_t batch : {4, 8, 16}) {
    refold::set_logs(step++ == 0 ? "hierarchical_compile" : "recompiles");
    const uint64_t nodes = run(model, batch);
    std::cout << "batch " << batch << " runs " << nodes << " compiled nodes\n";
  }
  if (argc > 1 && std::string(argv[1]) == "--trouble") show_trouble(context, model);
}
