// Hooks, metrics and the trace, for Python.
#include <nanobind/stl/map.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>

#include "bindings.h"
#include "python_error.h"
#include "refold/logging/compile_scope.h"
#include "refold/logging/trace.h"

namespace refold::python {
namespace {

// A callback may outlive its registration on another thread, and may end on any thread.
std::shared_ptr<nb::object> shared(nb::object callback) {
  return {new nb::object(std::move(callback)), [](const nb::object* held) {
            const nb::gil_scoped_acquire locked;
            delete held;
          }};
}

Registration add_hook(nb::object hook) {
  return add_user_context_hook([hook = shared(std::move(hook))] {
    const nb::gil_scoped_acquire locked;
    return nb::cast<std::string>((*hook)());
  });
}

Registration add_sink(nb::object sink) {
  return add_metrics_sink([sink = shared(std::move(sink))](const MetricsRecord& record) {
    const nb::gil_scoped_acquire locked;
    (*sink)(to_string(record.compile_id), record.is_backward, record.fields);
  });
}

}  // namespace

void bind_telemetry(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& error, void*) {
    try {
      std::rethrow_exception(error);
    } catch (const PythonError& raised) {
      PyErr_SetObject(raised.exception.type().ptr(), raised.exception.ptr());
    }
  });
  nb::class_<Registration>(module, "Registration").def("remove", &Registration::remove);
  module.def("add_user_context_hook", &add_hook);
  module.def("add_metrics_sink", &add_sink);
  module.def("set_trace_directory",
             [](const nb::bytes& directory) { set_trace_directory(directory.c_str()); });
  module.def("increment_metric", &metrics::increment);
  module.def("set_seconds_metric",
             [](std::string_view name, double seconds) { metrics::set(name, seconds); });
  module.def("add_to_metric", &metrics::add_to_set);
  module.def("current_compile_id", [] {
    const CompileId id = current_compile_id();
    return id.empty() ? std::string() : to_string(id);
  });
  struct PhaseBlock {
    std::unique_ptr<Phase> phase;
  };
  nb::class_<PhaseBlock>(module, "Phase")
      .def("__init__",
           [](PhaseBlock* self, std::string_view name) {
             new (self) PhaseBlock{std::make_unique<Phase>(name)};
           })
      .def("close", [](PhaseBlock& self) { self.phase.reset(); });
  module.def("in_backward_compile", [](std::string_view forward, const nb::callable& body) {
    CompileScope scope = CompileScope::backward(CompileId::parse(forward));
    return scope.run([&] { return call_in_compile(body); });
  });
}

}  // namespace refold::python
