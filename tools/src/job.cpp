// Running a job: reading its file, and folding it.
#include <fmt/format.h>

#include "loaded_file.h"
#include "refold/cache/compile_report.h"
#include "refold/graph/fold.h"
#include "refold/logging/atomic_file.h"
#include "refold/logging/trace.h"

namespace refold::tools {
namespace {

namespace fs = std::filesystem;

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

// Where a write to `path` would land. Unlike `weakly_canonical`, it follows a link to nothing.
fs::path destination_of(fs::path path) {
  constexpr int max_links = 40;
  std::error_code unreadable;
  for (int links = 0; links < max_links && fs::is_symlink(path, unreadable); ++links)
    path = path.parent_path() / fs::read_symlink(path, unreadable);
  return fs::weakly_canonical(fs::absolute(path), unreadable);
}

void refuse_page_over_program(const Job& job, const Program& program) {
  const auto is_page = [&](const std::string& other) {
    std::error_code missing;
    return !other.empty() && (fs::equivalent(job.html, other, missing) ||
                              destination_of(job.html) == destination_of(other));
  };
  if (is_page(job.file) || is_page(job.output) ||
      refold::detail::is_part_of_source(program, job.html))
    throw UsageError(fmt::format("--html {} would overwrite the program", job.html));
}

Report fold_file(const Job& job, const std::function<void(std::string_view)>& on_step) {
  Report report{job.file, job.output};
  Context context;
  Stopwatch clock;
  on_step("reading");
  const LoadedFile file(context, job, job.file);
  if (!job.output.empty()) output_format(file.program, job.output, {job.format});
  // A page that cannot be created is found out before the work is done.
  std::optional<AtomicFile> page;
  if (!job.html.empty()) {
    refuse_page_over_program(job, file.program);
    page.emplace(job.html, file.program.permissions() & AtomicFile::default_permissions);
  }
  trace_examples(file.program);
  report.load_seconds = clock.lap();

  on_step("propagating");
  const GraphFacts facts = [&] {
    // Folding looks into bodies again, and those calls have been counted.
    const DispatchMetrics counted(context);
    const Phase phase("propagate");
    return propagate(file.program);
  }();
  report.propagate_seconds = clock.lap();
  report.cache = file.mode.cache().stats();
  report.failures = failed_nodes(file.program, facts);
  report.constraints = constraint_violations(file.program);

  FoldOptions options{.marked_only = job.marked_only, .lift_numbers = job.lift_numbers};
  options.min_nodes = static_cast<uint32_t>(job.min_nodes.value_or(options.min_nodes));
  options.max_depth = static_cast<uint32_t>(job.depth.value_or(options.max_depth));
  options.progress = [&](std::string_view step, double) { on_step(step); };
  clock.lap();
  Folded folded = fold(file.program, facts, options);
  report.fold_seconds = clock.lap();
  report.analysis = std::move(folded.analysis);

  if (page) page->write(to_html(report));
  const auto commit_page = [&] {
    if (page) page->commit();
  };
  if (job.output.empty()) {
    commit_page();
  } else {
    on_step("writing");
    const Phase phase("write");
    save_program(folded.program, job.output, {job.format, commit_page});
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
