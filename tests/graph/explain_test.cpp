#include <fmt/format.h>

#include "graph/layers.h"
#include "refold/graph/labels.h"

namespace refold {
namespace {

std::string layer_in(const std::string& module, const std::string& middle) {
  std::string layer;
  for (const char c : layer_with(middle) + ';')
    layer += c == ';' ? " module '" + module + "';" : std::string(1, c);
  return layer;
}

/// A layer for each middle, all of whose nodes are in the module `h.N`.
std::string named_layers(const std::vector<std::string>& middles) {
  std::string text;
  for (size_t at = 0; at < middles.size(); ++at)
    text += repeated(layer_in("h.$", middles[at]), 1, static_cast<int>(at));
  return model_of(text, static_cast<int>(middles.size()));
}

Analysis with_one_odd(const std::string& usual, const std::string& odd, size_t at,
                      const std::string& inputs = "") {
  std::vector<std::string> middles(8, usual);
  middles[at] = odd;
  return analyze(TextProgram(inputs + named_layers(middles)).program);
}

const std::string plain_middle = "m$ = aten.abs(d$)";

TEST(Causes, AnExtraOperatorIsAlignedAway) {
  const Analysis analysis = with_one_odd(plain_middle, "k$ = aten.erf(d$); m$ = aten.abs(k$)", 5);
  ASSERT_EQ(analysis.mismatches.size(), 1);
  const NearMiss& miss = analysis.mismatches[0];
  EXPECT_EQ(miss.summary, "h.5 differs from h.0");
  EXPECT_EQ(miss.mismatch.left.value + ' ' + miss.mismatch.right.value, "nothing aten.erf");
  const auto line = std::ranges::find(miss.lines, true, &ComparedLine::differs);
  EXPECT_EQ(line->left + '|' + line->right, "|k5 = aten.erf(d5)");
  EXPECT_EQ((line + 1)->left, "m0 = aten.abs(d0)");
  EXPECT_EQ(analysis.layers.at(5).node_count, 11);
}

TEST(Causes, ADtypeThatSpreadsToMostLayersIsOneEntryAtItsSource) {
  for (const size_t at : {0, 1}) {
    const Analysis analysis = with_one_odd("m$ = aten.mul(d$, w)", "m$ = aten.mul(d$, wide)", at,
                                           "input w: float32[4]; input wide: float64[4]\n");
    ASSERT_EQ(analysis.mismatches.size(), 1);
    const NearMiss& miss = analysis.mismatches[0];
    EXPECT_THAT(miss.variants[1].copies, ElementsAre(fmt::format("h.{}", at)));
    EXPECT_EQ(miss.mismatch.path, "input wide, dtype");
    EXPECT_EQ(summarize_labels(miss.spreads_to), at == 0 ? "" : "h.2-7");
  }
}

TEST(Causes, TwoConstantsInOneLayerAreOneEntry) {
  const Analysis analysis = with_one_odd("k$ = aten.mul(d$, 2); m$ = aten.add(k$, 1)",
                                         "k$ = aten.mul(d$, 3); m$ = aten.add(k$, 4)", 2);
  ASSERT_EQ(analysis.mismatches.size(), 1);
  EXPECT_EQ(analysis.mismatches[0].others.at(0).right.value, "4");
}

TEST(Causes, AlternatingLayersAreByDesignAndAnOddOneAmongThemIsNot) {
  std::vector<std::string> middles(12);
  for (size_t at = 0; at < middles.size(); ++at)
    middles[at] = fmt::format("m$ = aten.clamp(d$, min={})", at % 2);
  const Analysis even = analyze(TextProgram(named_layers(middles)).program);
  EXPECT_THAT(even.mismatches, IsEmpty());
  EXPECT_EQ(even.designs.at(0).summary, "h.*: 2 kinds of layer take turns");
  middles[7] = "m$ = aten.clamp(d$, min=5)";
  const Analysis odd = analyze(TextProgram(named_layers(middles)).program);
  ASSERT_EQ(odd.mismatches.size(), 1);
  EXPECT_EQ(odd.mismatches[0].summary, "h.7 differs from h.1");
}

TEST(Causes, AStageOfAnotherShapeIsByDesign) {
  std::string text = named_layers(std::vector(8, plain_middle));
  text.replace(text.find("aten.add(h3, x3)"), 16, "aten.cat([h3, x3], 1)");
  const Analysis analysis = analyze(TextProgram(text).program);
  EXPECT_THAT(analysis.mismatches, IsEmpty());
  EXPECT_THAT(analysis.designs.at(0).summary, HasSubstr("2 stages of different shapes"));
}

TEST(Causes, EqualSizesWithOtherSymbolsAreNotToldToChangeShape) {
  const Analysis analysis = with_one_odd("k$ = aten.sum(p); m$ = aten.mul(d$, k$)",
                                         "k$ = aten.sum(q); m$ = aten.mul(d$, k$)", 3,
                                         "symbol a(hint=5, min=2); symbol b(hint=5, min=2); input "
                                         "p: float32[a]; input q: float32[b]\n");
  EXPECT_THAT(analysis.mismatches.at(0).advice, HasSubstr("one Dim"));
}

TEST(Causes, BuffersThatOverlapAreNotToldToBecomeCopies) {
  const Analysis analysis = with_one_odd(
      "k$ = aten.mul(d$, p); m$ = aten.mul(k$, q)", "k$ = aten.mul(d$, p); m$ = aten.mul(k$, r)", 3,
      "input p: float32[4]; input q: float32[4]; input r: float32[4] aliases p\n");
  EXPECT_THAT(analysis.mismatches.at(0).advice, HasSubstr("There is nothing to do"));
}

TEST(Causes, CopiesInOneModuleHaveLabelsOfTheirOwn) {
  std::string layers;
  for (int at = 0; at < 6; ++at)
    layers += repeated(layer_with(fmt::format("m$ = aten.mul(d$, {}) module 's'", at == 4 ? 3 : 2)),
                       1, at);
  EXPECT_EQ(analyze(TextProgram(model_of(layers, 6)).program).mismatches.at(0).summary,
            "s from a4 differs from s from a0");
}

TEST(Causes, AMarkedGraphWithTwoKindsOfInputCountsTwiceBeforeAndAfter) {
  const Analysis analysis = analyze(
      TextProgram("graph f(p) { q = aten.sin(p); r = aten.cos(q); return r }; input x: float32[2]; "
                  "input y: float32[3]; a = invoke_subgraph(@f, x); b = invoke_subgraph(@f, y); "
                  "return a, b")
          .program);
  EXPECT_EQ(analysis.nodes, 6);
  EXPECT_EQ(analysis.nodes_left, 6);
}

/// Each mismatch with its path and values, and then each design.
std::string findings(const std::string& text, const FoldOptions& options = {}) {
  const Analysis analysis = analyze(TextProgram(text).program, options);
  std::string found;
  for (const NearMiss& miss : analysis.mismatches) {
    found += fmt::format("{} in {}:", miss.summary, miss.mismatch.path);
    for (const Variant& variant : miss.variants) found += ' ' + variant.value;
    found += std::ranges::count(miss.lines, true, &ComparedLine::differs) == 1 ? ";" : " unmarked;";
  }
  for (const Design& design : analysis.designs) found += design.summary + ';';
  return found;
}

/// At a rate of 0 it has no nodes, as stochastic depth is usually written.
std::string drop_path(double rate, const std::string& before = "k$ = aten.abs(d$)") {
  if (rate == 0) return "m" + before.substr(1);
  return fmt::format(
      "{1}; r$ = aten.rand([4]); s$ = aten.add(r$, {0}); t$ = aten.floor(s$); "
      "u$ = aten.div(k$, {0}); m$ = aten.mul(u$, t$)",
      1 - rate, before);
}

TEST(DropRates, AreNamedWhenTheyTakeTurns) {
  for (const char* const middle : {
           "m$ = aten.dropout(d$, {0}, True)",
           "m$ = aten.scaled_dot_product_attention(d$, d$, d$, dropout_p={0})",
           "r$ = aten.rand_like(d$); k$ = aten.gt.Scalar(r$, {0}); m$ = aten.mul(k$, d$)",
           "r$ = aten.new_empty(d$, [4]); k$ = aten.bernoulli_.float(r$, {1}); "
           "u$ = aten.div_(k$, {1}); m$ = aten.mul(d$, u$)",
       }) {
    std::vector<std::string> middles;
    for (const double rate : {0.25, 0.5, 0.25, 0.5, 0.25, 0.5})
      middles.push_back(fmt::format(fmt::runtime(middle), rate, 1 - rate));
    EXPECT_EQ(findings(named_layers(middles)), "h.1, 3, 5 differ from h.0 in drop rate: 0.25 0.5;");
  }
}

TEST(DropRates, ALayerThatLeavesTheDropOutIsNoOtherKind) {
  EXPECT_EQ(findings(named_layers({drop_path(0), drop_path(0.1), drop_path(0.2), drop_path(0.3)})),
            "h.1-3 differ from h.0 in drop rate: 0 0.1 0.2 0.3;");
  EXPECT_EQ(findings(named_layers({drop_path(0), drop_path(0.1)})),
            "h.1 differs from h.0 in drop rate: 0 0.1;");
}

TEST(DropRates, AreFoundAmongCallsOfPythonFunctions) {
  const auto findings_with = [](const char* middle) {
    std::vector<std::string> middles;
    for (const double rate : {0.25, 0.5, 0.25, 0.5})
      middles.push_back(fmt::format(fmt::runtime(middle), rate, 1 - rate));
    return findings("pure torch.nn.functional.dropout; pure torch.add\n" + named_layers(middles));
  };
  const std::string wanted = "h.1, 3 differ from h.0 in drop rate: 0.25 0.5;";
  EXPECT_EQ(findings_with("m$: float32[s, 4] = torch.nn.functional.dropout(d$, {0}, True)"),
            wanted);
  EXPECT_EQ(findings_with("r$ = aten.rand([4]); k$: float32[4] = torch.add({1}, r$); "
                          "t$ = aten.floor_(k$); m$ = aten.mul(d$, k$)"),
            wanted);
}

TEST(DropRates, AreNotNamedOnceTheyAreLifted) {
  EXPECT_EQ(findings(named_layers({drop_path(0.1), drop_path(0.2), drop_path(0.3)}),
                     {.lift_numbers = true}),
            "");
}

TEST(DropRates, DoNotHideAnotherDifference) {
  const std::string text =
      named_layers({drop_path(0), drop_path(0.1), drop_path(0.2),
                    drop_path(0.3, "k$ = aten.erf(d$)"), drop_path(0.4), drop_path(0.5)});
  EXPECT_THAT(findings(text), HasSubstr("h.3 differs from h.1 in operator: aten.abs aten.erf;"));
  EXPECT_THAT(findings(text), HasSubstr("drop rate: 0 0.1 0.2 0.4 0.5;"));
}

/// Six layers, each followed by a step of the loop from `y$` to `x^`.
std::string looped(const std::string& usual, const std::string& odd, int at) {
  std::string text;
  for (int round = 0; round < 6; ++round) {
    const std::string& step = round == at ? odd : usual;
    std::string layer = layer_in("h.$", plain_middle);
    if (!step.empty()) layer.replace(layer.find("x^"), 2, "y$");
    text += repeated(layer + step, 1, round);
  }
  return model_of(text, 6);
}

const std::string floor_step = "x^ = aten.div.Tensor_mode(y$, 2, rounding_mode='floor')";

TEST(Loop, AnotherConstantInAnyRoundIsReported) {
  for (const int at : {0, 3, 5}) {
    EXPECT_EQ(
        findings(looped(floor_step, "x^ = aten.div.Tensor_mode(y$, 2, rounding_mode='trunc')", at)),
        fmt::format("the step after h.{} differs from the step after h.{} in aten.div.Tensor_mode, "
                    R"(argument rounding_mode: "floor" "trunc";)",
                    at, at == 0 ? 1 : 0));
  }
  EXPECT_EQ(findings(looped(floor_step, floor_step, 0)), "");
}

TEST(Loop, AnotherOperatorOrAMissingStepIsReported) {
  const std::string start = "the step after h.2 differs from the step after h.0 in operator: ";
  EXPECT_EQ(findings(looped(floor_step, "x^ = aten.erf(y$)", 2)),
            start + "aten.div.Tensor_mode aten.erf;");
  EXPECT_EQ(findings(looped(floor_step, "", 2)), start + "aten.div.Tensor_mode nothing;");
}

TEST(Loop, AStepThatOneRoundAddsKeepsNothingApart) {
  EXPECT_EQ(findings(looped("", floor_step, 2)), "");
}

TEST(Outside, AModuleLikeTheLayersIsComparedWithThem) {
  const auto with_final = [](const std::string& middle) {
    return model_of(repeated(layer_in("h.$", "m$ = aten.mul(d$, 2)"), 5) +
                        repeated(layer_in("head.final", middle), 1, 5),
                    6);
  };
  EXPECT_EQ(findings(with_final("m$ = aten.mul(d$, 3)")),
            "head.final differs from h.0 in aten.mul.Tensor, argument other: 2 3;");
  EXPECT_EQ(findings(with_final("m$ = aten.mul(d$, 3)"), {.lift_numbers = true}), "");
  EXPECT_EQ(findings(with_final("m$ = aten.mul(d$, 2)")), "");
}

TEST(Channel, NamesEachCopyAndEndsWithASummary) {
  CapturedLogs logs("hierarchical_compile");
  with_one_odd(plain_middle, plain_middle, 0);
  EXPECT_THAT(logs.lines, Contains(HasSubstr("reused body subgraph_0 for h.7")));
  EXPECT_THAT(logs.lines.back(), HasSubstr("nodes: 80, left to compile: 18"));
}

TEST(Labels, ALongListEndsWithACount) {
  EXPECT_EQ(detail::brief_labels({"first", "second", "third", "fourth"}, 15),
            "first, second and 2 more");
  EXPECT_EQ(summarize_labels({"0", "1", "2"}), "0-2");
  EXPECT_EQ(summarize_labels({"b.0.layer.0", "b.1.layer.0"}), "b.{0-1}.layer.0");
}

}  // namespace
}  // namespace refold
