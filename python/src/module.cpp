// The extension module `refold._core`. It holds no logic of its own.
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "compiling/bindings.h"
#include "fx_bindings.h"
#include "refold/graph/plan.h"
#include "refold/logging/atomic_file.h"
#include "refold/logging/sink.h"
#include "refold/tools/command.h"
#include "refold/tools/report.h"
#include "state/bindings.h"
#include "state/watcher.h"
#include "tracing/bindings.h"

namespace refold::python {
namespace {

using namespace nb::literals;
using tools::Report;

void bind_errors(nb::module_& module) {
  const nb::exception<Error> base(module, "Error");
  const auto also = [&](PyObject* built_in) { return nb::make_tuple(base, nb::handle(built_in)); };
  const nb::exception<UsageError> usage(module, "UsageError", also(PyExc_ValueError));
  const nb::exception<FormatError> format(module, "FormatError", also(PyExc_ValueError));
  const nb::exception<IoError> io(module, "IoError", also(PyExc_OSError));
  const nb::exception<LimitError> limit(module, "LimitError", base);
}

using Runs = std::vector<std::pair<uint32_t, uint32_t>>;
using Part = std::tuple<std::string, uint64_t, double, tools::PartOrigin, Runs>;

void add_history(Report& report, std::string name, std::optional<uint64_t> nodes,
                 const std::vector<std::pair<std::string, double>>& phases,
                 const std::vector<Part>& parts, std::vector<std::string> fallbacks,
                 std::vector<std::string> recompiles, bool is_folded) {
  tools::History history{{}, {}, std::move(fallbacks), std::move(recompiles), is_folded};
  for (const auto& [phase, seconds] : phases) history.phases.push_back({phase, seconds});
  for (const auto& [part, given, seconds, origin, runs] : parts)
    history.parts.push_back({part, given, seconds, origin, runs});
  report.name = std::move(name);
  report.analysis.nodes = nodes.value_or(report.analysis.nodes);
  tools::detail::add_history(report, std::move(history));
}

void bind_reports(nb::module_& module) {
  nb::enum_<tools::PartOrigin>(module, "PartOrigin")
      .value("compiled", tools::PartOrigin::compiled)
      .value("disk_cache", tools::PartOrigin::disk_cache)
      .value("earlier_graph", tools::PartOrigin::earlier_graph);
  nb::class_<Report>(module, "EngineReport")
      .def("text", [](const Report& report) { return to_text(report); })
      .def("json", [](const Report& report) { return to_json(report); })
      .def("html", [](const Report& report) { return to_html(report); })
      .def("summary_line", &tools::detail::summary_line)
      .def("why_little_is_shared", &tools::detail::why_little_is_shared)
      .def("add_history", &add_history, "name"_a, "nodes"_a.none(), "phases"_a, "parts"_a,
           "fallbacks"_a, "recompiles"_a, "is_folded"_a);
  using Reports = std::vector<const Report*>;
  module.def("reports_text", [](const Reports& all) { return tools::detail::to_text(all); });
  module.def("reports_html", [](const Reports& all) { return tools::detail::to_html(all); });
  module.def("write_file", [](const nb::bytes& path, std::string_view text) {
    write_file_atomically(path.c_str(), text);
  });
  module.def("unplanned", [](const std::vector<std::string>& modules) {
    const std::vector<std::string_view> views(modules.begin(), modules.end());
    return Report{.analysis = detail::unplanned(views)};
  });
  module.def("fold_file",
             [](const nb::bytes& file, const nb::bytes& output, const std::string& model,
                const std::vector<std::string>& pure, uint32_t min_nodes, bool lift_numbers) {
               const tools::Job job{.file = file.c_str(),
                                    .output = output.c_str(),
                                    .model = model,
                                    .pure = pure,
                                    .min_nodes = min_nodes,
                                    .lift_numbers = lift_numbers};
               const nb::gil_scoped_release unlocked;
               return tools::run_fold(job);
             });
  module.def("run_command", [](const std::vector<nb::bytes>& arguments) {
    std::vector<const char*> argv;
    argv.reserve(arguments.size());
    for (const nb::bytes& argument : arguments) argv.push_back(argument.c_str());
    return tools::run_command(static_cast<int>(argv.size()), argv.data());
  });
}

void bind_logging(nb::module_& module) {
  module.def("set_logs", &set_logs);
  module.def("is_logging", [] { return channels::hierarchical_compile.enabled(); });
  module.def("log", [](std::string_view message) {
    channels::hierarchical_compile.write(Level::info, message);
  });
  // The caller keeps the handler alive, and passes None before the interpreter ends.
  module.def(
      "set_log_handler",
      [](nb::handle handler) {
        if (handler.is_none()) return static_cast<void>(set_log_sink({}));
        set_log_sink([handler](const LogRecord& record) {
          const nb::gil_scoped_acquire locked;
          // A trace that logs is not the model at work.
          const python::state::Pause paused;
          const std::string id =
              record.compile_id.empty() ? "" : to_string(record.compile_id) + ' ';
          handler(record.channel, static_cast<int>(record.level), id + std::string(record.message));
        });
      },
      "handler"_a.none());
}

}  // namespace
}  // namespace refold::python

NB_MODULE(_core, module) {
  // PyTorch keeps objects alive past the end of the interpreter, and with them some of ours.
  nanobind::set_leak_warnings(false);
  module.attr("version") = REFOLD_VERSION;
  refold::python::bind_errors(module);
  refold::python::bind_reports(module);
  refold::python::bind_logging(module);
  refold::python::bind_fx_program(module);
  refold::python::bind_plans(module);
  refold::python::bind_tracing(module);
  refold::python::bind_function_cache(module);
  refold::python::bind_state(module);
  refold::python::bind_telemetry(module);
}
