#include "traced_program.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <chrono>

#include "refold/graph/plan.h"

namespace refold::python {
namespace {

class GraphReader {
 public:
  GraphReader(TraceStore& store, const Graph& graph) : store_(store), graph_(graph) {
    const std::span<const Argument> traced = store.tracer.values();
    for (uint32_t at = 0; at < graph.value_count(); ++at) {
      const Label& label = graph.label(ValueId{at});
      REFOLD_CHECK(label.tag < traced.size());
      const Argument& fake = traced[label.tag];
      TracedValue value{std::string(label.name), -1, 0, nb::none()};
      if (fake.is_tensor()) {
        value.meta = static_cast<uint32_t>(fake.tensor().meta);
        value.storage = static_cast<uint64_t>(fake.tensor().storage);
      } else {
        value.scalar = store.spell(fake);
      }
      values_.push_back(nb::cast(std::move(value)));
    }
  }

  nb::tuple read() {
    nb::list inputs;
    for (const ValueId input : graph_.inputs()) inputs.append(values_[index(input)]);
    nb::list nodes;
    for (; position_ < graph_.nodes().size(); ++position_) nodes.append(node(NodeId{position_}));
    nb::list outputs;
    for (const Operand output : graph_.outputs()) outputs.append(leaf(output));
    return nb::make_tuple(inputs, nodes, outputs);
  }

 private:
  nb::object leaf(Operand operand) {
    if (!operand.is_value()) {
      return store_.constants.object(store_.context.constant(operand.constant()));
    }
    const nb::object& value = values_[index(operand.value())];
    nb::inst_ptr<TracedValue>(value)->last_use = position_;
    return value;
  }

  nb::object argument(std::span<const Operand> operands) {
    if (operands.front().kind() != Operand::Kind::list) return leaf(operands.front());
    nb::list items;
    for (const Operand item : operands.subspan(1)) items.append(leaf(item));
    return items;
  }

  nb::tuple node(NodeId id) {
    const Node& node = graph_.node(id);
    const Tag tag = graph_.label(id).tag;
    const CallSite* const site = tag == no_tag ? nullptr : &store_.sites.at(tag);
    const TorchOperator* const op = site != nullptr ? site->op : nullptr;
    nb::list args;
    nb::dict kwargs;
    nb::list bodies;
    for_each_argument(graph_.operands(node), [&](size_t at, std::span<const Operand> operands) {
      if (operands.front().kind() == Operand::Kind::graph) {
        bodies.append(index(operands.front().graph()));
      } else if (op == nullptr || at < site->positional) {
        args.append(argument(operands));
      } else if ((site->keywords >> at & 1) != 0) {
        kwargs[op->parameter_names[at]] = argument(operands);
      }
    });
    nb::list results;
    for (uint32_t at = 0; at < node.result_count; ++at) {
      results.append(values_[index(node.result(at))]);
    }
    const Argument& scope = store_.context.constant(node.annotation);
    return nb::make_tuple(op != nullptr ? op->target : nb::cast(node.op->name()), args,
                          op != nullptr ? nb::object(kwargs) : nb::object(bodies), results,
                          static_cast<int>(op != nullptr ? op->form : ResultForm::tuple),
                          scope.is_none() ? 0 : scope.integer(),
                          site == nullptr ? nb::object(nb::none())
                                          : nb::make_tuple(site->stack, site->module,
                                                           site->function, site->function_calls));
  }

  TraceStore& store_;
  const Graph& graph_;
  std::vector<nb::object> values_;
  uint32_t position_ = 0;
};

}  // namespace

nb::tuple TracedProgram::graph(uint32_t number) const {
  return GraphReader(*store_, program_.graph(GraphId{number})).read();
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

nb::list TracedProgram::violations() const {
  nb::list all;
  for (const ConstraintViolation& found : constraint_violations(program_)) {
    all.append(nb::make_tuple(found.symbol, to_string(found.kind), found.guard, found.op,
                              found.source, found.declaration));
  }
  return all;
}

std::pair<TracedProgram, tools::Report> TracedProgram::fold(const std::string& name,
                                                            uint32_t min_nodes, bool lifts_numbers,
                                                            double trace_seconds) const {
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
  const detail::Plan plan =
      plan_folding(program_, store_->tracer.facts(), detail::Target::exported(),
                   {.min_nodes = min_nodes, .lift_numbers = lifts_numbers});
  detail::Applied folded = apply(program_, plan);
  report.fold_seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  report.analysis = std::move(folded.analysis);
  TracedProgram result = *this;
  result.program_ = std::move(folded.program);
  return {std::move(result), std::move(report)};
}

}  // namespace refold::python
