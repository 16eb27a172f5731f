#include "bindings.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "guards.h"
#include "hooks.h"
#include "tape.h"
#include "watcher.h"

namespace refold::python {

void bind_state(nanobind::module_& module) {
  namespace nb = nanobind;
  using state::Footprint;
  using state::Use;
  using state::Watcher;
  const auto any = [] { return nb::arg().none(); };

  nb::class_<state::Guards>(module, "Guards")
      .def("check", &state::Guards::check)
      .def("explain", &state::Guards::explain)
      .def("__len__", &state::Guards::size);
  nb::class_<state::Tape>(module, "Tape")
      .def(nb::init<>())
      .def("read", &state::Tape::read)
      .def("call", &state::Tape::call)
      .def("expect", &state::Tape::expect)
      .def("first_failure", &state::Tape::first_failure)
      .def("run", &state::Tape::run);
  nb::class_<Footprint>(module, "Footprint")
      .def(nb::init<nb::object, size_t>())
      .def("add_argument", &Footprint::add_argument, any(), any())
      .def(
          "add_root",
          [](Footprint& self, nb::handle label, nb::handle object, int use) {
            self.add_root(label, object, static_cast<Use>(use));
          },
          any(), any(), any())
      .def("add_query", &Footprint::add_query, any(), any(), any())
      .def("use_name", [](Footprint& self, nb::handle name,
                          int use) { self.use_name(name, static_cast<Use>(use)); })
      .def("use_global", [](Footprint& self, const nb::dict& names, nb::handle name,
                            int use) { self.use_global(names, name, static_cast<Use>(use)); })
      .def("open_attributes", &Footprint::open_attributes, any())
      .def("open_every_instance", [](Footprint& self) { self.open_attributes({}); })
      .def("note_reader", &Footprint::note_reader, any(), any())
      .def("pin", &Footprint::pin, any())
      .def("set_source", &Footprint::set_source)
      .def("find", &Footprint::find, any())
      .def("path", &Footprint::path)
      .def("path_in", &Footprint::path_in, any(), any(), any())
      .def("use_of",
           [](Footprint& self, nb::handle name) { return static_cast<int>(self.use_of(name)); })
      .def("found_under", &Footprint::found_under)
      .def("is_closed", &Footprint::is_closed, any())
      .def("is_in_table", &Footprint::is_in_table)
      .def("settle",
           [](Footprint& self, state::NodeId node, bool is_own) { self.settle(node, is_own); })
      .def("settle_all", &Footprint::settle_all)
      .def("settle_unseen", &Footprint::settle_unseen)
      .def("settle_all_unseen", &Footprint::settle_all_unseen)
      .def("note_store_anywhere", &Footprint::note_store_anywhere)
      .def("own_write_count", &Footprint::own_write_count)
      .def("changes", &Footprint::changes)
      .def("disturbed", &Footprint::disturbed)
      .def("seal", &Footprint::seal)
      .def("close", &Footprint::close)
      .def("__len__", &Footprint::size);
  nb::class_<Watcher>(module, "Watcher")
      .def(nb::init<nb::object, Footprint&, nb::object>(), any(), any(), any(),
           nb::keep_alive<1, 3>())
      .def("start", &Watcher::start)
      .def("close", &Watcher::close)
      .def("pause", &Watcher::pause)
      .def("resume", &Watcher::resume)
      .def("is_paused", &Watcher::is_paused)
      .def("has_raised", &Watcher::has_raised)
      .def("starts", &Watcher::starts)
      .def("stop", &Watcher::stop)
      // As `sys.monitoring` calls them.
      .def("on_start", [](Watcher& self, nb::handle code, nb::handle) { self.on_start(code, {}); })
      .def("on_instruction",
           [](Watcher& self, nb::handle, int offset) {
             return self.on_instruction(Watcher::running_frame(), offset);
           })
      .def(
          "on_call",
          [](Watcher& self, nb::handle, nb::handle, nb::handle callable, nb::handle first) {
            self.on_call(Watcher::running_frame(), callable, first);
          },
          any(), any(), any(), any())
      .def("on_native_return",
           [](Watcher& self, const nb::args&) { self.on_native_return(Watcher::running_frame()); })
      // For a trace or profile function.
      .def("on_start_in",
           [](Watcher& self, nb::handle frame) { self.on_start(frame.attr("f_code"), frame); })
      .def("on_instruction_in", &Watcher::on_instruction)
      .def("on_call_in", [](Watcher& self, nb::handle frame,
                            nb::handle callable) { self.on_call(frame, callable, nb::none()); })
      .def("on_native_return_in", &Watcher::on_native_return);
  module.def(
      "read_field",
      [](nb::handle read, nb::handle owner) {
        const nb::object found = state::read_field(read, owner);
        return found.is_valid() ? found : nb::none();
      },
      any(), any());
  module.def("hook", &state::hook);
  module.def("unhook", &state::unhook);
}

}  // namespace refold::python
