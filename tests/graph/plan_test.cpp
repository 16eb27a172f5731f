#include "refold/graph/plan.h"

#include <fmt/format.h>

#include "graph/layers.h"
#include "refold/graph/compare.h"
#include "refold/graph/graph_writer.h"
#include "refold/graph/verify.h"

namespace refold::detail {
namespace {

const Target training_graph = Target::one_graph({.trains = true});
const Target training_functions = Target::functions({.trains = true});

Plan plan_for(const Target& target, const std::string& text, const FoldOptions& options = {}) {
  const TextProgram parsed(text);
  return plan_folding(parsed.program, propagate(parsed.program), target, options);
}

/// The length of each call, and each piece in brackets, or in parentheses if it is not compiled.
std::string layout_of(const Plan& plan) {
  std::map<uint32_t, std::string> steps;
  for (const PlannedCall& call : plan.root().calls)
    steps[call.begin] = std::to_string(call.end - call.begin);
  for (const Piece& piece : plan.pieces) {
    const Run& run = *piece.graph.run;
    steps[run.begin] =
        fmt::format(fmt::runtime(piece.runs_in_driver ? "({})" : "[{}]"), run.end - run.begin);
  }
  std::string text;
  for (const auto& [begin, step] : steps) text += (text.empty() ? "" : " ") + step;
  return text;
}

std::string trained(const std::string& middle) {
  return "input w: float32[4] grad\n" + stacked("z$ = aten.mul(d$, w); " + middle);
}

TEST(Plan, LeavesTheProgramAsItWasAndCanBeAppliedTwice) {
  const TextProgram parsed(stacked("m$ = aten.abs(d$)"));
  const std::string before = print_program(parsed.program);
  const Plan plan = plan_folding(parsed.program, propagate(parsed.program), {});
  EXPECT_EQ(print_program(parsed.program), before);
  EXPECT_EQ(layout_of(plan), "10 10 10 10 10 10");
  const Applied applied = apply(parsed.program, plan);
  EXPECT_EQ(print_program(applied.program), print_program(apply(parsed.program, plan).program));
  EXPECT_EQ(applied.analysis.nodes_left, 16);
}

TEST(Plan, AnObstacleLeavesTheGraphWhole) {
  for (const Target& target :
       {Target::one_graph({.writes_cpp_wrapper = true}),
        Target::one_graph({.freezes_weights = true}), Target::functions({.freezes_weights = true}),
        Target::functions({.records_cuda_graphs = true})}) {
    const Plan plan = plan_for(target, stacked("m$ = aten.abs(d$)"));
    EXPECT_NE(plan.obstacle, "");
    EXPECT_EQ(layout_of(plan), "");
  }
  EXPECT_EQ(plan_for(Target::functions({.writes_cpp_wrapper = true}), stacked("m$ = aten.abs(d$)"))
                .obstacle,
            "");
}

// A node that was observed and has a graph, which the text form cannot say.
Plan plan_with_inner_graphs(const Target& target) {
  const TextProgram parsed(stacked("m$ = aten.abs(d$)"));
  Program program = parsed.program;
  const GraphFacts facts = propagate(program);
  const GraphId inner = program.root_id();
  const Graph& flat = program.root();
  GraphWriter root;
  for (const ValueId input : flat.inputs())
    root.add_input(same_value(flat, input, facts.value(input)));
  for (uint32_t at = 0; at < flat.nodes().size(); ++at) {
    const Node& node = flat.nodes()[at];
    std::vector<Operand> operands(flat.operands(node).begin(), flat.operands(node).end());
    const bool has_graph = node.op->name() == "aten.abs";
    if (has_graph) operands.emplace_back(inner);
    Graph::NewNode copy = same_node(flat, NodeId{at}, operands);
    if (has_graph) copy.observation = program.keep(Observation());
    const GraphWriter::NewValue result =
        same_value(flat, node.result(), facts.value(node.result()));
    root.append(copy, {&result, 1});
  }
  root.graph.set_outputs({flat.outputs().begin(), flat.outputs().end()});
  program.set_root(program.add_graph(root.graph));
  return plan_folding(program, root.facts, target,
                      {.min_nodes = target.holds_inner_graphs ? 60U : 4U});
}

TEST(Targets, EachRefusalReasonHasACauseAndANearMiss) {
  using enum RefusalReason;
  struct Case {
    RefusalReason reason;
    Plan refused, allowed;
  };
  const auto in_two = [](RefusalReason reason, const Target& strict, const Target& lenient,
                         const std::string& text) {
    return Case{reason, plan_for(strict, text), plan_for(lenient, text)};
  };
  const auto near = [](RefusalReason reason, const std::string& bad, const std::string& good) {
    return Case{reason, plan_for({}, bad), plan_for({}, good)};
  };
  const Target functions = Target::functions({});
  const std::string plain = stacked("m$ = aten.abs(d$)");
  const auto draws = [](const std::string& from) {
    return "input x: float32[2]\n" + repeated("input x$: float32[2]", 4) +
           repeated("a$ = aten.rand_like(" + from +
                        "); b$ = aten.sin(a$); c$ = aten.cos(b$); d$ = aten.exp(c$)",
                    4);
  };
  const std::string vmap = "torch._functorch.predispatch._vmap_increment_nesting(2, 'error'); ";
  const std::string given =
      repeated(
          "a$: float32[2] = aten.sin(x$); b$: float32[2] = aten.cos(a$); c$: float32[2] = "
          "aten.exp(b$); x^: float32[2] = aten.neg(c$)",
          4) +
      "return x4";
  const std::string custom = stacked("m$: float32[s, 4] = mylib.f(d$)");
  const auto viewed = [](const std::string& use) {
    return model_of("v = aten.t(state)\n" + repeated(layer_with(), 6) + "w = " + use + "(v)\n", 6);
  };
  const Case cases[] = {
      in_two(writes_input, {}, functions, stacked("w$ = aten.add_(state, d$); m$ = aten.abs(w$)")),
      in_two(result_aliases_input, {}, functions,
             stacked("v$ = aten.t(state); m$ = aten.abs(d$)") + ", v3"),
      in_two(results_alias, {}, functions,
             stacked("v$ = aten.t(d$); m$ = aten.abs(d$)") + ", v3, d3"),
      near(splits_scope, "input x0: float32[2]; " + vmap + given, "input x0: float32[2]; " + given),
      near(unknown_operator, custom, "pure mylib.f; " + custom),
      near(failed_node, stacked("v$ = aten.view(d$, [3, 3, 3, 7]); m$ = aten.abs(d$)"), plain),
      in_two(data_dependent, {}, functions, stacked("n$ = aten.nonzero(d$); m$ = aten.abs(d$)")),
      near(changes_metadata,
           stacked("v$ = aten.unsqueeze_(state, 0); u$ = aten.squeeze_.dim(state, 0); m$ = "
                   "aten.add(d$, state)"),
           plain),
      in_two(unsupported_value, {}, functions,
             stacked("n$ = aten.sym_size.int(d$, 0); m$ = aten.abs(d$)") + ", n2"),
      near(no_results, draws("x$") + "return x", draws("x$") + "return d0, d1, d2, d3"),
      in_two(repeated_effect, {}, functions, draws("x") + "return d0, d1, d2, d3"),
      in_two(effect_token, Target::exported(), {},
             stacked("aten._print('here'); m$ = aten.abs(d$)")),
      in_two(partial_gradient, training_graph, training_functions,
             trained("m$ = aten.abs(z$); l$ = aten.sqrt(m$)") + ", l0, l1, l2, l3, l4, l5"),
      in_two(storage_offset, Target::exported(), {},
             stacked("t$ = aten.sinh(d$); v$ = aten.select.int(t$, 1, 2); m$ = aten.abs(d$)") +
                 ", v3"),
      in_two(order_of_draws, Target::one_graph({.follows_eager_draws = true}),
             Target::one_graph({}), stacked("m$ = aten.dropout(d$, 0.5, True)")),
      {inner_graph, plan_with_inner_graphs(Target::one_graph({})),
       plan_with_inner_graphs(functions)},
      {later_write, plan_for(functions, viewed("aten.neg_")),
       plan_for(functions, viewed("aten.neg"))},
  };
  size_t next_reason = 0;
  for (const Case& one : cases) {
    SCOPED_TRACE(to_string(one.reason));
    EXPECT_EQ(static_cast<size_t>(one.reason), next_reason++);
    EXPECT_THAT(one.refused.refusals, Contains(testing::Field(&Refusal::reason, one.reason)));
    EXPECT_THAT(one.allowed.refusals, IsEmpty());
    EXPECT_GE(one.allowed.root().calls.size(), 4);
  }
  EXPECT_THROW(to_string(static_cast<RefusalReason>(next_reason)), std::out_of_range);
}

TEST(Targets, EachCapabilityLiftsItsOwnRefusalAndNoOther) {
  using enum RefusalReason;
  const std::tuple<bool Target::*, RefusalReason, std::string> cases[] = {
      {&Target::writes_operands, writes_input,
       stacked("w$ = aten.add_(state, d$); m$ = aten.abs(w$)")},
      {&Target::returns_views, results_alias,
       stacked("v$ = aten.t(d$); m$ = aten.abs(d$)") + ", v3, d3"},
      {&Target::holds_data_dependence, data_dependent,
       stacked("n$ = aten.nonzero(d$); m$ = aten.abs(d$)")},
      {&Target::passes_live_values, unsupported_value,
       stacked("n$ = aten.sym_size.int(d$, 0); m$ = aten.abs(d$)") + ", n2"},
      {&Target::detaches_results, partial_gradient,
       trained("m$ = aten.abs(z$); l$ = aten.sqrt(m$)") + ", l0, l1, l2, l3, l4, l5"},
  };
  for (const auto& [capability, own_reason, unused] : cases) {
    Target target{.is_differentiated = true, .renames_symbols = true};
    target.*capability = true;
    for (const auto& [other, reason, text] : cases) {
      const std::vector<Refusal> refusals = plan_for(target, text).refusals;
      EXPECT_EQ(std::ranges::count(refusals, reason, &Refusal::reason) == 0, reason == own_reason)
          << to_string(reason) << " with the capability for " << to_string(own_reason);
    }
  }
}

TEST(Functions, WhatIsNotRepeatedBecomesPieces) {
  const std::string text = model_of(
      "p = aten.erf(x0); q = aten.ceil(p)\n" + repeated(layer_with(), 3) + "r = aten.floor(x3)\n" +
          repeated(layer_with(), 3, 3) + "n = aten.sym_size.int(x6, 0)\n",
      6);
  EXPECT_EQ(layout_of(plan_for(Target::functions({}), text + ", q, r, n")),
            "[2] 10 10 10 (1) 10 10 10 (1)");
}

TEST(Functions, NoBoundaryLiesBetweenTwoNamesOfATensorAndAWriteToIt) {
  const auto with = [](const std::string& later) {
    return layout_of(
        plan_for(Target::functions({}), model_of(repeated(layer_with(), 4) + "v = aten.t(d3)\n" +
                                                     repeated(layer_with(), 2, 4) + later + "\n",
                                                 6) +
                                            ", d3"));
  };
  EXPECT_EQ(with("w = aten.neg(v)"), "10 10 10 10 (1) 10 10 [1]");
  EXPECT_EQ(with("w = aten.neg_(v)"), "10 10 10 10 [22]");
}

TEST(Functions, AnOperandThatIsOverwrittenLaterIsCopiedInTraining) {
  const std::string text =
      "input w: float32[4] grad\n" +
      model_of(repeated(layer_with("z$ = aten.mul(d$, w); m$ = aten.add(z$, state)"), 6) +
                   "k = aten.zero_(state)\n",
               6);
  EXPECT_THAT(plan_for(training_functions, text).graphs[0].copied_operands, ElementsAre(2));
  EXPECT_THAT(plan_for(Target::functions({}), text).graphs[0].copied_operands, IsEmpty());
}

TEST(Functions, AnInputThatIsReadAndWrittenInTrainingIsWrittenBack) {
  const auto written_back = [](const std::string& middle) {
    const Plan plan =
        plan_for(training_functions, repeated("input n$: float32[4]", 6) + trained(middle));
    return plan.graphs[0].written_back;
  };
  EXPECT_THAT(written_back("m$ = aten.mul(z$, n$); k$ = aten.neg_(n$)"), ElementsAre(2));
  EXPECT_THAT(written_back("m$ = aten.abs(z$); k$ = aten.neg_(n$)"), IsEmpty());
}

TEST(Functions, AResultThatNoGradientReachesIsDetached) {
  const auto detached = [](const std::string& use) {
    const std::string layers = repeated(layer_with("m$ = aten.mul(d$, w); l$ = aten.sqrt(m$)"), 4);
    return plan_for(
               training_functions,
               "input w: float32[4] grad\n" +
                   model_of(layers + "all = aten.cat([l0, l1, l2, l3]); k = " + use + "(all)\n",
                            4) +
                   ", k")
        .graphs[0]
        .detached_results;
  };
  EXPECT_THAT(detached("aten.detach"), ElementsAre(0));
  EXPECT_THAT(detached("aten.neg"), IsEmpty());
}

TEST(Exported, AResultThatNoGradientWouldReachStaysOutside) {
  const auto is_refused = [](const std::string& use) {
    const std::string layers = repeated(layer_with("m$ = aten.abs(d$); l$ = aten.sqrt(m$)"), 4);
    const TextProgram parsed(
        model_of(layers + "all = aten.cat([l0, l1, l2, l3]); k = " + use + "\n", 4) + ", k");
    const Plan plan = plan_folding(parsed.program, propagate(parsed.program), Target::exported());
    return std::ranges::count(apply(parsed.program, plan).analysis.refusals,
                              RefusalReason::partial_gradient, &Refusal::reason) > 0;
  };
  EXPECT_TRUE(is_refused("aten.detach(all)"));
  EXPECT_TRUE(is_refused("aten.argmax(all)"));
  EXPECT_FALSE(is_refused("aten.neg(all)"));
}

TEST(Functions, CopiesMayDifferInTheirSymbolsButNotInWhichAreEqual) {
  const auto calls = [](const Target& target, const std::string& last_values) {
    std::string inputs = repeated("symbol n$(hint=3, min=2); input k$: float32[n$, 4]", 4) +
                         repeated("input v$: float32[n$, 4]", 3) + "input v3: float32[" +
                         last_values + ", 4]\n";
    const std::string layer =
        "a$ = aten.cat([k$, x$]); b$ = aten.cat([v$, x$]); c$ = aten.sum(a$); d$ = aten.sum(b$); "
        "e$ = aten.mul(c$, d$); x^ = aten.add(x$, e$)";
    return plan_for(target, inputs + model_of(repeated(layer, 4), 4), {.min_nodes = 6})
        .root()
        .calls.size();
  };
  EXPECT_EQ(calls(Target::functions({}), "n3"), 4);
  EXPECT_EQ(calls(Target::functions({}), "n0"), 3);
  EXPECT_EQ(calls(Target::exported(), "n3"), 0);
}

TEST(Functions, AResultThatOnlyLendsItsSizesIsDetached) {
  const std::string layers = repeated(layer_with("m$ = aten.mul(d$, w); l$ = aten.sqrt(m$)"), 4);
  const auto detached = [&](const std::string& use) {
    const std::string uses = repeated("k$ = " + use + "(x4, l$)", 4);
    const std::string text = model_of(layers + uses, 4) + ", k0, k1, k2, k3";
    return plan_for(training_functions, "input w: float32[4] grad\n" + text)
        .graphs[0]
        .detached_results;
  };
  EXPECT_THAT(detached("aten.expand_as"), ElementsAre(0));
  EXPECT_THAT(detached("aten.mul"), IsEmpty());
}

TEST(Functions, ASparseGradientCrossesNoBoundary) {
  const auto layout = [](const std::string& table, const std::string& sparse) {
    const std::string layer =
        "t$ = aten.embedding(" + table + ", rows, sparse=" + sparse + "); m$ = aten.add(d$, t$)";
    return layout_of(plan_for(
        training_functions, "input w: float32[9, 4] grad; input rows: int64[1]\n" +
                                model_of("v = aten.exp(w)\n" + repeated(layer_with(layer), 3), 3)));
  };
  EXPECT_EQ(layout("v", "False"), "[12] 11 11");
  EXPECT_EQ(layout("w", "True"), "[12] 11 11");
  EXPECT_EQ(layout("v", "True"), "[34]");
}

TEST(Functions, PiecesBecomeBodiesOfTheDriver) {
  const TextProgram parsed(
      model_of("p = aten.erf(x0); q = aten.ceil(p)\n" + repeated(layer_with(), 3), 3) + ", q");
  Plan plan = plan_folding(parsed.program, propagate(parsed.program), Target::functions({}));
  const Applied applied = apply_with_pieces(parsed.program, plan);
  verify(applied.program);
  EXPECT_EQ(layout_of(plan), "2 10 10 10");
  EXPECT_EQ(applied.program.root().nodes().size(), 4);
  EXPECT_EQ(bodies_of(applied.analysis), "10x3");
}

TEST(BodyKey, ComparesProgramsOfDifferentContexts) {
  const auto key = [](const std::string& name, const std::string& bounds) {
    const TextProgram parsed(
        fmt::format("input {0}: float32[4]\ny = aten.clamp({0}, {1})\nreturn y", name, bounds));
    return body_key(parsed.program, parsed.program.root_id());
  };
  EXPECT_EQ(key("x", "min=0.0"), key("other", "min=0.0"));
  for (const char* bounds : {"max=0.0", "min=-0.0", "min=0", "min=0.5"})
    EXPECT_NE(key("x", "min=0.0"), key("x", bounds)) << bounds;
}

TEST(Lifting, OnlyFunctionsTakeProbabilitiesIndicesAndOffsets) {
  for (const char* middle : {"k$ = aten.dropout(d$, 0.^, True); m$ = aten.abs(k$)",
                             "k$ = aten.select.int(rows, 0, $); m$ = aten.add(d$, k$)"}) {
    const std::string text = "input rows: float32[6, 4]\n" + stacked(middle);
    const FoldOptions options{.lift_numbers = true};
    EXPECT_EQ(layout_of(plan_for(Target::functions({}), text, options)), "11 11 11 11 11 11")
        << middle;
    for (const PlannedGraph& graph : plan_for(Target::exported(), text, options).graphs)
      EXPECT_THAT(graph.lifted, IsEmpty()) << middle;
  }
}

TEST(Lifting, ANumberThatDiffersBecomesAnOperandOnlyWhenAsked) {
  const TextProgram parsed(stacked("k$ = aten.mul(d$, $.5); m$ = aten.add(k$, 2)"));
  EXPECT_NE(bodies_of(analyze(parsed.program)), "11x6");
  const Folded folded = fold(parsed.program, {.lift_numbers = true});
  verify(folded.program);
  EXPECT_EQ(bodies_of(folded.analysis), "11x6");
  EXPECT_EQ(folded.analysis.bodies[0].operands, 2);
  EXPECT_THAT(print_program(folded.program), HasSubstr("aten.scalar_tensor(5.5, dtype=float64"));
  EXPECT_THAT(propagate(folded.program).failures, IsEmpty());
}

TEST(Lifting, LeavesANumberThatWouldChangeTheResult) {
  for (const char* middle :
       {"t$ = aten.sum(d$); k$ = aten.mul(t$, $.5); m$ = aten.add(d$, k$)",
        "t$ = aten.argmax(d$, 0); k$ = aten.mul(t$, $.5); m$ = aten.add(d$, k$)",
        "m$ = aten.add(d$, $.5, alpha=2)", "m$ = aten.pow.Tensor_Scalar(d$, $.5)"}) {
    const Plan plan = plan_for({}, stacked(middle), {.lift_numbers = true});
    for (const PlannedGraph& graph : plan.graphs) EXPECT_THAT(graph.lifted, IsEmpty()) << middle;
  }
}

}  // namespace
}  // namespace refold::detail
