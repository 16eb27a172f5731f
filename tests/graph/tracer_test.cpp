#include "refold/graph/tracer.h"

#include "observers.h"
#include "refold/graph/fold.h"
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

}  // namespace
}  // namespace refold
