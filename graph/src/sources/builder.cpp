// A front end's own IR is kept as an ordinary graph whose facts are given. It is folded like any
// other, and the answer is read off the folded graph by position.
#include "refold/graph/builder.h"

#include <fmt/core.h>

#include <algorithm>

#include "compare/difference.h"
#include "transforms/folder.h"

namespace refold {

struct GraphBuilder::State {
  explicit State(FakeMode& mode) : program(mode) {}

  void require_value(ValueId value) const {
    if (index(value) >= graph.value_count()) {
      throw UsageError(fmt::format("value {} has not been added to this builder", index(value)));
    }
  }

  // Returns how many arguments there are.
  size_t check_operands(std::span<const Operand> operands) const {
    size_t arguments = 0;
    size_t items_left = 0;
    for (const Operand operand : operands) {
      const bool is_list = operand.kind() == Operand::Kind::list;
      if (operand.kind() == Operand::Kind::graph || (is_list && items_left > 0)) {
        throw UsageError("an operand must be a value, a constant or a list of those");
      }
      if (operand.is_value()) require_value(operand.value());
      if (items_left == 0) ++arguments;
      items_left = is_list ? operand.length() : items_left - (items_left > 0 ? 1 : 0);
    }
    if (items_left > 0) throw UsageError("a list is longer than the operands after it");
    return arguments;
  }

  Argument lasting(const Argument& value) const {
    if (value.is_tensor() || value.kind() < ArgumentKind::list) return value;
    return program.context().constant(program.context().intern(value));
  }

  // The context shortens PyTorch's names, so the whole name goes in as one more parameter.
  OpId operator_of(const NewNode& node, size_t arguments) const {
    if (!node.argument_names.empty() && node.argument_names.size() != arguments) {
      throw UsageError(fmt::format("{}: there are {} argument names for {} arguments", node.op,
                                   node.argument_names.size(), arguments));
    }
    std::vector<std::string_view> names(node.argument_names.begin(), node.argument_names.end());
    names.resize(arguments);
    names.push_back(node.op);
    return program.context().unknown_operator(node.op, names);
  }

  ValueId note(ValueId id, const Argument& value) {
    facts.values.push_back(value);
    graph.record(id, value);
    return id;
  }

  Program program;
  Graph graph;
  GraphFacts facts;
  std::vector<Operand> outputs;
  std::vector<ValueId> last_results;
};

namespace {

// Walks the folded program as if it were inlined, beside the original graph.
class CallCollector {
 public:
  CallCollector(const Graph& original, const detail::FoldedWithIds& folded)
      : original_(original), program_(folded.folded.program), calls_(folded.bodies.size()) {
    for (size_t number = 0; number < folded.bodies.size(); ++number)
      numbers_[folded.bodies[number]] = number;
  }

  std::vector<std::vector<RegionCall>> collect() && {
    std::vector<Tag> inputs;
    for (const ValueId input : original_.inputs()) inputs.push_back(original_.label(input).tag);
    walk(program_.root(), inputs, std::nullopt, 0);
    return std::move(calls_);
  }

 private:
  // Returns the tags of the graph's outputs.
  std::vector<Tag> walk(const Graph& graph, std::span<const Tag> inputs, std::optional<size_t> body,
                        size_t call) {
    std::vector<Tag> tags(graph.value_count(), no_tag);
    for (size_t at = 0; at < inputs.size(); ++at) tags[index(graph.inputs()[at])] = inputs[at];
    const auto tags_of = [&](std::span<const Operand> operands) {
      std::vector<Tag> found(operands.size());
      std::ranges::transform(operands, found.begin(),
                             [&](Operand operand) { return tags[index(operand.value())]; });
      return found;
    };
    for (const Node& node : graph.nodes()) {
      if (node.op->higher_order == HigherOrder::no) {
        const Node& own = original_.nodes()[next_++];
        for (uint32_t at = 0; at < node.result_count; ++at)
          tags[index(node.result(at))] = original_.label(own.result(at)).tag;
        continue;
      }
      const GraphId callee = graph.operands(node)[0].graph();
      const size_t number = numbers_.at(callee);
      RegionCall made{.operands = tags_of(graph.operands(node).subspan(1)),
                      .parent = body,
                      .parent_call = call};
      const uint32_t first = next_;
      made.results = walk(program_.graph(callee), made.operands, number, calls_[number].size());
      for (uint32_t at = first; at < next_; ++at)
        made.nodes.push_back(original_.label(NodeId{at}).tag);
      std::ranges::copy(made.results, tags.begin() + node.first_result);
      calls_[number].push_back(std::move(made));
    }
    return tags_of(graph.outputs());
  }

  const Graph& original_;
  const Program& program_;
  std::map<GraphId, size_t> numbers_;
  std::vector<std::vector<RegionCall>> calls_;
  uint32_t next_ = 0;
};

}  // namespace

GraphBuilder::GraphBuilder(FakeMode& mode) : state_(std::make_unique<State>(mode)) {}
GraphBuilder::~GraphBuilder() = default;
GraphBuilder::GraphBuilder(GraphBuilder&&) noexcept = default;
GraphBuilder& GraphBuilder::operator=(GraphBuilder&&) noexcept = default;

Operand GraphBuilder::constant(const Argument& attribute) {
  for_each_leaf({&attribute, 1}, [](const Argument& leaf) {
    if (leaf.is_symbolic_scalar())
      throw UsageError("a symbolic scalar is a value, and not a constant");
  });
  return state_->program.context().intern(attribute);
}

ValueId GraphBuilder::add_input(const NewValue& input) {
  const Argument value = state_->lasting(input.value);
  return state_->note(state_->graph.add_input({state_->program.keep(input.name), input.tag}),
                      value);
}

std::span<const ValueId> GraphBuilder::add_node(const NewNode& node) {
  State& state = *state_;
  const OpId op = state.operator_of(node, state.check_operands(node.operands));
  std::vector<StorageId> written;
  for (const ValueId value : node.writes) {
    state.require_value(value);
    if (!state.facts.value(value).is_tensor())
      throw UsageError(fmt::format("{}: only a tensor can be written to", node.op));
    written.push_back(state.facts.value(value).tensor().storage);
  }
  std::vector<Argument> results(node.results.size());
  std::ranges::transform(node.results, results.begin(),
                         [&](const NewValue& result) { return state.lasting(result.value); });

  const SettingsId settings = state.program.mode().settings_id();
  state.graph.add_node(
      {op,
       node.operands,
       {state.program.keep(node.name), node.tag},
       state.program.keep(node.location),
       settings == state.program.settings() ? std::nullopt : std::optional(settings)});
  state.facts.nodes.push_back({settings, static_cast<uint32_t>(state.facts.writes.size()),
                               static_cast<uint32_t>(written.size()), node.effects, true,
                               node.changes_metadata});
  state.facts.writes.insert(state.facts.writes.end(), written.begin(), written.end());
  state.last_results.clear();
  for (size_t at = 0; at < results.size(); ++at) {
    const Label label{state.program.keep(node.results[at].name), node.results[at].tag};
    state.last_results.push_back(state.note(state.graph.add_result(label), results[at]));
  }
  return state.last_results;
}

void GraphBuilder::add_output(ValueId value) {
  state_->require_value(value);
  state_->outputs.emplace_back(value);
}

Regions GraphBuilder::find_regions(const FoldOptions& options) const {
  // A store of its own is released with the answer; the text stays in the builder's.
  Program program(state_->program.mode());
  program.set_settings(state_->program.settings());
  Graph root = state_->graph;
  root.set_outputs(state_->outputs);
  program.set_root(program.add_graph(std::move(root)));
  detail::FoldedWithIds folded = detail::fold_program(program, state_->facts, options, true);
  Regions regions{CallCollector(program.root(), folded).collect(),
                  std::move(folded.folded.analysis)};
  regions.analysis.declared_pure.clear();
  return regions;
}

std::optional<Mismatch> GraphBuilder::first_mismatch(const GraphBuilder& other) const {
  Graph left = state_->graph;
  Graph right = other.state_->graph;
  left.set_outputs(state_->outputs);
  right.set_outputs(other.state_->outputs);
  const auto entered = [](const State& state, const Graph& graph) {
    return detail::EnteredGraph{state.program, graph, state.facts.values, state.program.settings(),
                                &state.facts};
  };
  return detail::first_mismatch(entered(*state_, left), entered(*other.state_, right));
}

}  // namespace refold
