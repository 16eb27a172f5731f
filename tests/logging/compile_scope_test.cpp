#include "refold/logging/compile_scope.h"

#include <thread>

#include "observers.h"
#include "refold/logging/trace.h"

namespace refold {
namespace {

using Strings = std::set<std::string>;

class Records : public ::testing::Test {
 protected:
  template <class T>
  T last(const char* field) const {
    return std::get<T>(records.back().fields.at(field));
  }

  std::mutex mutex;
  std::vector<MetricsRecord> records;
  Registration sink = add_metrics_sink([this](const MetricsRecord& record) {
    const std::lock_guard lock(mutex);
    records.push_back(record);
  });
  Function function{{"f", "model.py", 3}};
};
using RecordThreads = Records;

TEST(CompileIds, PrintAndParseAsTlparseShowsThem) {
  const std::pair<CompileId, const char*> cases[] = {{{{}, 0, 1, 0}, "[0/1]"},
                                                     {{{}, 0, 1, 2}, "[0/1_2]"},
                                                     {{3, 0, 1, 0}, "[!3/0/1]"},
                                                     {{3, {}, {}, {}}, "[!3/-/-]"}};
  for (const auto& [id, text] : cases) {
    EXPECT_EQ(to_string(id), text);
    EXPECT_EQ(CompileId::parse(text), id);
    EXPECT_EQ(CompileId::parse(id.directory_name()), id);
  }
  EXPECT_EQ(cases[0].first.directory_name(), "-_0_1_0");
  EXPECT_THROW(CompileId::parse("[0/x]"), FormatError);
}

TEST_F(Records, AFunctionHasOneFrameAndEachCompileTheNextId) {
  const CompileId first = CompileScope(function).id();
  EXPECT_NE(CompileScope(Function({"g"})).id().frame_id, first.frame_id);
  const CompiledAutogradScope autograd(3);
  CapturedLogs logs("guards");
  CompileScope second(function);
  second.restart("why not");
  REFOLD_LOG(channels::guards, "inside");
  EXPECT_EQ(second.id(), (CompileId{3, first.frame_id, 1, 1}));
  EXPECT_THAT(logs.lines, ElementsAre(HasSubstr(to_string(second.id()))));
}

TEST_F(Records, NestedScopesEmitOneRecord) {
  {
    const MetricsScope outer;
    metrics::set("backend", std::string("toy"));
    metrics::increment("passes");
    {
      const MetricsScope inner;
      const ScopedTimer timer("lowering_s");
      metrics::increment("passes", 2);
      metrics::add_to_set("ops", "add");
      metrics::update({{"backend", std::string("other")}});
    }
    EXPECT_THAT(records, IsEmpty());
  }
  ASSERT_EQ(records.size(), 1);
  EXPECT_EQ(last<int64_t>("passes"), 3);
  EXPECT_EQ(last<std::string>("backend"), "other");
  EXPECT_EQ(last<Strings>("ops"), Strings{"add"});
  EXPECT_GT(last<double>("lowering_s"), 0);
}

TEST_F(Records, AFailureIsRecordedWithItsError) {
  EXPECT_THROW(CompileScope(function).run([] { throw ShapeError("sizes differ"); }), ShapeError);
  ASSERT_EQ(records.size(), 1);
  EXPECT_EQ(last<std::string>("fail_reason"), "sizes differ");
  EXPECT_THAT(last<std::string>("fail_type"), HasSubstr("ShapeError"));
}

TEST_F(Records, ATimerNeedsAContext) {
  EXPECT_THAT(error_of<UsageError>([] { ScopedTimer("late_s"); }), HasSubstr("late_s"));
}

TEST_F(Records, ABackwardGraphHasItsOwnRecordUnderTheForwardsId) {
  const CompileId forward = CompileScope(function).id();
  CompileScope::backward(forward).run([] { metrics::increment("kernels"); });
  ASSERT_EQ(records.size(), 2);
  EXPECT_TRUE(records[1].is_backward);
  EXPECT_EQ(records[1].compile_id, forward);
}

TEST_F(Records, EventsReachTheirSinks) {
  std::vector<std::string> names;
  const Registration events =
      add_event_sink([&](const Event& event) { names.push_back(event.name); });
  emit_event("autotuned");
  EXPECT_THAT(names, ElementsAre("autotuned"));
}

TEST_F(Records, HooksRunOnceAndAreCutBetweenCharacters) {
  int runs = 0;
  Registration step = add_user_context_hook([&] { return "step " + std::to_string(++runs); });
  const Registration long_one = add_user_context_hook([] { return std::string(255, 'a') + "éé"; });
  CompileScope(function).restart("again");
  EXPECT_EQ(last<Strings>("user_context"), (Strings{"step 1", std::string(255, 'a') + "é"}));
  step.remove();
  CompileScope(function).id();
  EXPECT_EQ(runs, 1);
}

TEST_F(Records, AHooksExceptionReachesTheCaller) {
  const Registration hook =
      add_user_context_hook([]() -> std::string { throw std::range_error("no step"); });
  EXPECT_THROW(CompileScope{function}, std::range_error);
  EXPECT_TRUE(current_compile_id().empty());
}

TEST_F(Records, ATraceStartsAtItsFirstRecordAndIsNamedByRank) {
  const ScratchFolder folder;
  set_trace_directory(folder.path / "trace");
  set_trace_rank(2);
  EXPECT_THAT(folder.files(), IsEmpty());
  CompileScope(function).run(
      [] { trace_artifact("graph", [] { return std::string("a\nV0101 forged"); }); });
  set_logs("");
  CompileScope(function).id();
  EXPECT_THAT(folder.files(), ElementsAre("trace", "trace/dedicated_log_torch_trace_rank_2.log"));
  EXPECT_THAT(contents_of(trace_file()),
              AllOf(HasSubstr("dynamo_start"), HasSubstr("\n\ta\n\tV0101 forged\n")));
  EXPECT_GT(last<double>("structured_logging_overhead_s"), 0);
  set_trace_rank({});
  set_trace_directory("");
}

TEST_F(Records, ATraceThatCannotBeWrittenWarnsOnce) {
  CapturedLogs logs;
  set_trace_directory("/dev/null/trace");
  for (int compile = 0; compile < 2; ++compile)
    EXPECT_EQ(CompileScope(function).run([] { return 1; }), 1);
  EXPECT_THAT(logs.lines, ElementsAre(HasSubstr("/dev/null/trace")));
  set_trace_directory("");
}

TEST_F(RecordThreads, EachThreadHasItsOwnContextAndIds) {
  const ScratchFolder folder;
  set_trace_directory(folder.path);
  {
    const auto compile = [&] {
      for (int turn = 0; turn < 20; ++turn)
        CompileScope(function).run([] { metrics::increment("own"); });
    };
    const std::jthread first(compile);
    const std::jthread second(compile);
  }
  set_trace_directory("");
  Strings ids;
  for (const MetricsRecord& record : records) {
    EXPECT_EQ(std::get<int64_t>(record.fields.at("own")), 1);
    ids.insert(to_string(record.compile_id));
  }
  EXPECT_EQ(ids.size(), 40);
}

}  // namespace
}  // namespace refold
