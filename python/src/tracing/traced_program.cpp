#include "traced_program.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <chrono>

namespace refold::python {
namespace {

class GraphReader {
 public:
  GraphReader(TraceStore& store, const Graph& graph) : store_(store), graph_(graph) {
    const std::span<const Argument> traced = store.tracer.values();
    for (uint32_t at = 0; at < graph.value_count(); ++at) {
      const Label& label = graph.label(ValueId{at});
      TracedValue value{std::string(label.name), -1, 0, nb::none()};
      if (label.tag == no_tag) {
        value.is_lifted = true;
      } else if (const Argument& fake = traced[label.tag]; fake.is_tensor()) {
        value.meta = static_cast<uint32_t>(fake.tensor().meta);
        value.storage = static_cast<uint64_t>(fake.tensor().storage);
      } else {
        value.scalar = store.to_python(fake);
      }
      values_.push_back(nb::cast(std::move(value)));
    }
  }

  nb::tuple read(const detail::PlannedGraph* planned) {
    return read_graph(
        graph_, planned, [this](Operand operand) { return leaf(operand); },
        [this](NodeId id) { return node(id); });
  }

 private:
  nb::object leaf(Operand operand) {
    if (operand.is_value()) return values_[index(operand.value())];
    return store_.constants.object(store_.context.constant(operand.constant()));
  }

  nb::object argument(std::span<const Operand> operands) {
    if (operands.front().kind() != Operand::Kind::list) return leaf(operands.front());
    nb::list items;
    for (const Operand item : operands.subspan(1)) items.append(leaf(item));
    return items;
  }

  nb::tuple node(NodeId id) {
    const Node& node = graph_.node(id);
    const CallSite& site = store_.sites.at(graph_.label(id).tag);
    const TorchOperator* const op = site.op;
    nb::list args;
    nb::dict kwargs;
    nb::list bodies;
    for_each_argument(graph_.operands(node), [&](size_t at, std::span<const Operand> operands) {
      if (operands.front().kind() == Operand::Kind::graph) {
        bodies.append(index(operands.front().graph()));
      } else if (op == nullptr || at < site.positional) {
        args.append(argument(operands));
      } else if ((site.keywords >> at & 1) != 0 || operands.front().is_value()) {
        // A lifted number may stand where this copy had left the default.
        kwargs[op->parameter_names[at]] = argument(operands);
      }
    });
    nb::list results;
    for (uint32_t at = 0; at < node.result_count; ++at) {
      results.append(values_[index(node.result(at))]);
    }
    const Argument& scope = store_.context.constant(node.annotation);
    return nb::make_tuple(
        op != nullptr ? op->target : nb::cast(node.op->name()), args,
        op != nullptr ? nb::object(kwargs) : nb::object(bodies), results,
        static_cast<int>(op != nullptr ? op->form : ResultForm::tuple),
        scope.is_none() ? 0 : scope.integer(),
        nb::make_tuple(site.stack, site.module, site.function, site.function_calls));
  }

  TraceStore& store_;
  const Graph& graph_;
  std::vector<nb::object> values_;
};

}  // namespace

nb::tuple TracedProgram::graph(uint32_t number) const {
  return GraphReader(*store_, program_.graph(GraphId{number}))
      .read(folding_ ? folding_->planned(number) : nullptr);
}

nb::list TracedProgram::sites() const {
  nb::list all;
  const Graph& root = flat_.root();
  for (uint32_t at = 0; at < root.nodes().size(); ++at) {
    const CallSite& site = store_->sites.at(root.label(NodeId{at}).tag);
    all.append(nb::make_tuple(site.module, site.stack));
  }
  return all;
}

nb::list TracedProgram::written() const {
  const GraphFacts& facts = store_->tracer.facts();
  nb::list all;
  for (uint32_t at = 0; at < facts.nodes.size(); ++at) {
    for (const StorageId storage : facts.written(NodeId{at})) {
      all.append(nb::make_tuple(at, static_cast<uint64_t>(storage)));
    }
  }
  return all;
}

bool TracedProgram::draws() const {
  return std::ranges::any_of(store_->tracer.facts().nodes, [](const NodeFacts& node) {
    return has(node.effects, Effects::random);
  });
}

bool TracedProgram::trains() const {
  const GraphFacts& facts = store_->tracer.facts();
  const Context& context = store_->context;
  const std::span<const Node> nodes = flat_.root().nodes();
  for (size_t at = 0; at < nodes.size(); ++at) {
    if (!context.settings(facts.nodes[at].settings).grad_enabled) continue;
    for (uint32_t result = 0; result < nodes[at].result_count; ++result) {
      const Argument& value = facts.value(nodes[at].result(result));
      if (value.is_tensor() && context.meta(value.tensor().meta).requires_grad) return true;
    }
  }
  return false;
}

nb::list TracedProgram::violations() const {
  nb::list all;
  for (const ConstraintViolation& found : constraint_violations(program_)) {
    all.append(nb::make_tuple(found.symbol, to_string(found.kind), found.guard, found.op,
                              found.source, found.declaration));
  }
  return all;
}

std::pair<TracedProgram, tools::Report> TracedProgram::fold(
    const std::string& name, uint32_t min_nodes, bool lifts_numbers, double trace_seconds,
    const std::optional<detail::Target>& target) const {
  tools::Report report{.name = name,
                       .constraints = constraint_violations(program_),
                       .cache = store_->mode.cache().stats(),
                       .propagate_seconds = trace_seconds};
  for (const auto& [where, calls] : store_->bypasses) {
    report.bypass_sites.push_back(
        {std::get<0>(where), std::get<1>(where), std::get<2>(where), calls});
  }
  std::ranges::stable_sort(report.bypass_sites, std::greater(), &tools::BypassSite::calls);
  const auto start = std::chrono::steady_clock::now();
  TracedProgram result = *this;
  result.folding_ = std::make_shared<Folding>(
      flat_, store_->tracer.facts(), target.value_or(detail::Target::exported()),
      FoldOptions{.min_nodes = min_nodes, .lift_numbers = lifts_numbers}, report.analysis);
  result.program_ = result.folding_->program();
  report.fold_seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return {std::move(result), std::move(report)};
}

}  // namespace refold::python
