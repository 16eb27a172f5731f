// The extension module `refold._core`. It holds no logic of its own.
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "compiling/bindings.h"
#include "fx_bindings.h"
#include "refold/logging/atomic_file.h"
#include "refold/logging/sink.h"
#include "refold/tools/command.h"
#include "refold/tools/report.h"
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

void bind_reports(nb::module_& module) {
  nb::class_<Report>(module, "Report")
      .def("text", [](const Report& report) { return to_text(report); })
      .def("json", [](const Report& report) { return to_json(report); })
      .def("html", [](const Report& report) { return to_html(report); })
      .def("save_html", [](const Report& report, const nb::bytes& path) {
        write_file_atomically(path.c_str(), to_html(report));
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
  refold::python::bind_errors(module);
  refold::python::bind_reports(module);
  refold::python::bind_logging(module);
  refold::python::bind_fx_program(module);
  refold::python::bind_plans(module);
  refold::python::bind_tracing(module);
  refold::python::bind_function_cache(module);
  refold::python::bind_snapshot(module);
  refold::python::bind_telemetry(module);
}
