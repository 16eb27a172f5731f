// Mistakes that are easy to make in a front end. Each is harmless, or an error that says what to
// do.
#include "graph/text_program.h"
#include "refold/refold.h"

namespace refold {
namespace {

class Misuse : public ::testing::Test {
 protected:
  Context context;
  FakeMode mode{context};
};

TEST_F(Misuse, ACopiedResultOutlastsLaterCalls) {
  // Few results are kept in the copy itself, and many on the heap.
  for (const int64_t rows : {2, 9}) {
    const FakeTensor x = mode.tensor({rows, 3}, DType::float32);
    const CallResult pieces = mode.call("aten.unbind.int", {x});
    const std::vector<Argument> expected(pieces.values.begin(), pieces.values.end());
    CallResult written;
    written = mode.call("aten.relu_", {x});
    mode.call("aten.unbind.int", {mode.tensor({rows}, DType::int64)});
    mode.call("aten.relu_", {mode.tensor({1}, DType::float32)});
    EXPECT_TRUE(std::ranges::equal(pieces.values, expected));
    EXPECT_THAT(written.written, ElementsAre(x.storage));
  }
}

TEST_F(Misuse, ALocationKeepsItsText) {
  std::string text = "a_module_path_too_long_for_a_short_string";
  const LocationScope outer(mode, {.module = text});
  text.assign(text.size(), '?');
  const LocationScope inner(mode, {.source = "model.py:" + std::to_string(41)});
  EXPECT_EQ(mode.location().module, "a_module_path_too_long_for_a_short_string");
  EXPECT_EQ(mode.location().source, "model.py:41");
}

TEST_F(Misuse, WhatOutlivesItsModeThrows) {
  auto brief = std::make_unique<FakeMode>(context);
  const Program program = parse_program("input x: float32[2]; y = aten.relu(x); return y", *brief);
  Tracer trace(*brief);
  const Value x = trace.input("x", {2}, DType::float32);
  GraphBuilder builder(*brief);
  const Argument tensor = brief->tensor({2}, DType::float32);
  brief.reset();
  const std::vector<std::function<void()>> uses = {
      [&] { program.root(); },
      [&] { print_program(program); },
      [&] { propagate(program); },
      [&] { analyze(program); },
      [&] { fold(program); },
      [&] { inline_calls(program); },
      [&] { verify(program); },
      [&] { first_mismatch(program, program); },
      [&] { constraint_violations(program); },
      [&] { trace.input("y", {2}, DType::float32); },
      [&] { trace.call("aten.relu", {x}); },
      [&] { trace.region("f", {x}, [](Tracer&, auto in) { return in[0]; }); },
      [&] { trace.finish({x}); },
      [&] { builder.add_input({.value = tensor}); },
      [&] { builder.add_node({.op = "f"}); },
      [&] { builder.find_regions(); },
  };
  for (const auto& use : uses) {
    EXPECT_THAT(use, ::testing::ThrowsMessage<UsageError>(HasSubstr("has been destroyed")))
        << "use " << &use - uses.data();
  }
}

TEST_F(Misuse, AContextThatEndsBeforeItsModeWarns) {
  const CapturedLogs logs;
  auto brief = std::make_unique<Context>();
  // The mode cannot be destroyed after its context, so it is kept for good.
  [[maybe_unused]] static FakeMode* volatile orphan = nullptr;
  orphan = new FakeMode(*brief);
  brief.reset();
  EXPECT_THAT(logs.lines, ElementsAre(HasSubstr("declare the Context first")));
}

TEST_F(Misuse, ASymbolThatOnlyAnotherModeHasIsRefused) {
  FakeMode other(context);
  const SymInt n = other.shapes().create_symbol("n", {.hint = 4});
  EXPECT_THAT(error_of<UsageError>([&] { mode.tensor({n, 3}, DType::float32); }),
              HasSubstr("only in the mode that made it"));
}

TEST_F(Misuse, APureLineHoldsForItsOwnProgramAlone) {
  const std::string call = "input x: float32[2]; y: float32[2] = mylib.f(x); ";
  const auto effects = [](const Program& program) { return program.root().nodes()[0].op->effects; };
  const Program before = parse_program(call + "return y", mode);
  EXPECT_EQ(effects(parse_program("pure mylib.f; " + call + "return y", mode)), Effects::none);
  EXPECT_EQ(
      effects(parse_program("symbol n(hint=2); " + call + "pure \"mylib::f\"; return y", mode)),
      Effects::none);
  EXPECT_EQ(effects(before), Effects::unknown);
  EXPECT_EQ(effects(parse_program(call + "return y", mode)), Effects::unknown);
}

TEST_F(Misuse, ASizeThatARuleHandsBackKeepsItsOrigin) {
  static const OpId op =
      register_operator("misuse::same(SymInt n) -> SymInt", [](RuleContext&, Size n) { return n; });
  const SymInt n = mode.shapes().create_symbol("n", {.hint = 4});
  for (const Origin origin : {Origin{7}, Origin{9}})
    EXPECT_EQ(mode.call(op, {n.with_origin(origin)}).values[0].origin(), origin);
  EXPECT_EQ(mode.cache().stats().hits, 1);
}

// A user's -Wextra has this warning, which our own builds turn off.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wmissing-field-initializers"
[[maybe_unused]] void each_option_may_be_left_out() {
  [[maybe_unused]] const std::tuple options{Settings{.grad_enabled = false},
                                            Location{.module = "m"},
                                            SymbolSpec{.min = 2},
                                            TensorMeta{.requires_grad = true},
                                            CallInput{.is_static = true},
                                            CallInputs{.settings = {}},
                                            CompileOptions{.full_graph = true},
                                            RecompileReason{.field = "f"},
                                            FoldOptions{.min_nodes = 2},
                                            SaveOptions{.before_commit = nullptr},
                                            GraphBuilder::NewValue{.tag = 1},
                                            GraphBuilder::NewNode{.tag = 1},
                                            Graph::NewNode{.op = nullptr},
                                            Label{.tag = 1}};
}
#pragma GCC diagnostic pop

}  // namespace
}  // namespace refold
