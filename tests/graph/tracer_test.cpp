#include "refold/graph/tracer.h"

#include "observers.h"
#include "refold/graph/fold.h"
#include "refold/graph/text_form.h"
#include "refold/graph/verify.h"
#include "refold/logging/metrics.h"

namespace refold {
namespace {

class Tracing : public ::testing::Test {
 protected:
  Value scaled(std::string_view function, const Value& value, const Argument& factor) {
    const LocationScope line(mode, {.source = "model.py:41"});
    return trace.region(function, {value},
                        [&](Tracer& t, auto in) { return t.call("aten.mul", {in[0], factor}); });
  }

  Context context;
  FakeMode mode{context};
  Tracer trace{mode};
  Value x = trace.input("x", {2, 3}, DType::float32);
};

TEST_F(Tracing, EqualBodiesAreOneWhicheverFunctionTheyCameFrom) {
  scaled("f", scaled("g", scaled("f", x, double{NAN}), double{NAN}), double{NAN});
  EXPECT_EQ(trace.bodies().size(), 1);
  for (const Argument& factor :
       {Argument(1), Argument(1.0), Argument(true), Argument(0.0), Argument(-0.0)})
    scaled("f", x, factor);
  EXPECT_EQ(trace.bodies().size("f"), 6);
}

TEST_F(Tracing, AnOuterRegionDiffersWhenItsInnerOneDoes) {
  for (const double factor : {0.5, 0.5, 0.25}) {
    trace.region("outer", {x}, [&](Tracer&, auto in) { return scaled("inner", in[0], factor); });
  }
  EXPECT_EQ(trace.bodies().size("outer"), 2);
}

TEST_F(Tracing, OneOperandTwiceIsNotTwoOperands) {
  const Value y = trace.input("y", {2, 3}, DType::float32);
  for (const Value& second : {x, y}) {
    trace.region("f", {x, second},
                 [](Tracer& t, auto in) { return t.call("aten.add_", {in[0], in[1]}); });
  }
  EXPECT_EQ(trace.bodies().size(), 2);
}

TEST_F(Tracing, CapturedValuesAndTensorConstantsBecomeOperands) {
  Value h = x;
  for (const double number : {1.0, 2.0}) {
    const Argument contents = number;
    const FakeTensor constant = mode.constant({}, DType::float32, {&contents, 1});
    h = trace.region("f", {}, [&](Tracer& t, auto) { return t.call("aten.mul", {h, constant}); });
  }
  const Program program = trace.finish({h});
  verify(program);
  EXPECT_EQ(trace.bodies().size(), 1);
  EXPECT_EQ(program.graph(program.graphs()[0]).inputs().size(), 2);
}

TEST_F(Tracing, TheLogSaysWhatWasInstalledReusedAndWhy) {
  CapturedLogs logs("hierarchical_compile");
  scaled("layer", scaled("layer", scaled("layer", x, 0.5), 0.5), 0.25);
  scaled("layer", trace.input("h", {2, 3}, DType::bfloat16), 0.25);
  EXPECT_THAT(
      logs.lines,
      ElementsAre(
          HasSubstr("layer: installed body subgraph_0; it now has 1 body"),
          HasSubstr("layer: reused body subgraph_0"), HasSubstr("subgraph_1; it now has 2 bodies"),
          HasSubstr("argument other: 0.5 (mul at model.py:41) against 0.25 (mul at model.py:41)"),
          HasSubstr("3 bodies"),
          AllOf(HasSubstr("dtype: float32"), HasSubstr("against bfloat16"))));
}

TEST_F(Tracing, FoldingKeepsARegionsNameAndCountsNoCallAgain) {
  MetricFields fields;
  const Registration sink =
      add_metrics_sink([&](const MetricsRecord& record) { fields = record.fields; });
  CapturedLogs logs("hierarchical_compile");
  {
    const MetricsScope scope;
    const Program program = trace.finish({scaled("layer", scaled("layer", x, 0.5), 0.5)});
    logs.lines.clear();
    fold(program);
  }
  EXPECT_THAT(logs.lines, Contains(HasSubstr("layer: reused body subgraph_0 for ")));
  EXPECT_EQ(fields.at("bodies_installed"), MetricValue(int64_t{1}));
  EXPECT_EQ(fields.at("bodies_reused"), MetricValue(int64_t{1}));
}

TEST_F(Tracing, ARegionThatFailsLeavesNoMark) {
  EXPECT_THROW(trace.region("f", {x},
                            [](Tracer& t, auto in) {
                              return t.call("aten.mm", {t.call("aten.relu", {in[0]}), in[0]});
                            }),
               ShapeError);
  EXPECT_EQ(trace.bodies().size(), 0);
  EXPECT_THAT(trace.finish({x}).root().nodes(), IsEmpty());
}

TEST_F(Tracing, BothBranchesTakeWhatEitherCaptures) {
  const Value y = trace.input("y", {2, 3}, DType::float32);
  const Value z = trace.input("z", {4, 3}, DType::float32);
  const std::vector<Value> results = trace.cond(
      trace.input("p", {}, DType::boolean), {x},
      [&](auto in) { return std::vector{trace.call("aten.add", {in[0], y})}; },
      [&](auto) { return std::vector{trace.call("aten.relu", {z})}; });
  EXPECT_TRUE(mode.meta(results[0].tensor()).sizes[0].is_symbolic());
  const Program program = trace.finish(results);
  for (const GraphId id : program.graphs()) {
    EXPECT_EQ(program.graph(id).inputs().size(), id == program.root_id() ? 4 : 3);
  }
  EXPECT_TRUE(propagate(program).failures.empty());
}

TEST_F(Tracing, ACarriedIntegerIsUnknownInTheLoop) {
  const std::vector<Value> results = trace.while_loop(
      {Value::of(0), x},
      [&](auto in) {
        EXPECT_TRUE(in[0].fake().is_symbolic_scalar());
        return std::vector{trace.call("_operator.lt", {in[0], 3})};
      },
      [&](auto in) {
        return std::vector{trace.call("_operator.add", {in[0], 1}),
                           trace.call("aten.mul", {in[1], x})};
      });
  EXPECT_TRUE(propagate(trace.finish(results)).failures.empty());
}

TEST_F(Tracing, AssumedResultsAreRecordedAndCounted) {
  const std::array<std::string_view, 1> names{""};
  const Argument given = mode.tensor({5}, DType::int64);
  trace.label_nodes(7, context.intern(Argument("note")));
  const Value result = trace.assume(context.unknown_operator("my.op", names), {x}, {&given, 1})[0];
  EXPECT_EQ(mode.cache().stats().bypasses(BypassReason::no_rule), 1);
  const Program program = trace.finish({result});
  const Graph& root = program.root();
  EXPECT_EQ(root.label(NodeId{0}).tag, 7);
  EXPECT_EQ(context.constant(root.nodes()[0].annotation).text(), "note");
  const ValueId id = root.nodes()[0].result();
  EXPECT_EQ(trace.values()[root.label(id).tag], trace.facts().value(id));
  EXPECT_EQ(propagate(program).value(id).tensor().meta, given.tensor().meta);
}

TEST_F(Tracing, ARepeatGivesTheProgramOfTracingEachLayer) {
  const auto model = [&](bool repeats, int& traces) {
    Tracer t(mode);
    Value h = t.input("x", {2, 3}, DType::float32);
    const Value mask = t.input("mask", {3}, DType::float32);
    for (int layer = 0; layer < 5; ++layer) {
      const Value w = t.input("w" + std::to_string(layer), {3, 3}, DType::float32);
      if (repeats && layer > 0) {
        h = t.repeat(t.last_region(), {h, w})[0];
        continue;
      }
      h = t.region("layer", {h, w}, [&](Tracer&, auto in) {
        ++traces;
        return t.call("aten.mul", {t.call("aten.mm", {in[0], in[1]}), mask});
      });
    }
    return t.finish({h});
  };
  int traces = 0;
  const CacheStats before = mode.cache().stats();
  const Program quick = model(true, traces);
  EXPECT_EQ(traces, 1);
  // The body's two calls, and one run of it. Each later repeat is a single hit.
  EXPECT_EQ(mode.cache().stats().hits - before.hits, 2 + 3);
  verify(quick);
  EXPECT_EQ(print_program(quick), print_program(model(false, traces)));
}

TEST_F(Tracing, ARepeatWritesToAndViewsItsOwnOperands) {
  const Value y = trace.input("y", {2, 3}, DType::float32);
  trace.region("f", {x}, [](Tracer& t, auto in) {
    return t.call("aten.t", {t.call("aten.relu_", {in[0]})});
  });
  const Value view = trace.repeat(trace.last_region(), {y})[0];
  EXPECT_EQ(view.tensor().storage, y.tensor().storage);
  EXPECT_THAT(trace.facts().written(NodeId{1}), ElementsAre(y.tensor().storage));
}

TEST_F(Tracing, ARepeatHasItsOwnSizesFromData) {
  const Value first =
      trace.region("f", {x}, [](Tracer& t, auto in) { return t.call("aten.nonzero", {in[0]}); });
  const Value second = trace.repeat(trace.last_region(), {x})[0];
  EXPECT_NE(mode.meta(first.tensor()).sizes[0], mode.meta(second.tensor()).sizes[0]);
}

TEST_F(Tracing, ARepeatRefusesWhateverTheCallbackCouldHaveToldApart) {
  EXPECT_THROW(trace.last_region(), UsageError);
  const Value y = trace.input("y", {2, 3}, DType::float32);
  const Value captured = trace.input("captured", {3, 3}, DType::float32);
  const Value one = Value::of(1);
  trace.region("f", {x, y, one}, [&](Tracer& t, auto in) {
    return t.call("aten.mm", {t.call("aten.add", {in[0], in[1]}), captured});
  });
  const TracedRegion region = trace.last_region();
  const auto refusal = [&](const std::vector<Value>& operands) -> std::string {
    const size_t nodes = trace.facts().nodes.size();
    const bool can = trace.can_repeat(region, operands);
    try {
      trace.repeat(region, operands);
      EXPECT_TRUE(can);
      return "";
    } catch (const UsageError& error) {
      EXPECT_FALSE(can);
      EXPECT_EQ(trace.facts().nodes.size(), nodes);
      return error.what();
    }
  };
  EXPECT_EQ(refusal({y, x, one}), "");
  EXPECT_THAT(refusal({x, y}),
              HasSubstr("f cannot be repeated: it took 3 operands, and now has 2"));
  EXPECT_THAT(refusal({x, trace.input("half", {2, 3}, DType::float16), one}),
              AllOf(HasSubstr("operand 1 was float32[2, 3]"), HasSubstr("is now float16[2, 3]")));
  EXPECT_THAT(refusal({x, trace.call("aten.t", {trace.input("t", {3, 2}, DType::float32)}), one}),
              HasSubstr("with strides [1, 2]"));
  EXPECT_THAT(refusal({x, trace.input("g", {2, 3}, DType::float32, true), one}),
              HasSubstr("requires_grad"));
  EXPECT_THAT(refusal({x, y, Value::of(1.0)}), HasSubstr("operand 2 was 1, and is now 1.0"));
  EXPECT_THAT(refusal({x, x, one}), HasSubstr("operand 1 now shares storage with operand 0"));
  const Value guessed = trace.call("aten.relu", {y});
  trace.doubt_layout(guessed);
  EXPECT_THAT(refusal({x, guessed, one}), HasSubstr("now depend on a kernel"));
  {
    const SettingsScope no_grad(mode, {.grad_enabled = false});
    EXPECT_THAT(refusal({x, y, one}), HasSubstr("the settings"));
  }
  trace.call("aten.t_", {captured});
  EXPECT_THAT(refusal({x, y, one}), HasSubstr("the captured captured was"));
  EXPECT_THROW(Tracer(mode).repeat(region, {}), UsageError);
}

TEST_F(Tracing, ARegionThatReadAConstantOrOutlivedACaptureIsNotRepeated) {
  const auto number = [&](int64_t value) {
    return trace.call("aten.full", {Argument::list({}), value});
  };
  trace.region("scale", {number(2)},
               [&](Tracer& t, auto in) { return t.call("aten.mul", {x, in[0]}); });
  EXPECT_TRUE(trace.can_repeat(trace.last_region(), {number(3)}));
  trace.region("read", {number(2)}, [&](Tracer& t, auto in) {
    return t.call("aten.mul", {x, t.call("aten.item", {in[0]}).fake().integer()});
  });
  EXPECT_FALSE(trace.can_repeat(trace.last_region(), {number(3)}));

  std::optional<TracedRegion> inner;
  trace.region("outer", {x}, [&](Tracer& t, auto in) {
    t.region("inner", {}, [&](Tracer&, auto) { return t.call("aten.relu", {in[0]}); });
    inner = t.last_region();
    return t.repeat(*inner, {});
  });
  EXPECT_FALSE(trace.can_repeat(*inner, {}));
}

TEST_F(Tracing, AGuessAtAKernelLastsUntilALayoutIsFixed) {
  const auto attend = [&](const Value& q) {
    return trace.call("aten.scaled_dot_product_attention", {q, q, q});
  };
  const Value on_cpu = trace.input("cpu", {2, 4, 6, 8}, DType::float16);
  EXPECT_TRUE(trace.has_known_layout(attend(on_cpu)));

  const SettingsScope on_cuda(mode, {.default_device = {DeviceKind::cuda, 0}});
  const Value q = trace.input("q", {2, 4, 6, 8}, DType::float16);
  const Value w = trace.input("w", {8, 8}, DType::float16);
  const Value guessed = trace.call("aten.transpose.int", {attend(q), 1, 2});
  EXPECT_FALSE(trace.has_known_layout(guessed));
  EXPECT_FALSE(trace.has_known_layout(trace.call("aten.cat", {{guessed, guessed}})));
  EXPECT_TRUE(trace.has_known_layout(trace.call("aten.contiguous", {guessed})));
  EXPECT_TRUE(trace.has_known_layout(trace.call("aten.linear", {guessed, w})));
  EXPECT_TRUE(trace.has_known_layout(trace.call("aten.add_", {q, attend(q)})));

  const Value filter = trace.input("filter", {4, 4, 1, 1}, DType::float16);
  const Value last =
      trace.call("aten.contiguous", {q}, {{"memory_format", MemoryFormat::channels_last}});
  EXPECT_TRUE(trace.has_known_layout(trace.call("aten.conv2d", {q, filter})));
  EXPECT_FALSE(trace.has_known_layout(trace.call("aten.conv2d", {last, filter})));

  // It passes into and out of bodies.
  trace.region("in", {guessed}, [&](Tracer& t, auto in) {
    EXPECT_FALSE(t.has_known_layout(in[0]));
    return t.call("aten.contiguous", {in[0]});
  });
  EXPECT_TRUE(trace.has_known_layout(trace.repeat(trace.last_region(), {guessed})[0]));
  EXPECT_FALSE(trace.has_known_layout(
      trace.region("out", {q}, [&](Tracer&, auto in) { return attend(in[0]); })));
  EXPECT_FALSE(trace.has_known_layout(trace.repeat(trace.last_region(), {q})[0]));
  EXPECT_FALSE(trace.has_known_layout(trace.cond(
      trace.input("p", {}, DType::boolean), {q},
      [&](auto in) { return std::vector{attend(in[0])}; },
      [&](auto in) { return std::vector{trace.call("aten.relu", {in[0]})}; })[0]));
}

}  // namespace
}  // namespace refold
