#include <fmt/format.h>

#include <numeric>
#include <random>

#include "graph/layers.h"
#include "refold/graph/builder.h"
#include "refold/graph/compare.h"
#include "refold/graph/verify.h"
#include "regions/suffix_array.h"

namespace refold {
namespace {

/// Folds, and checks what must hold of every fold.
Analysis checked_fold(const std::string& text, const FoldOptions& options = {}) {
  const TextProgram parsed(text);
  const Folded folded = fold(parsed.program, options);
  verify(folded.program);
  EXPECT_EQ(propagate(folded.program).failures.empty(), propagate(parsed.program).failures.empty());
  EXPECT_FALSE(first_mismatch(inline_calls(folded.program), inline_calls(parsed.program)));
  EXPECT_FALSE(first_mismatch(fold(folded.program, options).program, folded.program));
  EXPECT_EQ(print_program(fold(parsed.program, options).program), print_program(folded.program));
  return folded.analysis;
}

TEST(Discovery, EightLayersAreEightCalls) {
  const Analysis analysis = checked_fold(model_of(repeated(layer_with(), 8), 8));
  EXPECT_EQ(bodies_of(analysis), "10x8");
  EXPECT_EQ(analysis.nodes_left, 18);
  EXPECT_THAT(analysis.mismatches, IsEmpty());
}

TEST(Discovery, FindsSeveralKindsOfBlockWhereverTheyAre) {
  const std::string other =
      "p$ = aten.erf(x$); q$ = aten.ceil(p$); r$ = aten.sinh(q$); t$ = aten.cosh(r$); x^ = "
      "aten.mul(t$, x$)";
  const std::string layers = repeated(layer_with(), 2) + repeated(other, 3, 2) +
                             repeated(layer_with(), 1, 5) + "x7 = aten.floor(x6)\n" +
                             repeated(other, 1, 7);
  EXPECT_EQ(bodies_of(checked_fold(model_of(layers, 8))), "10x3 5x4");
}

TEST(Discovery, NestsUpToTheDepth) {
  const std::string inner =
      "i$ = aten.sin(d$); j$ = aten.cos(i$); k$ = aten.exp(j$); l$ = aten.neg(k$); m$ = "
      "aten.abs(l$)";
  EXPECT_EQ(bodies_of(checked_fold(stacked(inner))), "8x6 4x2");
  EXPECT_EQ(checked_fold(stacked(inner), {.max_depth = 1}).bodies.back().depth, 1);
  EXPECT_EQ(bodies_of(checked_fold(stacked(inner), {.min_nodes = 50})), "");
}

TEST(Discovery, ABodyReturnsWhatAnyCopyNeeds) {
  const Analysis analysis = checked_fold(model_of(repeated(layer_with(), 6), 6) + ", c2");
  EXPECT_EQ(bodies_of(analysis), "10x6");
  EXPECT_EQ(analysis.bodies[0].results, 2);
}

TEST(Discovery, WiringSetsACopyApart) {
  const std::string usual = layer_with("m$ = aten.mul(d$, c$)");
  const Analysis analysis = checked_fold(
      model_of(repeated(usual, 9) + repeated(layer_with("m$ = aten.mul(d$, d$)"), 1, 9), 10));
  EXPECT_EQ(bodies_of(analysis), "10x9");
  EXPECT_EQ(analysis.mismatches.at(0).mismatch.kind, MismatchKind::wiring);
}

TEST(Discovery, MarkedRegionsAreMergedAndFoldedAround) {
  const std::string text =
      repeated("graph f$(p) { q = aten.mul(p, 2); r = aten.sin(q); return r }", 6) +
      stacked("m$ = invoke_subgraph(@f$, d$)");
  EXPECT_EQ(bodies_of(checked_fold(text, {.marked_only = true})), "2x6");
  EXPECT_EQ(bodies_of(checked_fold(text)), "10x6 2x1");
}

TEST(Discovery, LooksInsideAGradModeScope) {
  const std::string text =
      "graph all(x0) {\n" + repeated(layer_with(), 4) +
      "return x4 }\ninput x: float32[2]; y = wrap_with_set_grad_enabled(False, @all, x); return y";
  EXPECT_EQ(bodies_of(checked_fold(text)), "10x4");
}

TEST(Explanations, OneCauseInEveryLayerIsOneEntry) {
  CapturedLogs logs("hierarchical_compile");
  const Analysis analysis = analyze(
      TextProgram(
          model_of(repeated(layer_with("m$ = aten.mul(d$, $.5) at 'model.py:41' module 'h.$'"), 80),
                   80))
          .program);
  EXPECT_LT(analysis.nodes_left, 180);
  ASSERT_EQ(analysis.mismatches.size(), 1);
  const NearMiss& miss = analysis.mismatches[0];
  EXPECT_EQ(miss.summary, "h.1-79 differ from h.0");
  EXPECT_EQ(miss.variants.size(), 80);
  EXPECT_EQ(miss.mismatch.right.source, "model.py:41");
  EXPECT_NEAR(miss.cost, analysis.nodes_left - 90, 1);
  EXPECT_THAT(logs.lines, Contains(HasSubstr("not shared: h.1-79 differ from h.0")).Times(1));
}

TEST(Explanations, AdviceFollowsTheFieldThatDiffers) {
  const auto advice = [](const std::string& odd) {
    const std::string layers = repeated(layer_with("m$ = aten.mul(d$, usual)"), 5) +
                               repeated(layer_with("m$ = aten.mul(d$, odd)"), 1, 5);
    const TextProgram parsed("input usual: float32[4]; input odd: " + odd + "\n" +
                             model_of(layers, 6));
    return analyze(parsed.program).mismatches.at(0).advice;
  };
  EXPECT_THAT(advice("float16[4]"), HasSubstr("Cast it"));
  EXPECT_THAT(advice("float32[1]"), HasSubstr("Another shape"));
  EXPECT_THAT(advice("float32[4] strides [2]"), HasSubstr("contiguous"));
}

TEST(Explanations, ADifferentOperatorIsNamed) {
  const Analysis analysis = checked_fold(
      model_of(repeated(layer_with(), 3) + repeated(layer_with("m$ = aten.erf(d$)"), 1, 3) +
                   repeated(layer_with(), 4, 4),
               8));
  ASSERT_EQ(analysis.mismatches.size(), 1);
  EXPECT_EQ(analysis.mismatches[0].mismatch.left.value + " " +
                analysis.mismatches[0].mismatch.right.value,
            "aten.abs aten.erf");
}

std::string refusal_of(const std::string& text) {
  const Analysis analysis = checked_fold(text);
  return analysis.refusals.empty() ? "none"
                                   : std::string(to_string(analysis.refusals[0].reason)) + " " +
                                         analysis.refusals[0].where.value;
}

TEST(Soundness, ARegionDoesNotWriteToItsInputs) {
  EXPECT_EQ(refusal_of(stacked("m$ = aten.abs_(d$)")), "none");
  EXPECT_EQ(refusal_of(stacked("w$ = aten.add_(state, d$); m$ = aten.abs(w$)")),
            "writes_input aten.add_.Tensor");
  EXPECT_EQ(refusal_of(stacked(
                "v$ = aten.select.int(state, 0, 0); w$ = aten.zero_(v$); m$ = aten.abs(d$)")),
            "writes_input aten.zero_");
  const auto norm = [](const char* training) {
    return "input mean: float32[4]; input variance: float32[4]; " +
           stacked(fmt::format(
               "m$ = aten.batch_norm(d$, None, None, mean, variance, {}, 0.1, 1e-05, False)",
               training));
  };
  EXPECT_EQ(refusal_of(norm("True")), "writes_input aten.batch_norm");
  EXPECT_EQ(refusal_of(norm("False")), "none");
}

TEST(Soundness, ResultsAliasNothing) {
  EXPECT_EQ(refusal_of(stacked("v$ = aten.t(state); m$ = aten.abs(d$)")), "none");
  EXPECT_EQ(refusal_of(stacked("v$ = aten.t(state); m$ = aten.abs(d$)") + ", v3"),
            "result_aliases_input aten.t");
  EXPECT_EQ(refusal_of(stacked("v$ = aten.t(d$); m$ = aten.abs(d$)") + ", v3, d3"),
            "results_alias aten.t");
}

TEST(Soundness, WhatMayDoAnythingStaysOut) {
  const std::string custom = stacked("m$: float32[s, 4] = mylib.f(d$)");
  EXPECT_EQ(refusal_of(custom), "unknown_operator mylib.f");
  EXPECT_THAT(checked_fold("pure mylib.f; " + custom).declared_pure, ElementsAre("mylib.f"));
  const Analysis from_data =
      analyze(TextProgram(stacked("n$ = aten.nonzero(d$); m$ = aten.abs(d$)")).program);
  EXPECT_EQ(from_data.refusals.at(0).reason, RefusalReason::data_dependent);
  EXPECT_EQ(refusal_of(stacked("n$ = aten.sym_size.int(d$, 0); m$ = aten.abs(d$)") + ", n2"),
            "unsupported_value aten.sym_size.int");
}

TEST(Soundness, RandomCallsCannotBeMergedOrDropped) {
  EXPECT_EQ(refusal_of(stacked("m$ = aten.dropout(d$, 0.5, True)")), "none");
  const std::string draws = repeated(
      "a$ = aten.rand_like(x); b$ = aten.sin(a$); c$ = aten.cos(b$); d$ = aten.exp(c$)", 4);
  EXPECT_EQ(refusal_of("input x: float32[2]\n" + draws + "return d0, d1, d2, d3"),
            "repeated_effect aten.rand_like");
}

TEST(Soundness, CallsThatAlternateTheirOperandsAreNotMergedEither) {
  std::string text = "input x: float32[2]; input y: float32[2]\n";
  for (int copy = 0; copy < 4; ++copy) {
    text += repeated(std::string("a$ = aten.rand_like(") + "xy"[copy % 2] +
                         "); b$ = aten.sin(a$); c$ = aten.cos(b$); d$ = aten.exp(c$)",
                     1, copy);
  }
  EXPECT_EQ(bodies_of(checked_fold(text + "return d0, d1, d2, d3")), "4x2");
}

TEST(Soundness, MarkedDrawsWithEqualOperandsKeepTheirOwnBodies) {
  const auto bodies = [](const std::string& second_operand) {
    return bodies_of(
        checked_fold(repeated("graph f$(p) { q = aten.rand_like(p); return q }", 2) +
                     "input x: float32[2]; input y: float32[2]; a = invoke_subgraph(@f0, x); " +
                     "b = invoke_subgraph(@f1, " + second_operand + "); return a, b"));
  };
  EXPECT_EQ(bodies("y"), "1x2");
  EXPECT_EQ(bodies("x"), "1x1 1x1");
}

TEST(Soundness, AVmapScopeIsHeldWholeOrNotAtAll) {
  const std::string open = "torch._functorch.predispatch._vmap_increment_nesting(2, 'error'); ";
  const std::string close = "torch._functorch.predispatch._vmap_decrement_nesting(); ";
  EXPECT_EQ(bodies_of(checked_fold(stacked(open + "m$: float32[s, 4] = aten.abs(d$); " + close +
                                           "k$ = aten.abs(m$)"))),
            "13x6");
  const std::string inside = repeated(
      "a$: float32[2] = aten.sin(x$); b$: float32[2] = aten.cos(a$); c$: float32[2] = "
      "aten.exp(b$); x^: float32[2] = aten.neg(c$)",
      4);
  const Analysis analysis =
      checked_fold("input x0: float32[2]; " + open + inside + close + "return x4");
  EXPECT_EQ(bodies_of(analysis), "");
  EXPECT_EQ(analysis.refusals.at(0).reason, RefusalReason::splits_scope);
}

// Blocks of random operators and wiring, repeated with near misses, writes and views among them.
std::string planted_repeats(std::mt19937& random) {
  const std::array ops{"aten.add(v{}, v{})", "aten.mul(v{}, v{})", "aten.sin(v{})",
                       "aten.t(v{})",        "aten.add_(v{}, 1)",  "aten.dropout(v{}, 0.5, True)",
                       "aten.mul(v{}, 0.5)", "aten.mul(v{}, 0.25)"};
  std::vector<std::vector<std::array<size_t, 3>>> blocks(3);
  for (auto& block : blocks) {
    block.resize(3 + random() % 10);
    for (auto& node : block) node = {random() % ops.size(), random() % 3, random() % 6};
  }
  std::string text = "input v0: float32[3, 3]\n";
  size_t last = 0;
  for (size_t copy = 0, block = 0; copy < 14;
       ++copy, block = random() % 4 == 0 ? random() % 3 : block) {
    for (auto node : blocks[block]) {
      if (random() % 40 == 0) ++node[random() % 3];
      const auto back = [&](size_t distance) {
        return distance > last || distance == 5 ? 0 : last - distance;
      };
      text += fmt::format("v{} = ", last + 1) +
              fmt::format(fmt::runtime(ops[node[0] % ops.size()]), back(node[1]), back(node[2])) +
              '\n';
      ++last;
    }
  }
  return text + fmt::format("return v{}, v{}", last, random() % last);
}

TEST(FoldProperty, InliningGivesTheOriginalBackAndNoCallWritesOrAliases) {
  size_t calls = 0;
  for (unsigned seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    std::mt19937 random(seed);
    const std::string text = planted_repeats(random);
    const FoldOptions options{.min_nodes = 2 + seed % 3};
    const Analysis analysis = checked_fold(text, options);
    EXPECT_LE(analysis.nodes_left, analysis.nodes);

    const TextProgram parsed(text);
    const Program folded = fold(parsed.program, options).program;
    const GraphFacts facts = propagate(folded);
    std::set<StorageId> seen{facts.values[0].tensor().storage};
    for (uint32_t at = 0; at < folded.root().nodes().size(); ++at) {
      const Node& node = folded.root().nodes()[at];
      const bool is_call = node.op->higher_order == HigherOrder::invoke_subgraph;
      calls += is_call ? 1 : 0;
      ASSERT_TRUE(!is_call || facts.written(NodeId{at}).empty());
      for (uint32_t result = 0; result < node.result_count; ++result) {
        ASSERT_TRUE(seen.insert(facts.value(node.result(result)).tensor().storage).second ||
                    !is_call);
      }
    }
  }
  EXPECT_GT(calls, 500);
}

TEST(SuffixArrayProperty, AgreesWithSorting) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<uint32_t> text(random() % 60);
    std::ranges::generate(text, [&] { return random() % (1 + seed % 4); });
    std::vector<uint32_t> sorted(text.size());
    std::iota(sorted.begin(), sorted.end(), 0);
    std::ranges::sort(sorted, [&](uint32_t a, uint32_t b) {
      return std::lexicographical_compare(text.begin() + a, text.end(), text.begin() + b,
                                          text.end());
    });
    ASSERT_EQ(detail::sort_suffixes(text, 4), sorted) << "seed " << seed;
    const std::vector<uint32_t> shared = detail::common_prefixes(text, sorted);
    for (size_t rank = 1; rank < text.size(); ++rank) {
      const auto start = text.begin() + sorted[rank];
      ASSERT_EQ(
          shared[rank],
          std::mismatch(start, text.end(), text.begin() + sorted[rank - 1], text.end()).first -
              start);
    }
  }
}

TEST(Builder, AnswersInTagsAndComparesGivenResults) {
  Context context;
  FakeMode mode(context);
  const auto build = [&](DType last_dtype) {
    GraphBuilder builder(mode);
    Operand last = builder.add_input({mode.tensor({2}, DType::float32), 99});
    for (Tag at = 0; at < 12; ++at) {
      const GraphBuilder::NewValue result{mode.tensor({2}, at == 11 ? last_dtype : DType::float32),
                                          100 + at};
      last = builder.add_node({.op = std::array{"f", "f.default", "g", "h"}[at % 4],
                               .operands = {&last, 1},
                               .results = {&result, 1},
                               .tag = at})[0];
    }
    builder.add_output(last.value());
    return builder;
  };
  GraphBuilder builder = build(DType::float32);
  const RegionCall second = builder.find_regions().calls.at(0).at(1);
  EXPECT_THAT(second.nodes, ElementsAre(4, 5, 6, 7));
  EXPECT_THAT(second.operands, ElementsAre(103));
  EXPECT_THAT(second.results, ElementsAre(107));
  EXPECT_EQ(builder.first_mismatch(build(DType::int8))->path, "h, result 0, dtype");
  const Operand undefined = ValueId{50};
  EXPECT_THROW(builder.add_node({.op = "f", .operands = {&undefined, 1}}), UsageError);
}

}  // namespace
}  // namespace refold
