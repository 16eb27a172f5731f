#include "fx_bindings.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "fx_program.h"
#include "refold/core/hidden_effects.h"
#include "refold/graph/lifting.h"

namespace refold::python {
namespace {

using namespace nb::literals;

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
                    std::vector<uint32_t>, bool>(),
           "follows_rule"_a = false, "effects"_a = Effects::none, "scope"_a = ScopeKind::settings,
           "changes_metadata"_a = false, "infers_requires_grad"_a = false,
           "written_operands"_a = nb::list(), "constant_operands"_a = nb::list(),
           "has_sparse_gradient"_a = false);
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
  nb::class_<InnerGraph>(module, "InnerGraph")
      .def(nb::init<uint32_t>())
      .def_ro("graph", &InnerGraph::graph);
  nb::class_<Opaque>(module, "Opaque").def(nb::init<std::string>()).def_ro("text", &Opaque::text);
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
      .def("key", &FxProgram::key)
      .def("fold", &FxProgram::fold)
      .def("graph", &FxProgram::graph);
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
  nb::class_<BodyCall>(module, "BodyCall")
      .def_ro("body", &BodyCall::body)
      .def_ro("operands", &BodyCall::operands)
      .def_ro("numbers", &BodyCall::numbers)
      .def_ro("results", &BodyCall::results)
      .def_ro("run", &BodyCall::run);
  nb::class_<PlannedGraph>(module, "PlannedGraph")
      .def_prop_ro("source", [](const PlannedGraph& graph) { return index(graph.source); })
      .def_ro("name", &PlannedGraph::name)
      .def_prop_ro("run",
                   [](const PlannedGraph& graph) {
                     return graph.run ? std::optional(std::pair(graph.run->begin, graph.run->end))
                                      : std::nullopt;
                   })
      .def_ro("is_marked", &PlannedGraph::is_marked)
      .def_ro("copied_operands", &PlannedGraph::copied_operands)
      .def_ro("separate_results", &PlannedGraph::separate_results)
      .def_ro("written_back", &PlannedGraph::written_back)
      .def_ro("detached_results", &PlannedGraph::detached_results);
  nb::class_<Folding>(module, "Folding")
      .def_prop_ro("root",
                   [](const Folding& folding) { return index(folding.program().root_id()); })
      .def_prop_ro("obstacle", &Folding::obstacle)
      .def("planned", &Folding::planned, nb::rv_policy::reference_internal)
      .def("repeats", &Folding::repeats)
      .def("written_operands", &Folding::written_operands)
      .def("key", &Folding::key);
}

}  // namespace refold::python
