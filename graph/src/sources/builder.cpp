// A front end's own IR is kept as an ordinary graph whose nodes are all observed. It is planned
// like any other, and the answer is the plan in the front end's tags.
#include "refold/graph/builder.h"

#include <fmt/format.h>

#include <algorithm>

#include "compare/difference.h"
#include "refold/graph/graph_writer.h"
#include "refold/graph/plan.h"

namespace refold {

struct GraphBuilder::State : detail::GraphWriter {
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

  NewValue kept(const GraphBuilder::NewValue& given) {
    const Argument value = lasting(given.value);
    return {{program.keep(given.name), given.tag}, value, value};
  }

  Program program;
  std::vector<Operand> outputs;
  std::vector<ValueId> last_results;
};

namespace {

// A nested body is planned in the first copy of its parent, and stands for one in every copy.
class CallCollector {
 public:
  CallCollector(const Graph& graph, const detail::Plan& plan, std::span<const uint32_t> bodies)
      : graph_(graph), plan_(plan), bodies_(bodies), calls_(bodies.size()) {}

  std::vector<std::vector<RegionCall>> collect() && {
    walk(plan_.root(), 0, {}, std::nullopt);
    return std::move(calls_);
  }

 private:
  // The copy of `caller` starts `shift` nodes after its first, and takes `operands`.
  void walk(const detail::PlannedGraph& caller, int64_t shift, std::span<const ValueId> operands,
            std::optional<size_t> parent) {
    const size_t parent_call = parent ? calls_[*parent].size() - 1 : 0;
    const auto in_this_copy = [&](ValueId value) {
      if (!caller.run) return value;
      const auto passed = std::ranges::find(caller.run->operands, value);
      if (passed != caller.run->operands.end())
        return operands[passed - caller.run->operands.begin()];
      const uint32_t producer = index(graph_.producer(value));
      return graph_.nodes()[producer + shift].result(index(value) -
                                                     graph_.nodes()[producer].first_result);
    };
    for (const detail::PlannedCall& call : caller.calls) {
      const auto number =
          static_cast<size_t>(std::ranges::find(bodies_, call.body) - bodies_.begin());
      RegionCall& made =
          calls_[number].emplace_back(RegionCall{.parent = parent, .parent_call = parent_call});
      for (uint32_t at = call.begin; at < call.end; ++at)
        made.nodes.push_back(graph_.label(static_cast<NodeId>(at + shift)).tag);
      std::vector<ValueId> passed;
      for (const ValueId operand : call.operands)
        made.operands.push_back(graph_.label(passed.emplace_back(in_this_copy(operand))).tag);
      for (const ValueId result : call.results)
        made.results.push_back(graph_.label(in_this_copy(result)).tag);
      const detail::PlannedGraph& body = plan_.graphs[call.body];
      walk(body, call.begin + shift - body.run->begin, passed, number);
    }
  }

  const Graph& graph_;
  const detail::Plan& plan_;
  std::span<const uint32_t> bodies_;
  std::vector<std::vector<RegionCall>> calls_;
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
  // It throws if the mode is gone.
  state_->program.mode();
  return state_->add_input(state_->kept(input));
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
  std::vector<State::NewValue> results;
  results.reserve(node.results.size());
  for (const NewValue& result : node.results) results.push_back(state.kept(result));

  const SettingsId settings = state.program.mode().settings_id();
  const Node& added = state.append(
      {.op = op,
       .operands = node.operands,
       .label = {state.program.keep(node.name), node.tag},
       .location = state.program.keep(node.location),
       .settings = settings == state.program.settings() ? std::nullopt : std::optional(settings),
       .observation = state.program.keep(detail::Observation{.effects = node.effects})},
      results,
      {.settings = settings,
       .effects = node.effects,
       .results_given = true,
       .changed_metadata = node.changes_metadata},
      written);
  state.last_results.clear();
  for (uint32_t at = 0; at < added.result_count; ++at)
    state.last_results.push_back(added.result(at));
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
  const detail::Plan plan = detail::plan_folding(program, state_->facts, {}, options);
  detail::Applied applied = detail::apply(program, plan);
  return {CallCollector(program.root(), plan, applied.bodies).collect(),
          std::move(applied.analysis)};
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
