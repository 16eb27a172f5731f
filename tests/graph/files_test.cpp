// Exports: what the reader makes of their expressions, and programs that only the API can build.
#include "refold/graph/files.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <map>
#include <random>

#include "refold/graph/compare.h"
#include "refold/graph/fold.h"
#include "refold/graph/text_form.h"

namespace refold {
namespace {

// Moves the first `x * 0.25` of the root into a body, which gets the number as a tensor.
Program with_a_lifted_number(Program program) {
  Context& context = program.context();
  const Graph& old = program.root();
  Graph root;
  for (const ValueId input : old.inputs())
    root.record(root.add_input(old.label(input)), *old.recorded(input));
  std::optional<ValueId> number;
  const auto moved = [&](std::span<const Operand> operands) {
    std::vector<Operand> all(operands.begin(), operands.end());
    for (Operand& operand : all) {
      if (number && operand.is_value() && operand.value() >= *number)
        operand = ValueId{index(operand.value()) + 1};
    }
    return all;
  };
  for (uint32_t at = 0; at < old.nodes().size(); ++at) {
    const Node& node = old.nodes()[at];
    const std::vector<Operand> operands = moved(old.operands(node));
    if (number || node.op != get_operator("aten.mul.Tensor") ||
        operands[1] != Operand(context.intern(0.25))) {
      root.add_node({.op = node.op, .operands = operands, .label = old.label(NodeId{at})});
    } else {
      Graph body;
      const std::vector<Operand> inputs{body.add_input(old.label(operands[0].value())),
                                        body.add_input({"factor"})};
      body.add_node({.op = node.op, .operands = inputs, .label = old.label(NodeId{at})});
      body.set_outputs({body.add_result(old.label(node.result()))});
      const std::vector<Operand> lifted{operands[1], context.intern(DType::float64), Operand(),
                                        context.intern(Device()), Operand()};
      root.add_node({.op = get_operator("aten.scalar_tensor"), .operands = lifted});
      number = root.add_result({"number"});
      const std::vector<Operand> call{program.add_graph(std::move(body)), operands[0], *number};
      root.add_node({.op = get_operator("higher_order.invoke_subgraph"), .operands = call});
    }
    for (uint32_t result = 0; result < node.result_count; ++result)
      root.add_result(old.label(node.result(result)));
  }
  root.set_outputs(moved(old.outputs()));
  program.set_root(program.add_graph(std::move(root)));
  return program;
}

TEST(Files, WritesANumberThatBecameAnOperand) {
  Context context;
  FakeMode mode(context);
  const Program lifted = with_a_lifted_number(load_program("../examples/demo.pt2", mode));
  for (const auto& [name, program] :
       {std::pair{"lifted.pt2", lifted}, {"lifted_flat.pt2", inline_calls(lifted)}}) {
    const std::string path = testing::TempDir() + name;
    save_program(program, path);
    FakeMode other(context);
    const Program again = load_program(path, other);
    EXPECT_FALSE(first_mismatch(program, again));
    EXPECT_THAT(print_program(again),
                testing::HasSubstr("number = aten.scalar_tensor(0.25, dtype=float64, device=cpu)"));
    EXPECT_TRUE(propagate(again).failures.empty());
  }
}

// An escape in a key on the way to the nodes makes the reader parse the text whole.
TEST(Files, ReadsDamagedJsonInPiecesAsItDoesWhole) {
  std::string intact;
  std::getline(std::ifstream("../fuzz/corpus/graph_json/small_export"), intact, '\0');
  const auto outcome = [](const std::string& text) -> std::string {
    Context context;
    FakeMode mode(context);
    try {
      return print_program(read_program(text, mode));
    } catch (const FormatError&) {
      return "refused";
    }
  };
  ASSERT_NE(outcome(intact), "refused");
  constexpr std::string_view marks = R"({}[]:,"\ 0x)";
  std::mt19937 random(15);
  int accepted = 0;
  for (int round = 0; round < 600; ++round) {
    std::string text = intact;
    const size_t at = 1 + random() % (text.size() - 1);
    const size_t removed = random() % 2;
    const size_t added = random() % 2;
    text.replace(at, removed, added, marks[random() % marks.size()]);
    const std::string in_pieces = outcome(text);
    ASSERT_EQ(in_pieces, outcome(R"({"\u0061": 0,)" + text.substr(1))) << text;
    accepted += in_pieces != "refused" ? 1 : 0;
  }
  EXPECT_THAT(accepted, testing::AllOf(testing::Gt(100), testing::Lt(500)));
}

TEST(Files, ReadsEachOfPyTorchsSympyFunctions) {
  const std::map<std::string, int64_t> at_seven = {
      {"FloorDiv(s, 2) + CleanDiv(2*s, 2) + CeilDiv(s, 2)", 14},
      {"ModularIndexing(s, 2, 2) + PythonMod(-s, 4) + Mod(s, 4)", 5},
      {"Where(ITE(s > 3, s > 9, true), 1, 2) + Identity(s)", 9},
      {"CeilToInt(IntTrueDiv(s, 2)) + FloorToInt(FloatTrueDiv(ToFloat(s), 2.0))", 7},
      {"LShift(s, 2) + RShift(s, 1) + PowByNatural(2, s)", 159},
      {"TruncToInt(TruncToFloat(FloatPow(ToFloat(s), 1.5))) + RoundToInt(s / 2)", 22},
      {"RoundToInt(100 * RoundDecimal(s / 3, Integer(1)))", 230},
      {"RoundToInt(100 * RoundDecimal((s + 2668) / 1000, 2))", 267},
      {"RoundToInt(RoundDecimal(ToFloat(s + 18), -1))", 20},
      {"IsNonOverlappingAndDenseIndicator(s, 2)", 0},
      {"IsNonOverlappingAndDenseIndicator(3, 1, s, 1, 5, 3)", 1},
      {"IsNonOverlappingAndDenseIndicator(s, 3, 1, 7)", 1},
      {"IsNonOverlappingAndDenseIndicator(s, 3, 1, 8)", 0},
      {"IsNonOverlappingAndDenseIndicator(s, 3, s - 6, 1)", 0}};
  Context context;
  ShapeEnv shapes(context);
  const SymInt symbol = shapes.create_symbol("s", {.hint = 7, .min = 2});
  const auto parsed = [&](const std::string& text) {
    return parse_expression(text, shapes, [&](std::string_view) { return Argument(symbol); });
  };
  for (const auto& [text, value] : at_seven) {
    EXPECT_EQ(shapes.hint(shapes.size(parsed(text).sym_int())), value) << text;
    const std::string printed = to_string(parsed(text), shapes);
    EXPECT_EQ(shapes.hint(shapes.size(parsed(printed).sym_int())), value) << printed;
  }
}

}  // namespace
}  // namespace refold
