// The inverse of folding: each call is replaced by the nodes of its body.
#include <fmt/format.h>
#include <tsl/robin_map.h>

#include <map>

#include "formats/reading.h"
#include "refold/graph/fold.h"
#include "refold/graph/graph_writer.h"
#include "refold/graph/limits.h"

namespace refold {
namespace {

bool is_invocation(const Node& node) {
  return node.op->higher_order == HigherOrder::invoke_subgraph;
}

/// Builds one graph without calls.
class Expansion {
 public:
  /// `expanded` has the graphs that the other higher-order nodes now take.
  Expansion(Program& program, const std::map<GraphId, GraphId>& expanded)
      : program_(program), expanded_(expanded) {}

  Graph run(const Graph& source) && {
    out_.graph.set_name(source.name());
    // The graph's own names are known outside it, so they stay.
    for (uint32_t value = 0; value < source.value_count(); ++value)
      suffixes_.emplace(source.label(ValueId{value}).name, 0);
    std::vector<Operand> inputs;
    for (const ValueId input : source.inputs())
      inputs.emplace_back(out_.add_input(detail::same_value(source, input)));
    out_.graph.set_outputs(append(source, inputs, {}, nullptr, std::nullopt));
    return std::move(out_.graph);
  }

 private:
  using Labels = std::map<ValueId, Label>;

  Label fresh(Label label) {
    if (label.name.empty()) return label;
    for (const std::string_view stem = label.name; !suffixes_.emplace(label.name, 0).second;) {
      label.name = program_.keep(fmt::format("{}_{}", stem, ++suffixes_[stem]));
    }
    return label;
  }

  // `given` has the labels of the results that stand for a caller's values. `call` is null at the
  // top.
  std::vector<Operand> append(const Graph& graph, std::span<const Operand> inputs,
                              const Labels& given, const Node* call,
                              std::optional<SettingsId> settings) {
    std::vector<Operand> values(graph.value_count());
    for (size_t at = 0; at < inputs.size(); ++at) values[index(graph.inputs()[at])] = inputs[at];
    const auto translate = [&](Operand operand) {
      if (operand.is_value()) return values[index(operand.value())];
      return operand.kind() == Operand::Kind::graph && expanded_.contains(operand.graph())
                 ? Operand(expanded_.at(operand.graph()))
                 : operand;
    };
    const auto label_of = [&](ValueId value) {
      const auto found = given.find(value);
      return found != given.end() ? found->second
             : call == nullptr    ? graph.label(value)
                                  : fresh(graph.label(value));
    };
    for (uint32_t at = 0; at < graph.nodes().size(); ++at) {
      const Node& node = graph.nodes()[at];
      const std::vector<Operand> operands = translated(graph.operands(node), translate);
      const std::optional<SettingsId> own_settings = node.settings ? node.settings : settings;
      if (is_invocation(node)) {
        const Graph& body = program_.graph(graph.operands(node)[0].graph());
        const uint32_t count =
            std::min(node.result_count, static_cast<uint32_t>(body.outputs().size()));
        Labels labels;
        for (uint32_t result = 0; result < count; ++result) {
          const Operand output = body.outputs()[result];
          if (output.is_value() && !graph.label(node.result(result)).name.empty())
            labels.emplace(output.value(), label_of(node.result(result)));
        }
        const std::vector<Operand> results =
            append(body, std::span(operands).subspan(1), labels, &node, own_settings);
        std::copy_n(results.begin(), count, values.begin() + node.first_result);
        continue;
      }
      std::vector<detail::GraphWriter::NewValue> results;
      for (uint32_t result = 0; result < node.result_count; ++result) {
        results.emplace_back(detail::same_value(graph, node.result(result))).label =
            label_of(node.result(result));
      }
      Graph::NewNode copy = detail::same_node(graph, NodeId{at}, operands);
      copy.settings = own_settings;
      const Node& added = out_.append(copy, results);
      for (uint32_t result = 0; result < node.result_count; ++result)
        values[index(node.result(result))] = added.result(result);
    }
    return translated(graph.outputs(), translate);
  }

  template <class Translate>
  std::vector<Operand> translated(std::span<const Operand> operands, const Translate& translate) {
    std::vector<Operand> all;
    for_each_argument(operands, [&](size_t, std::span<const Operand> argument) {
      if (argument[0].kind() != Operand::Kind::list) return all.push_back(translate(argument[0]));
      std::vector<Operand> items(argument.size() - 1);
      std::ranges::transform(argument.subspan(1), items.begin(), translate);
      append_list(all, items, program_.context());
    });
    return all;
  }

  Program& program_;
  const std::map<GraphId, GraphId>& expanded_;
  detail::GraphWriter out_;
  // Each name that is taken, with the last suffix that was tried on it.
  tsl::robin_map<std::string_view, size_t> suffixes_;
};

}  // namespace

Program inline_calls(const Program& program) {
  const std::vector<GraphId> graphs = program.graphs();
  // The work of expanding each graph: its nodes and its calls.
  std::map<GraphId, size_t> sizes;
  std::map<GraphId, bool> stays_a_graph{{program.root_id(), true}};
  for (const GraphId id : graphs) {
    const Graph& graph = program.graph(id);
    size_t size = graph.nodes().size();
    for (const Node& node : graph.nodes()) {
      for (const Operand operand : graph.operands(node)) {
        if (operand.kind() != Operand::Kind::graph) continue;
        size += sizes.at(operand.graph());
        stays_a_graph[operand.graph()] |= !is_invocation(node);
      }
    }
    if (size > limits::max_nodes)
      detail::throw_past_limit("the number of nodes after inlining", limits::max_nodes,
                               "max_nodes");
    sizes[id] = size;
  }
  Program inlined = program;
  std::map<GraphId, GraphId> expanded;
  for (const GraphId id : graphs) {
    if (!stays_a_graph[id]) continue;
    const GraphId without_calls =
        inlined.add_graph(Expansion(inlined, expanded).run(program.graph(id)));
    expanded[id] = without_calls;
  }
  inlined.set_root(expanded.at(program.root_id()));
  return inlined;
}

}  // namespace refold
