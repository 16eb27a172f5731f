#include "bindings.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "recorder.h"
#include "traced_program.h"

namespace refold::python {
namespace {

using namespace nb::literals;

void bind_recorder(nb::module_& module) {
  using Record = nb::object (Recorder::*)(nb::handle, const nb::tuple&, nb::handle);
  nb::class_<Recorder>(module, "Recorder")
      .def(nb::init<nb::object, const nb::tuple&, bool>())
      .def_prop_ro("store", &Recorder::store)
      .def("run", &Recorder::run)
      .def("finish", &Recorder::finish)
      .def("close", &Recorder::close)
      .def("set_module", &Recorder::set_module)
      .def("set_scope", &Recorder::set_scope)
      .def("set_batching", &Recorder::set_batching)
      .def("restart", &Recorder::restart)
      .def("source", &Recorder::source)
      .def(
          "torch_function",
          [](Recorder& recorder, nb::handle, nb::handle function, nb::handle, const nb::tuple& args,
             nb::handle kwargs) { return recorder.call_function(function, args, kwargs); },
          "mode"_a, "function"_a, "types"_a, "args"_a = nb::tuple(), "kwargs"_a = nb::none())
      .def(
          "torch_dispatch",
          [](Recorder& recorder, nb::handle, nb::handle target, nb::handle, const nb::tuple& args,
             nb::handle kwargs) { return recorder.dispatch(target, args, kwargs); },
          "mode"_a, "target"_a, "types"_a, "args"_a = nb::tuple(), "kwargs"_a = nb::none())
      .def("record", static_cast<Record>(&Recorder::record))
      .def("record_with_other_kernel", &Recorder::record_with_other_kernel)
      .def("has_known_layout", &Recorder::has_known_layout)
      .def("assume", &Recorder::assume)
      .def("add_tensor_input", &Recorder::add_tensor_input, "name"_a, "tensor"_a.none(), "meta"_a,
           "storage_key"_a)
      .def("facts", &Recorder::facts)
      .def("tensors", &Recorder::tensors)
      .def("follow_arguments", &Recorder::follow_arguments)
      .def("is_fresh", &Recorder::is_fresh)
      .def("become", &Recorder::become)
      .def("input_write_count", &Recorder::input_write_count)
      .def("set_scope_of_next_node", &Recorder::set_scope_of_next_node)
      .def("replace", &Recorder::replace)
      .def("call_as_given", &Recorder::call_as_given, "function"_a, "args"_a, "kwargs"_a.none())
      .def("watch", &Recorder::watch)
      .def("add_symbol", &Recorder::add_symbol, "name"_a, "hint"_a.none(), "min"_a, "max"_a,
           "is_float"_a)
      .def("add_scalar_input", &Recorder::add_scalar_input)
      .def("scalar_node", &Recorder::scalar_node)
      .def("compute", &Recorder::compute)
      .def("scalar_to_python", &Recorder::scalar_to_python)
      .def("known", &Recorder::known)
      .def("hint", &Recorder::hint)
      .def("guard", &Recorder::guard, "number"_a, "otherwise"_a.none())
      .def("expect", &Recorder::expect)
      .def("record_literally", &Recorder::record_literally)
      .def("region", &Recorder::region)
      .def("cond", &Recorder::cond)
      .def("while_loop", &Recorder::while_loop);
}

}  // namespace

void bind_tracing(nb::module_& module) {
  module.attr("TraceError") =
      nb::steal(PyErr_NewException("refold.TraceError", module.attr("Error").ptr(), nullptr));
  const nb::class_<Value> recorded(module, "Recorded");
  nb::class_<TraceStore>(module, "TraceStore")
      .def("meta_to_python", &TraceStore::meta_to_python)
      .def("cache_counts",
           [](TraceStore& store) {
             const CacheStats counts = store.mode.cache().stats();
             return nb::make_tuple(counts.hits, counts.misses, counts.bypasses());
           })
      .def("symbols", &TraceStore::symbols)
      .def("guards", &TraceStore::guards);
  nb::class_<TracedValue>(module, "TracedValue")
      .def_ro("name", &TracedValue::name)
      .def_ro("meta", &TracedValue::meta)
      .def_ro("storage", &TracedValue::storage)
      .def_ro("scalar", &TracedValue::scalar)
      .def_ro("is_lifted", &TracedValue::is_lifted);
  nb::class_<TracedProgram>(module, "TracedProgram")
      .def_prop_ro("store", &TracedProgram::store)
      .def_prop_ro("root", &TracedProgram::root)
      .def("graph", &TracedProgram::graph)
      .def("sites", &TracedProgram::sites)
      .def("draws", &TracedProgram::draws)
      .def("written", &TracedProgram::written)
      .def("violations", &TracedProgram::violations)
      .def("trains", &TracedProgram::trains)
      .def_prop_ro("folding", &TracedProgram::folding)
      .def("fold", &TracedProgram::fold, "name"_a, "min_nodes"_a, "lifts_numbers"_a,
           "trace_seconds"_a, "target"_a = nb::none());
  bind_recorder(module);
}

}  // namespace refold::python
