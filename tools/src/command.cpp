// The commands. Each builds its whole output first, so that a failure prints nothing but its cause.
#include "refold/tools/command.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "arguments.h"
#include "json_report.h"
#include "loaded_file.h"
#include "phrases.h"
#include "refold/graph/compare.h"
#include "refold/graph/fold.h"
#include "refold/graph/text_form.h"
#include "refold/logging/channel.h"
#include "terminal.h"
#include "text_report.h"

namespace refold::tools {
namespace {

struct Answer {
  std::string output;
  bool has_findings = false;
};

TextStyle style_of(const Invocation& call) { return {stdout_has_colour(), call.all}; }

Answer fold_command(const Invocation& call, Progress& progress) {
  const Report report = run_fold(call.job, [&](std::string_view step) { progress.step(step); });
  return {call.json ? to_json(report) : to_text(report, style_of(call)), !report.failures.empty()};
}

std::string value_line(const NamedValue& named, const ShapeEnv& shapes) {
  if (named.failure != nullptr)
    return fmt::format("{}: failed ({})", named.name, to_string(named.failure->kind));
  std::string line = fmt::format("{}: {}", named.name, to_string(named.value, shapes));
  if (!named.value.is_tensor()) return line;
  const TensorMeta& meta = shapes.context().meta(named.value.tensor().meta);
  line += " strides " +
          to_string(Argument::list(std::vector<Argument>(meta.strides.begin(), meta.strides.end())),
                    shapes);
  if (meta.offset != 0) line += " offset " + shapes.to_string(meta.offset);
  if (meta.device.kind != DeviceKind::cpu) line += " on " + to_string(meta.device);
  if (meta.requires_grad) line += " grad";
  return named.alias.empty() ? line : fmt::format("{} aliases {}", line, named.alias);
}

Answer propagate_command(const Invocation& call, Progress& progress) {
  Context context;
  Stopwatch clock;
  progress.step("reading");
  LoadedFile file(context, call.job, call.job.file);
  Propagation run{file.program};
  run.load_seconds = clock.lap();
  progress.step("propagating");
  clock.lap();
  run.facts = propagate(file.program);
  run.first_seconds = clock.lap();
  std::vector<double> later;
  for (size_t pass = 1; pass < call.repeat; ++pass) {
    clock.lap();
    const GraphFacts again = propagate(file.program);
    later.push_back(clock.lap());
  }
  std::ranges::sort(later);
  if (!later.empty())
    run.warm_seconds = (later[(later.size() - 1) / 2] + later[later.size() / 2]) / 2;
  run.cache = file.mode.cache().stats();
  if (call.json) return {to_json(run), !run.facts.failures.empty()};

  TextPage page({stdout_has_colour(), true});
  for (const NamedValue& named : named_values(run))
    page.line(value_line(named, file.mode.shapes()));
  add_failures(page, failed_nodes(file.program, run.facts));
  add_cache_summary(page, run.cache);
  if (run.warm_seconds)
    page.line(fmt::format("First pass {:.3f} ms, warm pass {:.3f} ms", 1e3 * run.first_seconds,
                          1e3 * *run.warm_seconds));
  return {std::move(page).text(), !run.facts.failures.empty()};
}

Answer inline_command(const Invocation& call, Progress& progress) {
  Context context;
  progress.step("reading");
  const LoadedFile file(context, call.job, call.job.file);
  progress.step("writing");
  const Program inlined = inline_calls(file.program);
  save_program(inlined, call.job.output, {call.job.format});
  const size_t nodes = inlined.root().nodes().size();
  if (call.json) return {object_json({{"output", call.job.output}}, {{"nodes", nodes}})};
  return {printable(fmt::format("Wrote {}: {}", call.job.output, counted(nodes, "node"))) + '\n'};
}

Answer diff_command(const Invocation& call, Progress& progress) {
  Context context;
  progress.step("reading");
  const LoadedFile left(context, call.job, call.job.file);
  const LoadedFile right(context, call.job, call.other_file);
  const std::optional<Mismatch> mismatch = first_mismatch(left.program, right.program);
  if (call.json) return {difference_json(mismatch), mismatch.has_value()};
  TextPage page(style_of(call));
  if (!mismatch) {
    page.line(fmt::format("{} and {} have the same structure", call.job.file, call.other_file));
    return {std::move(page).text()};
  }
  page.line(fmt::format("First difference ({}): {}", to_string(mismatch->kind), mismatch->path),
            TextPage::Tone::strong);
  for (const auto& [path, side] :
       {std::pair{call.job.file, mismatch->left}, {call.other_file, mismatch->right}}) {
    page.add("  " + path + ": ").add(side.value, TextPage::Tone::warning);
    page.line(fmt::format("   {}{}{}", side.node, side.module.empty() ? "" : " in " + side.module,
                          side.source.empty() ? "" : " at " + side.source),
              TextPage::Tone::faint);
  }
  return {std::move(page).text(), true};
}

Answer print_command(const Invocation& call, Progress& progress) {
  Context context;
  progress.step("reading");
  const LoadedFile file(context, call.job, call.job.file);
  const std::string text = print_program(file.program, {!call.no_locations, call.stacks});
  return {call.json ? object_json({{"text", text}}) : text};
}

Answer ops_command(const Invocation& call) {
  std::vector<OpId> operators = all_operators();
  std::erase_if(operators, [](OpId op) { return !op->has_rule(); });
  if (call.json) return {operators_json(operators)};
  std::string lines;
  for (const OpId op : operators) lines += op->schema.name + '\n';
  return {lines};
}

Answer answer(const Invocation& call) {
  if (call.command == Command::reply) return {call.reply};
  if (call.logs) {
    set_logs(*call.logs);
  } else {
    check_logs_environment();
  }
  Progress progress;
  switch (call.command) {
    case Command::propagate: return propagate_command(call, progress);
    case Command::inline_calls: return inline_command(call, progress);
    case Command::diff: return diff_command(call, progress);
    case Command::print: return print_command(call, progress);
    case Command::ops: return ops_command(call);
    default: return fold_command(call, progress);
  }
}

}  // namespace

int run_command(int argc, const char* const* argv) noexcept {
  try {
    require_stdout();
    const Answer result = answer(parse_arguments(argc, argv));
    write_stdout(result.output);
    return result.has_findings ? 1 : 0;
  } catch (const std::bad_alloc&) {
    std::fputs("refold: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "refold: %s\n", printable(error.what()).c_str());
  }
  return 2;
}

}  // namespace refold::tools
