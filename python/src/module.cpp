// The extension module `refold._core`. It holds no logic of its own.
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "fx_graph.h"
#include "refold/logging/atomic_file.h"
#include "refold/logging/sink.h"
#include "refold/tools/command.h"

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
                const std::vector<std::string>& pure, uint32_t min_nodes) {
               const tools::Job job{.file = file.c_str(),
                                    .output = output.c_str(),
                                    .model = model,
                                    .pure = pure,
                                    .min_nodes = min_nodes};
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

void bind_graphs(nb::module_& module) {
  nb::class_<Use>(module, "Use").def(nb::init<uint32_t>()).def_ro("value", &Use::value);
  nb::class_<Spelled>(module, "Spelled").def(nb::init<std::string>());
  nb::class_<Symbolic>(module, "Symbolic").def(nb::init<std::string>());
  nb::class_<TensorFacts>(module, "TensorFacts")
      .def(nb::init<std::string, std::string, nb::list, bool, uint64_t>());
  nb::class_<FxNode>(module, "Node")
      .def(nb::init<>())
      .def_rw("op", &FxNode::op)
      .def_rw("arguments", &FxNode::arguments)
      .def_rw("names", &FxNode::names)
      .def_rw("results", &FxNode::results)
      .def_rw("writes", &FxNode::writes)
      .def_rw("is_random", &FxNode::is_random)
      .def_rw("uses_rule", &FxNode::uses_rule)
      .def_rw("refusal", &FxNode::refusal)
      .def_rw("grad_enabled", &FxNode::grad_enabled)
      .def_rw("state_changes", &FxNode::state_changes)
      .def_rw("name", &FxNode::name)
      .def_rw("source", &FxNode::source)
      .def_rw("module", &FxNode::module);
  nb::class_<RegionCall>(module, "Call")
      .def_ro("nodes", &RegionCall::nodes)
      .def_ro("operands", &RegionCall::operands)
      .def_ro("results", &RegionCall::results);
  nb::class_<FxGraph>(module, "Graph")
      .def(nb::init<>())
      .def("declare_symbol", &FxGraph::declare_symbol, "name"_a, "hint"_a.none(), "min"_a, "max"_a)
      .def("add_input", &FxGraph::add_input, "value"_a.none(), "name"_a)
      .def("add_node", &FxGraph::add_node)
      .def("add_output", &FxGraph::add_output)
      .def("find_regions", &FxGraph::find_regions, "name"_a, "min_nodes"_a, "check"_a.none());
  module.def("knows_dtype", [](std::string_view name) { return parse_dtype(name).has_value(); });
  module.def("user_source_line", &user_source_line);
}

}  // namespace
}  // namespace refold::python

NB_MODULE(_core, module) {
  refold::python::bind_errors(module);
  refold::python::bind_reports(module);
  refold::python::bind_logging(module);
  refold::python::bind_graphs(module);
}
