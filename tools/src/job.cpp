// Running a job: reading its file, and folding it.
#include "loaded_file.h"
#include "refold/cache/compile_report.h"
#include "refold/graph/fold.h"
#include "refold/logging/trace.h"

namespace refold::tools {
namespace {

Program load(FakeMode& mode, const Job& job, const std::string& path) {
  mode.cache().set_enabled(!job.no_cache);
  mode.cache().set_crosscheck(job.crosscheck);
  for (const std::string& name : job.pure) mode.context().declare_pure(name);
  const Phase phase("load");
  return load_program(path, mode, {job.model});
}

void trace_examples(const Program& program) {
  if (!trace_enabled()) return;
  std::vector<NamedTensor> inputs;
  for (const ValueId input : program.root().inputs()) {
    const Argument& example = *program.root().recorded(input);
    if (example.is_tensor()) inputs.push_back({program.root().label(input).name, example.tensor()});
  }
  trace_inputs(program.mode().shapes(), inputs);
}

Report fold_file(const Job& job, const std::function<void(std::string_view)>& on_step) {
  Report report{job.file, job.output};
  Context context;
  const DispatchMetrics counted(context);
  Stopwatch clock;
  on_step("reading");
  const LoadedFile file(context, job, job.file);
  if (!job.output.empty()) output_format(file.program, job.output, {job.format});
  trace_examples(file.program);
  report.load_seconds = clock.lap();

  on_step("propagating");
  const GraphFacts facts = [&] {
    const Phase phase("propagate");
    return propagate(file.program);
  }();
  report.propagate_seconds = clock.lap();
  report.cache = file.mode.cache().stats();
  report.failures = failed_nodes(file.program, facts);
  report.constraints = constraint_violations(file.program);

  FoldOptions options{.marked_only = job.marked_only};
  options.min_nodes = static_cast<uint32_t>(job.min_nodes.value_or(options.min_nodes));
  options.max_depth = static_cast<uint32_t>(job.depth.value_or(options.max_depth));
  options.progress = [&](std::string_view step, double) { on_step(step); };
  clock.lap();
  Folded folded = fold(file.program, facts, options);
  report.fold_seconds = clock.lap();
  report.analysis = std::move(folded.analysis);

  if (!job.output.empty()) {
    on_step("writing");
    const Phase phase("write");
    save_program(folded.program, job.output, {job.format});
  }
  return report;
}

}  // namespace

LoadedFile::LoadedFile(Context& context, const Job& job, const std::string& path)
    : mode(context), program(load(mode, job, path)) {}

std::vector<FailedNode> failed_nodes(const Program& program, const GraphFacts& facts) {
  std::vector<FailedNode> failed;
  failed.reserve(facts.failures.size());
  for (const Failure& failure : facts.failures) {
    failed.push_back(
        {std::string(program.root().display_name(failure.node)), failure.kind, failure.message});
  }
  return failed;
}

Report run_fold(const Job& job, const std::function<void(std::string_view)>& on_step) {
  CompileScope compile(Function({job.output.empty() ? "analyze" : "fold", job.file, 1}));
  const auto tell = [&](std::string_view step) {
    if (on_step) on_step(step);
  };
  return compile.run([&] { return fold_file(job, tell); });
}

}  // namespace refold::tools
