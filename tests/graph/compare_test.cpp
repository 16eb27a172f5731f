#include "refold/graph/compare.h"

#include <fmt/format.h>

#include <random>

#include "graph/text_program.h"

namespace refold {
namespace {

std::optional<Mismatch> compare_texts(const std::string& left, const std::string& right) {
  TextProgram first(left);
  FakeMode mode(first.context);
  return first_mismatch(first.program, parse_program(right, mode));
}

std::string told(const std::string& left, const std::string& right,
                 const std::string& start = "input a: float32[2, 2]; input b: float32[2, 2]; ") {
  const std::optional<Mismatch> found = compare_texts(start + left, start + right);
  return !found ? "equal"
                : std::string(to_string(found->kind)) + ": " + found->path + ": " +
                      found->left.value + " | " + found->right.value;
}

TEST(Compare, TellsConstantsApart) {
  EXPECT_EQ(told("y = aten.clamp(a, min=0.5)", "y = aten.clamp(a, max=0.5)"),
            "constant: aten.clamp, argument min: 0.5 | None");
  EXPECT_EQ(told("y = aten.add(a, b)", "y = aten.add(a, b, alpha=2)"),
            "constant: aten.add.Tensor, argument alpha: 1 | 2");
  EXPECT_THAT(told("y = aten.sum.dim_IntList(a, [0])", "y = aten.sum.dim_IntList(a, [0, 1])"),
              HasSubstr("[0] | [0, 1]"));
  EXPECT_THAT(told("y = aten.mul(a, 1)", "y = aten.mul(a, 1.0)"), HasSubstr("1 | 1.0"));
  EXPECT_THAT(told("y = aten.mul(a, 1)", "y = aten.mul(a, True)"), HasSubstr("1 | True"));
  EXPECT_THAT(told("y = aten.mul(a, 0.0)", "y = aten.mul(a, -0.0)"), HasSubstr("0.0 | -0.0"));
  EXPECT_THAT(told("y = aten.gelu(a)", "y = aten.gelu(a, approximate='tanh')"), HasSubstr("tanh"));
  EXPECT_THAT(told("y = aten.to.dtype(a, float16)", "y = aten.to.dtype(a, bfloat16)"),
              HasSubstr("float16 | bfloat16"));
}

TEST(Compare, IgnoresNamesLinesAndSpelling) {
  EXPECT_EQ(told("y = aten.mul(a, nan) at 'a.py:1'; return y",
                 "z = aten.mul.Tensor(self=a, other=nan); return z"),
            "equal");
  EXPECT_EQ(told("y = aten.add(a, b)", "y = aten.add(a, b, alpha=1)"), "equal");
  EXPECT_EQ(
      told("symbol n(hint=2); input x: float32[n]", "symbol m(hint=2); input y: float32[m]", ""),
      "equal");
}

TEST(Compare, NamesTheFieldOfAnInput) {
  const auto of_input = [](const std::string& other) {
    return told("input x: float32[2, 2]", "input x: " + other, "input w: float32[2]; ");
  };
  EXPECT_EQ(of_input("bfloat16[2, 2]"), "metadata: input x, dtype: float32 | bfloat16");
  EXPECT_EQ(of_input("float32[3, 2]"), "metadata: input x, size 0: 2 | 3");
  EXPECT_EQ(of_input("float32[2, 2] strides [1, 2]"), "metadata: input x, stride 0: 2 | 1");
  EXPECT_EQ(of_input("float32[2, 2] grad"), "metadata: input x, requires_grad: False | True");
  EXPECT_EQ(of_input("float32[2, 2] aliases w"),
            "aliasing: input x, storage: its own | shared with w");
}

TEST(Compare, TellsStructureApart) {
  EXPECT_EQ(told("y = aten.sin(a)", "y = aten.cos(a)"), "operator: operator: aten.sin | aten.cos");
  EXPECT_EQ(told("y = aten.sin(a)", "y = aten.sin(a); z = aten.cos(y)"),
            "operator: operator: the end of the region | aten.cos");
  EXPECT_THAT(told("y = aten.mul(a, a)", "y = aten.mul(a, b)"),
              HasSubstr("wiring: aten.mul.Tensor, argument other"));
  EXPECT_THAT(told("y = aten.sin(a); return y", "y = aten.sin(a); return a"),
              HasSubstr("wiring: output 0"));
  EXPECT_EQ(told("y = aten.sin(a)", "y = aten.sin(a) with(grad_enabled=False)"),
            "settings: aten.sin, grad_enabled: True | False");
  EXPECT_EQ(told("graph f(p) { q = aten.mul(p, 2); return q }; y = invoke_subgraph(@f, a)",
                 "graph f(p) { q = aten.mul(p, 3); return q }; y = invoke_subgraph(@f, a)"),
            "constant: y > aten.mul.Tensor, argument other: 2 | 3");
}

TEST(CompareProperty, AnyOneChangedFieldIsFoundAndLocated) {
  // For each node: the operator, both operands, alpha and the settings.
  using Fields = std::vector<std::array<unsigned, 5>>;
  const auto text_of = [](const Fields& nodes) {
    std::string text = "input v0: float32[2]; input v1: float32[2]\n";
    for (size_t at = 0; at < nodes.size(); ++at) {
      const auto [op, first, second, alpha, settings] = nodes[at];
      text += fmt::format("v{} = aten.{}(v{}, v{}, alpha={}){}\n", at + 2,
                          op % 2 == 0 ? "add" : "sub", first % (at + 2), second % (at + 2),
                          std::array{"1", "1.0", "0.0", "-0.0"}[alpha % 4],
                          settings % 2 == 0 ? "" : " with(grad_enabled=False)");
    }
    return text;
  };
  const std::array kinds{MismatchKind::op, MismatchKind::wiring, MismatchKind::wiring,
                         MismatchKind::constant, MismatchKind::settings};
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    Fields nodes(1 + random() % 12);
    for (auto& node : nodes) std::ranges::generate(node, [&] { return random() % 1000; });
    ASSERT_FALSE(compare_texts(text_of(nodes), text_of(nodes)));
    Fields changed = nodes;
    const size_t node = random() % nodes.size();
    const size_t field = random() % kinds.size();
    ++changed[node][field];
    const std::optional<Mismatch> found = compare_texts(text_of(nodes), text_of(changed));
    ASSERT_TRUE(found) << "seed " << seed;
    EXPECT_EQ(found->kind, kinds[field]) << "seed " << seed;
    EXPECT_EQ(found->right.node, "v" + std::to_string(node + 2)) << "seed " << seed;
  }
}

TEST(Labels, RunsAreShortened) {
  EXPECT_EQ(
      summarize_labels({"layers.0", "layers.1", "layers.2", "layers.4", "", "head", "layers.1"}),
      "layers.0-2, 4, head");
  EXPECT_EQ(summarize_labels({"h.0.fc1", "h.1.fc1", "h.1.fc2"}), "h.{0-1}.fc1, h.1.fc2");
}

}  // namespace
}  // namespace refold
