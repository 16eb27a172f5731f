// The text form: what it parses to, that printing gives it back, and how it refuses bad text.
#include "refold/graph/text_form.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "refold/logging/error.h"

namespace refold {
namespace {

using testing::HasSubstr;

std::string reprinted(std::string_view text, const PrintOptions& options = {}) {
  Context context;
  FakeMode mode(context);
  return print_program(parse_program(text, mode), options);
}

// The lines after the header, for a program that is written just as it prints.
void expect_round_trip(const std::string& lines) {
  EXPECT_EQ(reprinted(lines), "refold 2\n" + lines);
}

template <class Refusal = FormatError>
std::string text_refusal(std::string_view text) {
  try {
    return "accepted: " + reprinted(text);
  } catch (const Refusal& error) {
    return error.what();
  }
}

TEST(TextForm, FillsDefaultsAndResolvesKeywords) {
  Context context;
  FakeMode mode(context);
  const Program program =
      parse_program("input x: float32[8]; y = aten.clamp(x, max=0.5); return y", mode);
  const Graph& graph = program.root();
  ASSERT_EQ(graph.nodes().size(), 1);
  const Node& node = graph.nodes()[0];
  EXPECT_EQ(node.op, get_operator("aten.clamp"));
  EXPECT_THAT(graph.operands(node), testing::ElementsAre(Operand(graph.inputs()[0]), Operand(),
                                                         Operand(context.intern(Argument(0.5)))));
  EXPECT_THAT(graph.outputs(), testing::ElementsAre(Operand(node.result())));
}

TEST(TextForm, AnAnnotationIsNoLocationAndNeedsVersionTwo) {
  const std::string text = R"(refold 2

input x: float32[2]
y = aten.relu(x) annotation "custom={\"stage\": 1}"
return y
)";
  EXPECT_EQ(reprinted(text, {.locations = false}), text);
}

TEST(TextForm, PrintsOneSpellingOfWhatHasSeveral) {
  EXPECT_EQ(reprinted("\xef\xbb\xbf# A comment.\r\n"
                      "input input: float32[2,3] strides [3,1] on cpu\r\n"
                      "name = relu(input) # Another.\r\n"
                      "y = torch.ops.aten.add.Tensor(other=name,\r\n self=input, alpha=1,)\r\n"
                      "return y"),
            R"(refold 2

input input: float32[2, 3]
name = aten.relu(input)
y = aten.add.Tensor(input, name)
return y
)");
}

TEST(TextForm, KeepsSymbolsAndInputMetadata) {
  expect_round_trip(R"(symbol s0(hint=8, min=2, max=64)
symbol rows

input x: float32[2*s0, 4] strides [1, 2*s0] offset (s0) on cuda:1 grad
input y: complex64[rows] conj neg inference aliases x
input z: int64[3, 0, 2] on device("xpu:0") sparse_coo
input n: (s0)
input %0: 3
v = aten.view(x, [n, (2*s0), -1])
return v, None, 1.5
)");
}

TEST(TextForm, KeepsConstantsByTypeAndBits) {
  expect_round_trip(R"(
my.op(1, 1.0, True, 0.0, -0.0, 1e-05, 1e+300, 5e-324, -9223372036854775808)
my.op(inf, -inf, nan, nan(0xfff8000000000000), nan(0x7ff0000000000001), complex(-0.0, nan))
my.op("a\"b\\c\nd\x1b", "é", bytes("\x00\xff"), "", [], [[1], [2.0, None]])
my.op(bfloat16, strided, channels_last, meta, cuda:0)
return
)");
}

TEST(TextForm, KeepsBodiesAndTheirNames) {
  expect_round_trip(R"(
graph inner(a) {
  b = aten.relu(a)
  return b, a
}

graph body(a, _) name "odd name" {
  b, _ = higher_order.invoke_subgraph(@inner, a)
  return b
}

name "main"
input p: bool[]
input x: float32[2]
y = higher_order.cond(p, @body, @body, [x, 1])
return y
)");
}

TEST(TextForm, NumbersBodiesThatShareAName) {
  EXPECT_THAT(reprinted("graph a() name 'f' {}; graph b() name 'f' {}\n"
                        "invoke_subgraph(@a); invoke_subgraph(@b)"),
              testing::AllOf(HasSubstr("graph f() {"), HasSubstr("graph f_1() name \"f\" {")));
}

TEST(TextForm, KeepsSettingsLabelsAndLocations) {
  const std::string text = R"text(settings(default_dtype=float64, autocast_cpu=bfloat16)
stack 0 "File \"m.py\", line 3\n  f(x)"

input %"float32": float32[2]
%0 = aten.relu(%"float32") with(grad_enabled=False, autocast_cpu=None) name "first"
%"a\x1b[2Jb" = aten.relu(%0) with() at "m.py:3" module "layers.0" stack 0
return %"a\x1b[2Jb"
)text";
  expect_round_trip(text);
  EXPECT_THAT(reprinted(text, {.stacks = false}), HasSubstr("module \"layers.0\"\n"));
  EXPECT_THAT(reprinted(text, {.locations = false}), HasSubstr("with()\n"));
}

TEST(TextForm, KeepsUnknownOperatorsAndRecordedResults) {
  expect_round_trip(R"(symbol u0(max=9)
symbol zuf0: float
pure my.gemm

input x: float32[2]
y: float32[u0], n: (u0), f: (zuf0) = my.gemm(x, alpha=2, "odd key"=[x, None], 3)
"#ext:op"(y)
"aten.relu"(x, x)
return y
)");
}

TEST(TextForm, SharesSymbolsThatAreDeclaredAlike) {
  Context context;
  FakeMode mode(context);
  parse_program("symbol n(hint=4); input x: float32[n]", mode);
  parse_program("symbol n(hint=4); input y: float32[n]", mode);
  EXPECT_THROW(parse_program("symbol m(hint=2); symbol n(hint=5)", mode), FormatError);
  EXPECT_EQ(mode.shapes().symbols().size(), 1);
}

TEST(TextForm, SaysWhereAndWhyTextIsWrong) {
  const std::string x = "input x: float32[2]\n";
  const std::pair<std::string, std::string> cases[] = {
      {"input\xc2\xa0x: bool[]", "a character outside ASCII"},
      {"refold 99", "<text>:1: version 99 of the text form is too new"},
      {x + "y = aten.relu(y)", "<text>:2: 'y' is not defined above its use"},
      {x + "x = aten.relu(x)", "<text>:2: 'x' is defined twice"},
      {x + "y = aten.relu()", "<text>:2: aten.relu"},
      {x + "y = aten.relu(x, x)", "<text>:2: aten.relu"},
      {x + "y = aten.clamp(x, low=1)", "low"},
      {x + "y = aten.clamp(min=1, x)", "an argument without a name follows 'min'"},
      {x + "y = my.op(a=1, a=2)", "the argument 'a' is given twice"},
      {x + "y = aten.relu(x", "expected ')', found the end of the text"},
      {x + "y = aten.relu(x) x", "found 'x'"},
      {x + "y = invoke_subgraph(@f, x)", "the graph 'f' is not defined above its use"},
      {x + "return x\nreturn x", "<text>:3: a statement follows the graph's return"},
      {"graph f(a) {\n return a", "expected '}'"},
      {"input x", "expected ':' and the input's type"},
      {"input cpu: float32[]", "cpu is a constant"},
      {"input x: float32[n]", "the symbol 'n' is not declared"},
      {"input x: float32[-1]", "negative"},
      {"input x: float32[4294967296, 4294967296]", "overflow"},
      {"input x: float32[1.5]", "must be an integer"},
      {"input x: float32[2] strides []", "1 sizes but 0 strides"},
      {"input n: 1; input x: float32[] aliases n", "must both have tensor types"},
      {"my.op(99999999999999999999)", "not a number that fits in 64 bits"},
      {"my.op(nan(0x1))", "not the bits of a NaN"},
      {"my.op('abc)", "no closing quote"},
      {"my.op('\\q')", "a backslash must start"},
      {"settings(fast=True)", "'fast' is not a setting"},
      {"\x1b[2J", "found '\\x1b'"},
  };
  for (const auto& [text, message] : cases) EXPECT_THAT(text_refusal(text), HasSubstr(message));
}

TEST(TextForm, NamesTheLimitThatIsPassed) {
  EXPECT_THAT(text_refusal<LimitError>("my.op(" + std::string(100000, '[')),
              HasSubstr("max_list_nesting"));

  std::string sizes;
  for (size_t dim = 0; dim <= Context::max_rank; ++dim) sizes += "1,";
  EXPECT_THAT(text_refusal<LimitError>("input x: bool[" + sizes + "]"), HasSubstr("max_rank"));

  std::string chain = "graph g0() {}\n";
  for (size_t depth = 0; depth <= Program::max_nesting; ++depth) {
    chain += "graph g" + std::to_string(depth + 1) + "() { invoke_subgraph(@g" +
             std::to_string(depth) + ") }\n";
  }
  EXPECT_THAT(text_refusal<LimitError>(chain), HasSubstr("64"));
}

TEST(TextForm, ALineMayEndInAnyWay) {
  for (const std::string end : {"\n", "\r\n", "\r"}) {
    const std::string start = fmt::format("# a comment{0}input x: int8[2,{0}3]{0}", end);
    EXPECT_EQ(reprinted(fmt::format("{}return x # another{}", start, end)),
              "refold 2\n\ninput x: int8[2, 3]\nreturn x\n");
    EXPECT_THAT(text_refusal(start + "return y"), HasSubstr("<text>:4:"));
  }
}

}  // namespace
}  // namespace refold
