// Size expressions. One that parses must print as text that has the same value.
#include <array>

#include "exercise.h"
#include "refold/core/context.h"
#include "refold/core/shape_env.h"
#include "refold/logging/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace refold;
  Context context;
  ShapeEnv shapes(context);
  const std::array<SymInt, 3> symbols = {
      shapes.create_symbol("s0", {.hint = 6, .min = 2}),
      shapes.create_symbol("s1", {.hint = 7, .min = 1, .max = 64}),
      shapes.create_symbol("s2", {.min = -9})};
  const auto resolve = [&](std::string_view name) {
    return Argument(symbols.at(static_cast<uint8_t>(name.back()) % 3));
  };
  try {
    const Argument value = parse_expression(as_text(data, size), shapes, resolve);
    if (value.kind() != ArgumentKind::sym_int) return 0;
    const Argument again = parse_expression(shapes.to_string(value.expr()), shapes, resolve);
    constexpr std::array<int64_t, 3> point = {6, 7, -3};
    const auto before = shapes.evaluate(value.expr(), point);
    const auto after =
        again.is_symbolic_scalar() ? shapes.evaluate(again.expr(), point) : again.integer();
    REFOLD_CHECK(!before || !after || before == after);
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
