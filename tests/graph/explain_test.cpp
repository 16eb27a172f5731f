#include <fmt/format.h>

#include "graph/layers.h"
#include "refold/graph/labels.h"

namespace refold {
namespace {

/// A layer for each middle, all of whose nodes are in the module `h.N`.
std::string named_layers(const std::vector<std::string>& middles) {
  std::string text;
  for (size_t at = 0; at < middles.size(); ++at) {
    std::string layer;
    for (const char c : layer_with(middles[at]) + ';')
      layer += c == ';' ? " module 'h.$';" : std::string(1, c);
    text += repeated(layer, 1, static_cast<int>(at));
  }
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
