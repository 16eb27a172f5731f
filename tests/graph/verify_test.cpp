// The verifier, on graphs that are built by hand and on calls that do not fit their bodies.
#include "refold/graph/verify.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "refold/graph/text_form.h"
#include "refold/logging/error.h"

namespace refold {
namespace {

class Verify : public testing::Test {
 protected:
  template <class Run>
  static std::string verdict(const Run& run) {
    try {
      run();
      return "valid";
    } catch (const FormatError& error) {
      return error.what();
    }
  }

  // For a graph with the input x, which is value 0, and one node, whose result is value 1.
  std::string one_node(std::string_view op, const std::vector<Operand>& operands,
                       std::string_view result = "y") {
    Graph graph;
    graph.record(graph.add_input({"x"}), mode.tensor({2}, DType::float32));
    graph.add_node({.op = get_operator(op), .operands = operands});
    graph.add_result({result});
    return of(std::move(graph));
  }

  std::string of(Graph graph) {
    Program program(mode);
    program.set_root(program.add_graph(std::move(graph)));
    return verdict([&] { verify(program); });
  }

  std::string of(const std::string& calls) {
    return verdict([&] {
      parse_program("graph f(a, b) { return a, b }; input x: float32[2]; " + calls, mode, "t");
    });
  }

  Context context;
  FakeMode mode{context};
  const Operand x = ValueId{0};
};

TEST_F(Verify, ChecksDefinitionsAndNames) {
  EXPECT_EQ(one_node("aten.relu", {x}), "valid");
  EXPECT_EQ(one_node("aten.relu", {ValueId{1}}), "node 'y': 'y' is used before it is defined");
  EXPECT_EQ(one_node("aten.relu", {ValueId{7}}), "node 'y': value 7 is used but not defined");
  EXPECT_EQ(one_node("aten.relu", {x}, "x"), "two values are named 'x'");
}

TEST_F(Verify, ChecksArguments) {
  EXPECT_EQ(one_node("aten.relu", {x, x}), "node 'y': aten.relu takes 1 arguments, but has 2");
  EXPECT_EQ(one_node("aten.relu", {Operand::list(2), x}),
            "node 'y': a list is longer than the operands");
  EXPECT_EQ(one_node("aten.relu", {Operand::list(1), Operand()}),
            "node 'y': a list of constants is not one constant");
  EXPECT_EQ(one_node("aten.relu", {Operand::list(2), Operand::list(1), x}),
            "node 'y': a list of values holds a list");
}

TEST_F(Verify, WantsAnExampleForEachInput) {
  Graph graph;
  graph.add_input({"x"});
  EXPECT_EQ(of(std::move(graph)), "the input 'x' has no example");
}

TEST_F(Verify, ChecksCallsAgainstTheirBodies) {
  EXPECT_EQ(of("y, z = invoke_subgraph(@f, x, x)"), "valid");
  EXPECT_EQ(of("y, z = invoke_subgraph(@f, x)"),
            "t: node 'y': it passes 1 operands, but its body 'f' takes 2");
  EXPECT_EQ(of("y = invoke_subgraph(@f, x, x)"),
            "t: node 'y': it has 1 results, but its body 'f' returns 2");
  EXPECT_EQ(of("y, z = cond(x, @f, x, [x, x])"),
            "t: node 'y': higher_order.cond: the argument false_body must be a graph");
  EXPECT_EQ(of("y, z = cond(x, @f, @f, x)"),
            "t: node 'y': higher_order.cond: the argument operands must be a list");
  EXPECT_EQ(of("graph g(a) { b, c = aten.relu(a) }; invoke_subgraph(@g, x)"),
            "t: graph 'g': node 'b': it has 2 results, but aten.relu returns 1");
}

}  // namespace
}  // namespace refold
