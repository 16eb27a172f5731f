// Traces eight layers as marked regions, and prints the program, which has one body.
#include <iostream>

#include "refold/graph/text_form.h"
#include "refold/graph/tracer.h"

int main() {
  refold::Context context;
  refold::FakeMode mode(context);
  const refold::SymInt batch = mode.shapes().create_symbol("batch", {.hint = 8, .min = 2});

  refold::Tracer trace(mode);
  refold::Value h = trace.input("x", {batch, 512}, refold::DType::float32);
  for (int layer = 0; layer < 8; ++layer) {
    const auto w = trace.input("w" + std::to_string(layer), {512, 512}, refold::DType::float32);
    h = trace.region("mlp", {h, w}, [](refold::Tracer& t, auto in) {
      return t.call("aten.relu", {t.call("aten.linear", {in[0], in[1]})});
    });
  }
  std::cout << refold::print_program(trace.finish({h}));  // One body, called eight times.
}
