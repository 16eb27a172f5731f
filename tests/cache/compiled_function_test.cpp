#include "refold/cache/compiled_function.h"

#include <thread>

#include "cache/allocation_counter.h"
#include "observers.h"
#include "refold/cache/compile_report.h"

namespace refold {
namespace {

using Wrapped = CompiledFunction<std::string()>;

/// Two matrices and a constant.
struct ExampleCall {
  explicit ExampleCall(int64_t rows = 4, int64_t columns = 3)
      : sizes{rows, columns}, strides{columns, 1} {}

  operator CallInputs() const { return {inputs, settings}; }

  std::array<SymInt, 2> sizes, strides;
  std::array<CallInput, 3> inputs{CallInput::tensor("x", {.sizes = sizes, .strides = strides}, 1),
                                  CallInput::tensor("y", {.sizes = sizes, .strides = strides}, 2),
                                  CallInput::constant("scale", 1)};
  Settings settings;
};

class CompileCacheTest : public ::testing::Test {
 protected:
  Wrapped wrap(CompileOptions options = {},
               const std::function<void(CompileRequest&)>& while_compiling = {},
               const std::function<void()>& while_running = {},
               const StackFrame& definition = {"f", "model.py", 3}) {
    const auto compile = [=, this](CompileRequest& request) -> Wrapped::Artifact {
      ++compiles;
      if (while_compiling) while_compiling(request);
      return [=, shape = to_string(request.inputs()[0], request.mode().shapes())] {
        if (while_running) while_running();
        return std::string(shape);
      };
    };
    return {context, Function(definition), [] { return "uncompiled"; }, compile,
            std::move(options)};
  }

  std::string why(const std::function<void(ExampleCall&)>& change) {
    Wrapped function = wrap();
    function.call(ExampleCall());
    ExampleCall other;
    change(other);
    const auto reason = function.explain_miss(other);
    return !reason ? "a hit"
                   : reason->input + ' ' + reason->field + ' ' + reason->old_value + ' ' +
                         reason->new_value;
  }

  Context context;
  int compiles = 0;
};

TEST_F(CompileCacheTest, ASizeThatChangedBecomesSymbolic) {
  CapturedLogs logs("recompiles");
  Wrapped function = wrap();
  EXPECT_EQ(function.lookup(ExampleCall(4)), nullptr);
  EXPECT_EQ(function.call(ExampleCall(4)), "float32[4, 3]");
  const std::string symbolic = function.call(ExampleCall(8));
  EXPECT_NE(symbolic, "float32[8, 3]");
  EXPECT_EQ(function.call(ExampleCall(16)), symbolic);
  EXPECT_EQ(compiles, 2);
  EXPECT_THAT(logs.lines, ElementsAre(HasSubstr("x, size(0): was 4, now 8")));
}

TEST_F(CompileCacheTest, EachGuardGivesTheFieldAndBothValues) {
  EXPECT_EQ(why([](ExampleCall&) {}), "a hit");
  EXPECT_EQ(why([](ExampleCall& call) { call.inputs[1].meta.dtype = DType::int8; }),
            "y dtype float32 int8");
  EXPECT_EQ(why([](ExampleCall& call) { call.inputs[0].meta.requires_grad = true; }),
            "x requires_grad False True");
  EXPECT_EQ(why([](ExampleCall& call) { call.strides[0] = 6; }), "x stride(0) 3 6");
  EXPECT_EQ(why([](ExampleCall& call) { call.inputs[1].storage = 1; }),
            "y storage its own shared with x");
  EXPECT_EQ(why([](ExampleCall& call) { call.inputs[2].value = 1.0; }), "scale value 1 1.0");
  EXPECT_EQ(why([](ExampleCall& call) { call.settings.grad_enabled = false; }),
            "settings grad_enabled True False");
}

TEST_F(CompileCacheTest, TheReasonComesFromTheClosestEntry) {
  Wrapped function = wrap();
  ExampleCall half;
  half.inputs[0].meta.dtype = half.inputs[1].meta.dtype = DType::float16;
  function.call(half);
  function.call(ExampleCall());
  half.inputs[2].value = 2;
  EXPECT_EQ(function.explain_miss(half)->input, "scale");
}

TEST_F(CompileCacheTest, ShapeGuardsMadeWhileCompilingAreChecked) {
  Wrapped function =
      wrap({.dynamic_sizes = {"x.size(0)", "y.size(0)"}}, [](CompileRequest& request) {
        FakeMode& mode = request.mode();
        decide(mode.shapes().size(mode.meta(request.inputs()[0].tensor()).sizes[0]) > 10);
      });
  function.call(ExampleCall(4));
  EXPECT_NE(function.lookup(ExampleCall(10)), nullptr);
  EXPECT_EQ(function.lookup(ExampleCall(11)), nullptr);
}

TEST_F(CompileCacheTest, APredicateIsAGuard) {
  bool is_training = true;
  Wrapped function = wrap({}, [&](CompileRequest& request) {
    request.guard("training", [&](const CallInputs&) { return is_training; });
  });
  function.call(ExampleCall());
  is_training = false;
  EXPECT_EQ(function.explain_miss(ExampleCall())->field, "training");
}

TEST_F(CompileCacheTest, AHitAllocatesNothingAndRunsNoHook) {
  int hooks = 0;
  const Registration hook = add_user_context_hook([&] { return std::to_string(++hooks); });
  Wrapped function = wrap({.dynamic_sizes = {"x.size(0)", "y.size(0)"}});
  function.call(ExampleCall(4));
  const ExampleCall other(9);
  const size_t before = testing::allocation_count();
  const bool is_hit = function.lookup(other) != nullptr;
  EXPECT_EQ(testing::allocation_count(), before);
  EXPECT_TRUE(is_hit);
  function.call(other);
  EXPECT_EQ(hooks, 1);
}

TEST_F(CompileCacheTest, AtTheLimitOnlyAFullGraphFails) {
  CapturedLogs logs;
  Wrapped lenient = wrap();
  Wrapped strict = wrap({.full_graph = true});
  ExampleCall call;
  for (int scale = 0; scale < 8; ++scale) {
    call.inputs[2].value = scale;
    EXPECT_EQ(lenient.call(call), strict.call(call));
  }
  call.inputs[2].value = 8;
  EXPECT_EQ(lenient.call(call), "uncompiled");
  EXPECT_THAT(logs.lines, ElementsAre(HasSubstr("recompile limit of 8")));
  EXPECT_THROW(strict.call(call), LimitError);
}

TEST_F(CompileCacheTest, AFailureLeavesNoEntryAndARestartTakesTheNextAttempt) {
  std::vector<uint32_t> attempts;
  Wrapped function = wrap({}, [&](CompileRequest& request) {
    attempts.push_back(*request.id().attempt);
    if (attempts.size() == 1) throw ShapeError("not yet");
    if (attempts.size() == 2) request.restart("once more");
  });
  EXPECT_THROW(function.call(ExampleCall()), ShapeError);
  EXPECT_EQ(function.size(), 0);
  function.call(ExampleCall());
  EXPECT_THAT(attempts, ElementsAre(0, 0, 1));
}

TEST_F(CompileCacheTest, TheRecordHasTheCountsAndTheReason) {
  MetricFields fields;
  const Registration sink =
      add_metrics_sink([&](const MetricsRecord& record) { fields = record.fields; });
  Wrapped function = wrap({}, [](CompileRequest& request) {
    // One of the front end's own counts no call again.
    const DispatchMetrics counted(request.mode().context());
    for (int call = 0; call < 3; ++call) request.mode().call("aten.relu", {request.inputs()[0]});
  });
  function.call(ExampleCall(4));
  function.call(ExampleCall(5));
  EXPECT_EQ(fields.at("dispatch_cache_hits"), MetricValue(int64_t{2}));
  EXPECT_EQ(fields.at("dispatch_cache_misses"), MetricValue(int64_t{1}));
  EXPECT_THAT(std::get<std::string>(fields.at("recompile_reason")), HasSubstr("was 4, now 5"));
  EXPECT_GT(std::get<double>(fields.at("backend_compile_time_s")), 0);
}

TEST_F(CompileCacheTest, TheFullGraphPolicyBelongsToTheWrapper) {
  Wrapped inner = wrap({}, {}, {}, {"inner"});
  std::string inner_result;
  const auto call_inner = [&] { inner_result = inner.call(ExampleCall()); };
  Wrapped strict = wrap({.full_graph = true}, {}, call_inner, {"outer"});
  EXPECT_THAT(error_of<UsageError>([&] { strict.call(ExampleCall()); }),
              AllOf(HasSubstr("inner"), HasSubstr("outer")));
  wrap({.full_graph = true, .nested_compile = NestedCompile::skip}, {}, call_inner)
      .call(ExampleCall());
  EXPECT_EQ(inner_result, "uncompiled");
  wrap({}, {}, call_inner, {"outer"}).call(ExampleCall());
  EXPECT_EQ(inner_result, "float32[4, 3]");
  // It would not compile any more.
  EXPECT_NO_THROW(strict.call(ExampleCall()));
}

TEST_F(CompileCacheTest, TenThousandCompilesDoNotGrowTheContext) {
  const auto compile = [&] {
    FakeMode mode(context);
    const SymInt batch = mode.shapes().create_symbol("batch", {.hint = 4, .min = 2});
    const FakeTensor x = mode.call("aten.relu", {mode.tensor({batch, 8}, DType::float32)}).tensor();
    mode.call("aten.view", {x, Argument::list({-1, 4})});
    return context.interned_bytes() + mode.cache().stats().bytes;
  };
  const size_t first = compile();
  for (int turn = 0; turn < 10'000; ++turn) compile();
  EXPECT_EQ(compile(), first);
}

class Profiles : public CompileCacheTest {
 protected:
  CompileOptions job(std::string id) {
    return {.job_id = std::move(id), .profile_store = directory_profile_store(folder.path)};
  }
  void learn(CompileOptions options) {
    Wrapped function = wrap(std::move(options));
    function.call(ExampleCall(4));
    function.call(ExampleCall(8));
  }
  bool starts_dynamic(CompileOptions options, const StackFrame& definition = {"f", "model.py", 3}) {
    return wrap(std::move(options), {}, {}, definition).call(ExampleCall(4)) != "float32[4, 3]";
  }

  ScratchFolder folder;
};
using ProfileThreads = Profiles;

TEST_F(Profiles, SurviveMovedLinesButAreKeptByJobAndFunction) {
  learn(job(""));
  EXPECT_THAT(folder.files(), IsEmpty());
  learn(job("nightly"));
  EXPECT_TRUE(starts_dynamic(job("nightly"), {"f", "model.py", 40}));
  EXPECT_FALSE(starts_dynamic(job("nightly"), {"g", "model.py", 3}));
  EXPECT_FALSE(starts_dynamic(job("other")));
  CompileOptions renamed = job("nightly");
  renamed.profile_key = "model.py:f";
  EXPECT_TRUE(starts_dynamic(renamed, {"g", "moved.py", 3}));
}

TEST_F(Profiles, VersionOneIsRead) {
  std::ofstream(folder.path / "old.json")
      << R"j({"format": "refold-profile", "version": 1, "functions": {"model.py:f": {"dynamic": ["x.size(0)"]}}})j";
  EXPECT_TRUE(starts_dynamic(job("old")));
}

TEST_F(Profiles, ADamagedFileIsSetAside) {
  CapturedLogs logs;
  std::ofstream(folder.path / "job.json") << "{\"format\": ";
  learn(job("job"));
  EXPECT_THAT(logs.lines, ElementsAre(HasSubstr("job.json.damaged")));
  EXPECT_EQ(contents_of(folder.path / "job.json.damaged"), "{\"format\": ");
  EXPECT_TRUE(starts_dynamic(job("job")));
}

TEST_F(Profiles, AJobIdIsNoPath) {
  learn(job("../up"));
  EXPECT_THAT(folder.files(), Contains("%2E%2E%2Fup.json"));
}

TEST_F(ProfileThreads, ConcurrentMergesLoseNothing) {
  {
    const auto merge = [&](const std::string& name) {
      for (int size = 0; size < 10; ++size)
        directory_profile_store(folder.path)->merge("job", {{{name, {std::to_string(size)}}}});
    };
    const std::jthread first(merge, "f");
    const std::jthread second(merge, "g");
  }
  const Profile merged = directory_profile_store(folder.path)->load("job");
  EXPECT_EQ(merged.dynamic_sizes.at("f").size() + merged.dynamic_sizes.at("g").size(), 20);
}

using FullGraphThreads = CompileCacheTest;

TEST_F(FullGraphThreads, AnotherThreadMayCompileMeanwhile) {
  std::string result;
  wrap({.full_graph = true}, {}, [&] {
    std::jthread([&] { result = wrap().call(ExampleCall()); }).join();
  }).call(ExampleCall());
  EXPECT_EQ(result, "float32[4, 3]");
}

TEST_F(CompileCacheTest, AnInputMarksItsOwnSizesDynamicOrStatic) {
  ExampleCall marked;
  marked.inputs[0].dynamic_dimensions = 0b01;
  EXPECT_EQ(wrap().call(marked), "float32[s0, 3]");

  Wrapped function = wrap({}, {}, {}, {"g", "model.py", 9});
  for (const int64_t rows : {4, 5, 6}) {
    ExampleCall call(rows);
    call.inputs[0].is_static = true;
    EXPECT_EQ(function.call(call), "float32[" + std::to_string(rows) + ", 3]");
  }
}

TEST_F(CompileCacheTest, AGuardThatExplainsItselfGivesTheReasonBeforeOtherGuards) {
  int layers = 2;
  Wrapped function = wrap({}, [&](CompileRequest& request) {
    request.guard(
        "layers", [&, then = layers](const CallInputs&) { return layers == then; },
        [&, then = layers](const CallInputs&) {
          return RecompileReason{.input = "model",
                                 .field = "layers",
                                 .old_value = std::to_string(then),
                                 .new_value = std::to_string(layers)};
        });
  });
  function.call(ExampleCall());
  EXPECT_FALSE(function.explain_miss(ExampleCall()));
  EXPECT_EQ(function.explain_miss(ExampleCall(8))->input, "x");
  layers = 3;
  for (const int64_t rows : {4, 8}) {
    EXPECT_THAT(to_string(*function.explain_miss(ExampleCall(rows))),
                HasSubstr("model, layers: was 2, now 3 (closest entry ["));
  }
  function.call(ExampleCall());
  EXPECT_EQ(compiles, 2);
}

TEST_F(CompileCacheTest, LookupOrCompileGivesTheArtifactWithoutRunningIt) {
  int runs = 0;
  Wrapped function = wrap({.recompile_limit = 1}, {}, [&] { ++runs; });
  const auto artifact = function.lookup_or_compile(ExampleCall());
  EXPECT_EQ(function.lookup_or_compile(ExampleCall()), artifact);
  EXPECT_EQ(compiles, 1);
  EXPECT_EQ(runs, 0);
  EXPECT_EQ((*artifact)(), "float32[4, 3]");
  const CapturedLogs limit_warning("");
  EXPECT_EQ(function.lookup_or_compile(ExampleCall(8)), nullptr);
}

TEST_F(CompileCacheTest, ADraftFindsItsOwnInputsAndAReuseIsNoCompile) {
  CompileOptions options;
  options.recompile_limit = 1;
  Wrapped function = wrap(options);
  const ExampleCall example, taller(8);
  CallInputs found = example;
  int state = 0;
  const auto trace = [&](DraftCost cost) {
    CompileRequest draft = function.draft({});
    for (const CallInput& input : found.inputs) draft.add_input(input);
    draft.find_inputs_with(
        {[&, traced = state](const CallInputs&) { return state == traced ? &found : nullptr; },
         [](const CallInputs&) { return std::pair(RecompileReason{"state", "value"}, 0.5); }});
    return function.finish(draft, found, cost);
  };
  const auto first = trace(DraftCost::compile);
  EXPECT_EQ(function.lookup({}), first);

  state = 1;
  EXPECT_EQ(function.lookup({}), nullptr);
  EXPECT_THAT(function.draft({}).miss(),
              ::testing::Optional(::testing::Field(&RecompileReason::input, "state")));
  EXPECT_NE(trace(DraftCost::reuse), nullptr);

  state = 0;
  EXPECT_EQ(function.lookup({}), first);
  found = taller;
  EXPECT_EQ(function.lookup({}), nullptr);
  const CapturedLogs limit_warning("");
  EXPECT_EQ(trace(DraftCost::compile), nullptr);
}

}  // namespace
}  // namespace refold
