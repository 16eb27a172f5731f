// A program that follows the manual of release 0.2, and builds and passes there. Never adapt it to
// a change. It runs in this folder.
#include <array>
#include <iostream>
#include <string>
#include <vector>

#include "refold/refold.h"

namespace {

using refold::DType;
using refold::Value;

int failures = 0;

void check(bool holds, const char* claim) {
  if (holds) return;
  std::cerr << "no longer true: " << claim << '\n';
  ++failures;
}

void call_without_a_graph() {
  refold::Context context;
  refold::FakeMode mode(context);
  refold::DispatchCache cache(context);
  cache.set_crosscheck(true);
  const refold::OpId mm = refold::get_operator("aten.mm");
  const refold::FakeTensor x = mode.tensor({4, 4}, DType::float32);
  const refold::CallResult kept = mode.call(mm, {x, x});
  mode.call(mm, {x, x});
  check(cache.stats().hits == 1 && cache.stats().misses == 1, "an equal call is a hit");
  const refold::SettingsScope autocast(mode, refold::Settings{.autocast_cpu = DType::bfloat16});
  check(mode.meta(mode.call(mm, {x, x}).tensor()).dtype == DType::bfloat16, "settings count");
  check(mode.meta(kept.tensor()).dtype == DType::float32, "a copy of a result lasts");
  mode.call("aten.nonzero", {x});
  check(cache.stats().bypasses(refold::BypassReason::dynamic_output_shape) == 1,
        "a bypass has its reason");
}

void trace_once_and_repeat() {
  refold::Context context;
  refold::FakeMode mode(context);
  refold::Tracer trace(mode);
  Value h = trace.input("x", {2, 4}, DType::float32);
  const Value narrow = trace.input("narrow", {2, 3}, DType::float32);
  const Value flag = trace.input("flag", {}, DType::boolean);
  h = trace.region("layer", {h},
                   [](refold::Tracer& t, auto in) { return t.call("aten.sin", {in[0]}); });
  const refold::TracedRegion layer = trace.last_region();
  h = trace.repeat(layer, {h})[0];
  check(!trace.can_repeat(layer, {narrow}), "another shape cannot be repeated");
  check(trace.has_known_layout(h), "a layout on the CPU is known");
  const auto branch = [&](const char* op) {
    return [&trace, op](std::span<const Value> in) { return std::vector{trace.call(op, {in[0]})}; };
  };
  h = trace.cond(flag, {h}, branch("aten.cos"), branch("aten.exp"))[0];
  const refold::Analysis analysis = refold::analyze(trace.finish({h}));
  check(analysis.bodies.size() == 1 && analysis.bodies[0].calls.size() == 2, "a repeat is a call");
}

void read_files() {
  refold::Context context;
  refold::FakeMode mode(context);
  const refold::Program text = refold::load_program("program.txt", mode);
  const refold::Analysis analysis = refold::analyze(text);
  check(analysis.layers.size() == 6 && analysis.mismatches.size() == 2,
        "an annotation and a number keep layers apart");
  check(refold::analyze(text, {.lift_numbers = true}).mismatches.size() == 1, "numbers are lifted");

  refold::FakeMode other(context);
  const refold::Program folded = refold::load_program("lifted.pt2", other);
  check(refold::propagate(folded).failures.empty(), "a folded archive propagates");
  check(refold::analyze(folded).bodies.at(0).calls.size() == 3, "it keeps its calls");
}

void compile_with_a_profile() {
  using Model = refold::CompiledFunction<int()>;
  refold::Context context;
  bool is_training = true;
  const auto compile = [&](refold::CompileRequest& request) {
    request.guard("training", [&, then = is_training](const refold::CallInputs&) {
      return is_training == then;
    });
    return Model::Artifact([] { return 7; });
  };
  Model model(context, refold::Function({"model", "model.toy", 1}), {}, compile,
              {.job_id = "release", .profile_store = refold::directory_profile_store("profiles")});
  const auto run = [&](int64_t batch, int64_t width) {
    const std::array<refold::SymInt, 2> sizes{batch, width};
    const std::array<refold::SymInt, 2> strides{width, 1};
    auto x = refold::CallInput::tensor("x", {.sizes = sizes, .strides = strides}, 1);
    x.dynamic_dimensions = 0b10;
    check((*model.lookup_or_compile({.inputs = {&x, 1}}))() == 7, "an artifact runs");
  };
  run(4, 16);
  run(8, 32);
  check(model.size() == 1, "the stored profile saves a second compile");
  is_training = false;
  run(8, 32);
  check(model.size() == 2, "a predicate guards an artifact");
}

void log_to_a_sink() {
  const refold::Channel& channel = refold::register_channel("toy", "What the toy does");
  refold::register_log_alias("all_toys", "Every toy", {"toy"});
  std::string line;
  refold::set_log_sink([&](const refold::LogRecord& record) { line = record.message; });
  refold::set_logs("all_toys");
  REFOLD_LOG(channel, "step {}", 3);
  refold::set_log_sink({});
  check(line == "step 3", "a front end's channel reaches its sink");
}

}  // namespace

int main() {
  call_without_a_graph();
  trace_once_and_repeat();
  read_files();
  compile_with_a_profile();
  log_to_a_sink();
  return failures == 0 ? 0 : 1;
}
