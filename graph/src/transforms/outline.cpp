// The source's nodes are copied in order, and each call stands where its run was. Runs are
// consecutive nodes of one topological order, so the result has no cycle.
#include "transforms/outline.h"

#include <fmt/format.h>
#include <tsl/robin_set.h>

#include <algorithm>

#include "ir/main_module.h"

namespace refold::detail {
namespace {

class Outliner {
 public:
  Outliner(Program& program, const PlannedGraph& planned, const GraphOfPlanned& graph_of,
           const GraphFacts* facts)
      : program_(program),
        source_(program.graph(planned.source)),
        planned_(planned),
        graph_of_(graph_of),
        facts_(facts),
        renumbered_(source_.value_count()),
        replaced_(planned.replaced),
        lifted_(planned.lifted) {}

  Outlined run(uint64_t& calls_made) && {
    const std::optional<Run>& run = planned_.run;
    out_.graph.set_name(program_.keep(planned_.name));
    for (const ValueId input : run ? run->operands : source_.inputs())
      define(input, out_.add_input(value_for(input, !run)));
    for (size_t at = 0; at < lifted_.size(); ++at)
      numbers_.push_back(out_.add_input({{new_number_name()}}));

    uint32_t next = run ? run->begin : 0;
    for (const PlannedCall& call : planned_.calls) {
      while (next < call.begin) copy_node(next++);
      add_call(call, calls_made++);
      next = call.end;
    }
    for (const size_t end = run ? run->end : source_.nodes().size(); next < end;) copy_node(next++);
    out_.cuts.push_back(next);

    std::vector<Operand> outputs(source_.outputs().begin(), source_.outputs().end());
    if (run) outputs.assign(run->results.begin(), run->results.end());
    for (Operand& output : outputs) output = translated(output);
    out_.graph.set_outputs(std::move(outputs));
    return std::move(out_);
  }

 private:
  GraphWriter::NewValue value_for(ValueId id, bool keeps_record) const {
    const Argument fact = facts_ != nullptr ? facts_->value(id) : Argument();
    return keeps_record ? same_value(source_, id, fact)
                        : GraphWriter::NewValue{source_.label(id), fact};
  }

  void define(ValueId original, ValueId copy) {
    renumbered_[index(original)] = copy;
    if (facts_ == nullptr) return;
    out_.origins.resize(index(copy));
    out_.origins.push_back(original);
  }

  Operand translated(Operand operand) const {
    return operand.is_value() ? Operand(renumbered_[index(operand.value())]) : operand;
  }

  std::string_view new_number_name() {
    for (uint32_t value = 0; numbers_named_ == 0 && value < source_.value_count(); ++value)
      all_names_.insert(source_.label(ValueId{value}).name);
    std::string name;
    do {
      name = fmt::format("number_{}", numbers_named_++);
    } while (all_names_.contains(name));
    return program_.keep(name);
  }

  void copy_node(uint32_t position) {
    const NodeId id{position};
    const Node& node = source_.node(id);
    operands_.clear();
    for (const Operand operand : source_.operands(node)) operands_.push_back(translated(operand));
    for (; !replaced_.empty() && replaced_[0].first.node <= position;
         replaced_ = replaced_.subspan(1)) {
      const auto& [place, graph] = replaced_[0];
      if (place.node == position) operands_[place.operand] = graph_of_(graph);
    }
    for (; !lifted_.empty() && lifted_[0].node == position; lifted_ = lifted_.subspan(1))
      operands_[lifted_[0].operand] = numbers_[numbers_.size() - lifted_.size()];
    results_.clear();
    for (uint32_t at = 0; at < node.result_count; ++at)
      results_.push_back(value_for(node.result(at), true));
    const Graph::NewNode copy = same_node(source_, id, operands_);
    const Node& added = facts_ != nullptr
                            ? out_.append(copy, results_, facts_->node(id), facts_->written(id))
                            : out_.append(copy, results_);
    for (uint32_t at = 0; at < node.result_count; ++at) define(node.result(at), added.result(at));
    out_.cuts.push_back(position);
  }

  ValueId add_number(const Argument& value, const Location* location) {
    static const OpId scalar_tensor = get_operator("aten.scalar_tensor");
    const Keyword options[] = {{"dtype", DType::float64}, {"device", Device()}};
    std::vector<Operand> operands;
    for (const Argument& argument : bind_arguments(*scalar_tensor, {&value, 1}, options))
      operands.emplace_back(program_.context().intern(argument));
    const GraphWriter::NewValue result{{new_number_name()}};
    return out_
        .append({.op = scalar_tensor, .operands = operands, .location = location}, {&result, 1})
        .result();
  }

  void add_call(const PlannedCall& call, uint64_t number) {
    static const OpId invoke_subgraph = get_operator("higher_order.invoke_subgraph");
    const Location* location = source_.nodes()[call.begin].location;
    if (facts_ == nullptr) {
      Location own = location != nullptr ? *location : Location();
      own.module = main_module(source_, call.begin, call.end);
      location = program_.keep(own);
    }

    operands_.assign(1, graph_of_(call.body));
    for (const ValueId operand : call.operands) operands_.push_back(translated(operand));
    NodeFacts known;
    if (facts_ != nullptr) {
      BodyEffects effects;
      for (uint32_t at = call.begin; at < call.end; ++at) effects.add(facts_->nodes[at].effects);
      known = {.settings = facts_->nodes[call.begin].settings, .effects = effects.total()};
    } else {
      for (const Argument& value : call.numbers) {
        operands_.push_back(value.kind() == ArgumentKind::integer
                                ? Operand(program_.context().intern(value))
                                : add_number(value, location));
      }
    }
    results_.clear();
    for (const ValueId result : call.results) results_.push_back(value_for(result, false));
    const Node& added = out_.append(
        {invoke_subgraph, operands_, {program_.keep(fmt::format("call_{}", number))}, location},
        results_, known);
    for (uint32_t at = 0; at < added.result_count; ++at) define(call.results[at], added.result(at));
    out_.cuts.push_back(call.begin);
  }

  Program& program_;
  const Graph& source_;
  const PlannedGraph& planned_;
  const GraphOfPlanned& graph_of_;
  const GraphFacts* facts_;
  Outlined out_;
  std::vector<ValueId> renumbered_;
  // What the nodes so far have left of these two lists.
  std::span<const std::pair<OperandPlace, uint32_t>> replaced_;
  std::span<const OperandPlace> lifted_;
  std::vector<ValueId> numbers_;
  tsl::robin_set<std::string_view> all_names_;
  size_t numbers_named_ = 0;
  std::vector<Operand> operands_;
  std::vector<GraphWriter::NewValue> results_;
};

}  // namespace

Outlined outline(Program& program, const PlannedGraph& planned, const GraphOfPlanned& graph_of,
                 const GraphFacts* facts, uint64_t& calls_made) {
  return Outliner(program, planned, graph_of, facts).run(calls_made);
}

}  // namespace refold::detail
