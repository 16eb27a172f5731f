#include "fx_bindings.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "fx_program.h"
#include "refold/core/hidden_effects.h"
#include "refold/graph/lifting.h"

namespace refold::python {
namespace {

using namespace nb::literals;

template <class Id>
nb::list numbers_of(const std::vector<Id>& ids) {
  nb::list numbers;
  for (const Id id : ids) numbers.append(index(id));
  return numbers;
}

void bind_observations(nb::module_& module) {
  using detail::Observation;
  using detail::ScopeKind;
  nb::enum_<Effects>(module, "Effects", nb::is_flag())
      .value("none", Effects::none)
      .value("random", Effects::random)
      .value("ordered", Effects::ordered)
      .value("opens_scope", Effects::opens_scope)
      .value("closes_scope", Effects::closes_scope)
      .value("unknown", Effects::unknown);
  nb::enum_<ScopeKind>(module, "ScopeKind")
      .value("grad_mode", ScopeKind::grad_mode)
      .value("settings", ScopeKind::settings)
      .value("transform", ScopeKind::transform);
  nb::class_<Observation>(module, "Observation")
      .def(nb::init<bool, Effects, ScopeKind, bool, bool, std::vector<uint32_t>,
                    std::vector<uint32_t>>(),
           "follows_rule"_a = false, "effects"_a = Effects::none, "scope"_a = ScopeKind::settings,
           "changes_metadata"_a = false, "infers_requires_grad"_a = false,
           "written_operands"_a = nb::list(), "constant_operands"_a = nb::list());
  module.def("hidden_effects", [](std::string_view op) {
    nb::list entries;
    for (const detail::HiddenEffect& entry : detail::hidden_effects(op))
      entries.append(nb::make_tuple(entry.written, entry.effects, entry.switches));
    return entries;
  });
}

void bind_questions(nb::module_& module) {
  module.def("knows_dtype", [](std::string_view name) { return parse_dtype(name).has_value(); });
  module.def("knows_operator", [](std::string_view name) {
    const OpId op = find_operator(name);
    return op != nullptr && op->name() == name;
  });
  module.def("can_lift_number", [](std::string_view op, std::string_view dtype,
                                   std::string_view device, size_t rank) {
    const std::vector<SymInt> sizes(rank);
    const std::optional<DType> type = parse_dtype(dtype);
    const std::optional<Device> place = parse_device(device);
    return type && place &&
           detail::can_lift_number(op, {.dtype = *type, .device = *place, .sizes = sizes});
  });
  module.def("user_source_line", &user_source_line);
}

}  // namespace

void bind_fx_program(nb::module_& module) {
  bind_observations(module);
  bind_questions(module);
  nb::class_<Use>(module, "Use").def(nb::init<uint32_t>()).def_ro("value", &Use::value);
  nb::class_<Inner>(module, "Inner").def(nb::init<uint32_t>()).def_ro("graph", &Inner::graph);
  nb::class_<Spelled>(module, "Spelled")
      .def(nb::init<std::string>())
      .def_ro("text", &Spelled::text);
  nb::class_<Symbolic>(module, "Symbolic").def(nb::init<std::string>());
  nb::class_<FxProgram>(module, "Program")
      .def(nb::init<>())
      .def("declare_symbol", &FxProgram::declare_symbol, "name"_a, "hint"_a.none(), "min"_a,
           "max"_a)
      .def("layout", &FxProgram::layout)
      .def("set_settings", &FxProgram::set_settings, "grad_enabled"_a, "inference_mode"_a,
           "autocast_cpu"_a.none(), "autocast_cuda"_a.none(), "default_dtype"_a)
      .def("begin_graph", &FxProgram::begin_graph)
      .def("end_graph", &FxProgram::end_graph)
      .def("add_input", &FxProgram::add_input, "name"_a, "example"_a.none())
      .def("add_node", &FxProgram::add_node)
      .def("plan", &FxProgram::plan);
}

void bind_plans(nb::module_& module) {
  using namespace detail;
  nb::class_<Compiler>(module, "Compiler")
      .def(nb::init<bool, bool, bool, bool, bool>(), "trains"_a, "follows_eager_draws"_a,
           "writes_cpp_wrapper"_a, "freezes_weights"_a, "records_cuda_graphs"_a);
  nb::class_<Target>(module, "Target")
      .def_static("exported", &Target::exported)
      .def_static("one_graph", &Target::one_graph)
      .def_static("functions", &Target::functions)
      .def_rw("obstacle", &Target::obstacle)
      // For the test that takes this rule out, to see that the program generator notices.
      .def_rw("returns_offsets", &Target::returns_offsets);
  nb::class_<Run>(module, "Run")
      .def_ro("begin", &Run::begin)
      .def_ro("end", &Run::end)
      .def_prop_ro("operands", [](const Run& run) { return numbers_of(run.operands); })
      .def_prop_ro("results", [](const Run& run) { return numbers_of(run.results); });
  nb::class_<PlannedCall, Run>(module, "PlannedCall")
      .def_ro("body", &PlannedCall::body)
      .def_ro("numbers", &PlannedCall::numbers);
  nb::class_<OperandPlace>(module, "OperandPlace").def_ro("node", &OperandPlace::node);
  nb::class_<PlannedGraph>(module, "PlannedGraph")
      .def_prop_ro("source", [](const PlannedGraph& graph) { return index(graph.source); })
      .def_ro("name", &PlannedGraph::name)
      .def_ro("run", &PlannedGraph::run)
      .def_ro("is_marked", &PlannedGraph::is_marked)
      .def_ro("calls", &PlannedGraph::calls)
      .def_ro("replaced", &PlannedGraph::replaced)
      .def_ro("lifted", &PlannedGraph::lifted)
      .def_ro("copied_operands", &PlannedGraph::copied_operands)
      .def_ro("separate_results", &PlannedGraph::separate_results)
      .def_ro("written_back", &PlannedGraph::written_back)
      .def_ro("detached_results", &PlannedGraph::detached_results);
  nb::class_<Piece>(module, "Piece")
      .def_ro("graph", &Piece::graph)
      .def_ro("runs_in_driver", &Piece::runs_in_driver);
  nb::class_<Plan>(module, "Plan")
      .def_ro("graphs", &Plan::graphs)
      .def_ro("pieces", &Plan::pieces)
      .def_ro("obstacle", &Plan::obstacle);
}

}  // namespace refold::python
