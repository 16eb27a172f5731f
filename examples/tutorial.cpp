// The program of docs/front-end.md.
#include <iostream>
#include <string>

#include "refold/refold.h"

using refold::Value;

// Splits the last dimension in two, as a gated unit does.
static refold::Tensor gate_rule(refold::RuleContext& rule, const refold::Tensor& x) {
  rule.require(mod(x.size(-1), 2) == 0, "the last size of {} must be even", x);
  refold::Sizes sizes = x.sizes;
  sizes.back() = floor_div(sizes.back(), 2);
  return rule.contiguous(sizes, x.dtype);
}

static void register_gate() {
  refold::register_operator("toy::gate(Tensor x) -> Tensor", gate_rule);
}

static refold::Program trace_model(refold::FakeMode& mode) {
  const refold::SymInt batch = mode.shapes().create_symbol("batch", {.hint = 8, .min = 2});
  refold::Tracer trace(mode);
  Value h = trace.input("x", {batch, 16}, refold::DType::float32);
  for (int number = 0; number < 4; ++number) {
    const std::string name = std::to_string(number);
    const refold::LocationScope where(mode, {.source = "model.toy:3", .module = "layers." + name});
    const Value weight = trace.input("w" + name, {32, 16}, refold::DType::float32);
    const double scale = number == 2 ? 0.25 : 0.5;
    h = trace.region("layer", {h, weight}, [&](refold::Tracer& t, auto in) {
      const Value gated = t.call("toy.gate", {t.call("aten.linear", {in[0], in[1]})});
      return t.call("aten.add", {in[0], t.call("aten.mul", {gated, scale})});
    });
  }
  return trace.finish({h});
}

static void print_statistics(const refold::CacheStats& stats) {
  std::cout << "all: " << to_string(stats) << '\n';
  for (const refold::OperatorCounts& counts : stats.by_operator)
    std::cout << counts.op << ": " << to_string(counts) << '\n';
}

int main() {
  register_gate();
  refold::set_logs("hierarchical_compile");

  refold::Context context;
  refold::FakeMode mode(context);
  const refold::Program program = trace_model(mode);
  std::cout << refold::print_program(program, {.locations = false});
  print_statistics(mode.cache().stats());
}
