#include "fx_folding.h"

#include <set>

namespace refold::python {

Folding::Folding(const Program& program, const GraphFacts& facts, const detail::Target& target,
                 const FoldOptions& options, Analysis& analysis)
    : plan_(plan_folding(program, facts, target, options)),
      program_(program),
      facts_(target.writes_operands ? facts : GraphFacts()),
      first_piece_(plan_.graphs.size() - 1) {
  detail::Applied applied =
      target.needs_pieces ? apply_with_pieces(program, plan_) : apply(program, plan_);
  program_ = applied.program;
  analysis = std::move(applied.analysis);
  for (size_t number = 0; number < applied.graphs.size(); ++number) {
    if (applied.graphs[number]) numbers_.emplace(*applied.graphs[number], number);
  }
}

const detail::PlannedGraph* Folding::planned(uint32_t graph) const {
  const auto found = numbers_.find(GraphId{graph});
  return found == numbers_.end() ? nullptr : &plan_.graphs[found->second];
}

std::vector<uint32_t> Folding::written_operands(uint32_t body) const {
  const detail::Run& run = plan_.graphs[numbers_.at(GraphId{body})].run.value();
  std::set<StorageId> written;
  for (uint32_t at = run.begin; at < run.end && !facts_.writes.empty(); ++at) {
    for (const StorageId storage : facts_.written(NodeId{at})) written.insert(storage);
  }
  std::vector<uint32_t> positions;
  for (uint32_t at = 0; at < run.operands.size() && !written.empty(); ++at) {
    const Argument& operand = facts_.value(run.operands[at]);
    if (operand.is_tensor() && written.contains(operand.tensor().storage)) positions.push_back(at);
  }
  return positions;
}

nb::bytes Folding::key(uint32_t body) const {
  const std::string key = detail::body_key(program_, GraphId{body});
  return nb::bytes(key.data(), key.size());
}

nb::tuple read_graph(const Graph& graph, const detail::PlannedGraph* planned,
                     const std::function<nb::object(Operand)>& value,
                     const std::function<nb::object(NodeId)>& node) {
  nb::list inputs;
  for (const ValueId input : graph.inputs()) inputs.append(value(input));
  nb::list nodes;
  size_t calls_read = 0;
  for (uint32_t at = 0; at < graph.nodes().size(); ++at) {
    const Node& made = graph.nodes()[at];
    if (graph.label(NodeId{at}).tag != no_tag) {
      nodes.append(node(NodeId{at}));
      continue;
    }
    // The others make the tensors for the next call's numbers.
    if (made.op->higher_order != HigherOrder::invoke_subgraph) continue;
    REFOLD_CHECK(planned != nullptr);
    const detail::PlannedCall& own = planned->calls.at(calls_read++);
    const std::span<const Operand> operands = graph.operands(made);
    BodyCall call{.body = index(operands.front().graph()), .run = {own.begin, own.end}};
    for (const Operand operand : operands.subspan(1, own.operands.size()))
      call.operands.append(value(operand));
    for (const Argument& number : own.numbers) {
      if (number.kind() == ArgumentKind::integer) {
        call.numbers.append(number.integer());
      } else {
        call.numbers.append(number.floating());
      }
    }
    for (uint32_t result = 0; result < made.result_count; ++result)
      call.results.append(value(made.result(result)));
    nodes.append(std::move(call));
  }
  nb::list outputs;
  for (const Operand output : graph.outputs()) outputs.append(value(output));
  return nb::make_tuple(inputs, nodes, outputs);
}

}  // namespace refold::python
