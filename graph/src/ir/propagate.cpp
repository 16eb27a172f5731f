// Propagation: each node becomes one call on the program's `FakeMode`.
//
// A rule is always preferred. The results recorded for a node stand in only where there is none, or
// inside a vmap scope, whose tensors have a dimension that their metadata does not show. A node
// with an `Observation` has examples instead, which a rule never overrides; see examples.h.
#include "refold/graph/propagate.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "ir/in_place_change.h"
#include "ir/node_runner.h"
#include "refold/graph/graph_writer.h"

namespace refold {
namespace detail {

NodeRunner::NodeRunner(const GraphStore& store, const Graph& graph,
                       std::span<const Argument> inputs)
    : store_(store),
      graph_(graph),
      mode_(store.mode()),
      context_(mode_.context()),
      entry_settings_(mode_.settings_id()),
      restore_settings_(mode_, entry_settings_),
      location_(mode_, {}) {
  if (inputs.size() != graph.inputs().size()) {
    throw ShapeError(fmt::format("graph {} takes {} inputs, but was given {}", graph.name(),
                                 graph.inputs().size(), inputs.size()));
  }
  facts_.values.resize(graph.value_count());
  facts_.nodes.resize(graph.nodes().size());
  for (size_t at = 0; at < inputs.size(); ++at) {
    facts_.values[index(graph.inputs()[at])] = inputs[at];
  }
}

[[gnu::always_inline]] inline Argument NodeRunner::argument(Operand operand) const {
  if (operand.is_value()) return facts_.value(operand.value());
  if (operand.kind() == Operand::Kind::constant) return context_.constant(operand.constant());
  return store_.at(operand.graph());
}

// The arguments are at the start of the buffer, and the items of lists after room for all of them.
[[gnu::always_inline]] inline std::span<const Argument> NodeRunner::gather_arguments(
    const Node& node) {
  const std::span<const Operand> operands = graph_.operands(node);
  if (arguments_.size() < 2 * operands.size()) arguments_.resize(2 * operands.size());
  Argument* const first = arguments_.data();
  Argument* next = first;
  Argument* next_item = first + operands.size();
  for (auto operand = operands.begin(); operand != operands.end(); ++operand) {
    if (operand->kind() != Operand::Kind::list) {
      *next++ = argument(*operand);
      continue;
    }
    const uint32_t length = operand->length();
    *next++ = Argument::list(std::span<const Argument>(next_item, length));
    for (uint32_t at = 0; at < length; ++at) *next_item++ = argument(*++operand);
  }
  return {first, next};
}

[[gnu::always_inline]] inline void NodeRunner::keep_results(const Node& node,
                                                            const CallResult& result,
                                                            NodeFacts& facts) {
  Argument* const values = facts_.values.data() + node.first_result;
  if (result.values.size() == 1 && node.result_count == 1) [[likely]] {
    *values = result.values.front();
  } else {
    check_result_count(node, result.values.size());
    std::copy_n(result.values.begin(), std::min<size_t>(result.values.size(), node.result_count),
                values);
  }
  if (result.effects == Effects::none && result.written.empty() && !result.changed_metadata) return;

  note_effects(result, facts, facts_.writes);
  if (result.changed_metadata && !is_observed(node))
    follow_metadata_change(node, result.values.front());
}

[[gnu::always_inline]] inline void NodeRunner::run(NodeId id) {
  const Node& node = graph_.node(id);
  NodeFacts& facts = facts_.nodes[index(id)];
  facts.settings = node.settings.value_or(entry_settings_);
  location_.point_to(node.location);
  if (node.settings) [[unlikely]]
    mode_.set_settings(*node.settings);
  const std::span<const Argument> arguments = gather_arguments(node);
  keep_results(node,
               node.observation == nullptr ? call_or_assume(node, arguments, facts)
                                           : call_with_examples(node, arguments, facts),
               facts);
  if (node.settings) [[unlikely]]
    mode_.set_settings(entry_settings_);
}

[[gnu::always_inline]] inline const CallResult& NodeRunner::call_or_assume(
    const Node& node, std::span<const Argument> arguments, NodeFacts& facts) {
  const bool in_scope = open_scopes_ > 0;
  if (has(node.op->effects, Effects::opens_scope | Effects::closes_scope)) [[unlikely]] {
    open_scopes_ =
        std::max(0, open_scopes_ + (has(node.op->effects, Effects::opens_scope) ? 1 : -1));
  }
  if (in_scope) [[unlikely]] {
    if (!gather_record(node)) {
      throw NoRuleError(
          fmt::format("{}: rules do not apply inside a vmap scope, and no result is recorded",
                      node.op->name()));
    }
  } else if (node.op->has_rule() || !gather_record(node)) [[likely]] {
    try {
      return mode_.call(node.op, arguments);
    } catch (const NoRuleError&) {
      if (!gather_record(node)) throw;
    }
  }
  facts.results_given = true;
  return mode_.assume(node.op, arguments, record_,
                      in_scope ? BypassReason::vmap_scope : BypassReason::no_rule);
}

const CallResult& NodeRunner::call_with_examples(const Node& node,
                                                 std::span<const Argument> arguments,
                                                 NodeFacts& facts) {
  if (!examples_) examples_.emplace(mode_, graph_, facts_);
  if (is_observed(node)) {
    facts.results_given = true;
    return mode_.note_observed(node.op, examples_->as_observed(node));
  }
  try {
    const CallResult& result = call_or_assume(node, arguments, facts);
    if (facts.results_given || examples_->agree_with(node, result))
      return examples_->with_aliasing(node, result);
  } catch (const ShapeError&) {
    // PyTorch ran the node, so the rule has missed something.
    if (!gather_record(node)) throw;
  }
  gather_record(node);
  facts.results_given = true;
  return examples_->with_aliasing(node, mode_.assume(node.op, arguments, record_));
}

// False if a result that has a name has no record.
bool NodeRunner::gather_record(const Node& node) {
  record_.clear();
  for (uint32_t at = 0; at < node.result_count; ++at) {
    const Argument* const recorded = graph_.recorded(node.result(at));
    const Label& label = graph_.label(node.result(at));
    const std::optional<Argument> record = recorded != nullptr  ? *recorded
                                           : label.name.empty() ? std::optional(Argument())
                                                                : store_.late_record(label.tag);
    if (!record) return false;
    record_.push_back(*record);
  }
  return true;
}

// Files mark "no result" with one absent result, and may leave a result that nothing uses out.
void NodeRunner::check_result_count(const Node& node, size_t returned) const {
  size_t named = node.result_count;
  while (named > 0 && graph_.label(node.result(named - 1)).name.empty()) --named;
  if (named == 0 || (named <= returned && returned <= node.result_count)) return;
  const std::string_view source = mode_.location().source;
  throw ShapeError(fmt::format("{}: the call has {} results, but the node has {}{}",
                               node.op->name(), returned, node.result_count,
                               source.empty() ? "" : fmt::format(" (at {})", source)));
}

void NodeRunner::follow_metadata_change(const Node& node, const Argument& changed) {
  for (const ValueId name : names_of_first_argument(graph_, facts_.values, node)) {
    changed_values_.emplace_back(name, std::exchange(facts_.values[index(name)], changed));
  }
}

const Failure* NodeRunner::failed_operand(const Node& node) const {
  for (const Operand operand : graph_.operands(node)) {
    if (!operand.is_value()) continue;
    const NodeId producer = graph_.producer(operand.value());
    if (producer != no_node && facts_.node(producer).failed) return facts_.failure(producer);
  }
  return nullptr;
}

void NodeRunner::fail(NodeId id, FailureKind kind, std::string message) {
  mode_.set_settings(entry_settings_);
  const Node& node = graph_.node(id);
  facts_.nodes[index(id)] = {.settings = node.settings.value_or(entry_settings_),
                             .effects = Effects::unknown,
                             .failed = true};
  facts_.failures.push_back({id, kind, std::move(message)});
}

GraphFacts NodeRunner::run_all() && {
  const size_t node_count = graph_.nodes().size();
  for (uint32_t at = 0; at < node_count; ++at) {
    const NodeId id{at};
    if (!facts_.failures.empty()) [[unlikely]] {
      if (const Failure* cause = failed_operand(graph_.node(id))) {
        fail(id, FailureKind::upstream,
             fmt::format("its operand {} failed", graph_.display_name(cause->node)));
        continue;
      }
    }
    try {
      run(id);
    } catch (const NoRuleError& error) {
      fail(id, FailureKind::no_rule, error.what());
    } catch (const ShapeError& error) {
      fail(id, FailureKind::invalid, error.what());
    }
  }
  for (auto change = changed_values_.rbegin(); change != changed_values_.rend(); ++change) {
    facts_.values[index(change->first)] = change->second;
  }
  return std::move(facts_);
}

std::vector<Argument> NodeRunner::run_to_outputs() && {
  NodeId id{};
  const auto located = [&](const Error& error) {
    return fmt::format("in body {}, node {}: {}", graph_.name(), graph_.display_name(id),
                       error.what());
  };
  try {
    for (; index(id) < graph_.nodes().size(); id = NodeId{index(id) + 1}) run(id);
  } catch (const NoRuleError& error) {
    throw NoRuleError(located(error));
  } catch (const DataDependentError& error) {
    throw DataDependentError(located(error));
  } catch (const ShapeError& error) {
    throw ShapeError(located(error));
  }
  std::vector<Argument> outputs;
  outputs.reserve(graph_.outputs().size());
  for (const Operand output : graph_.outputs()) outputs.push_back(argument(output));
  return outputs;
}

std::vector<Argument> StoredGraph::run(FakeMode& mode, std::span<const Argument> inputs) const {
  if (&mode != &store_.mode()) {
    throw UsageError(fmt::format("body {} belongs to a program of another FakeMode", identifier()));
  }
  return NodeRunner(store_, graph_, inputs).run_to_outputs();
}

}  // namespace detail

std::string_view to_string(FailureKind kind) {
  constexpr std::array<std::string_view, 3> names = {"invalid", "no_rule", "upstream"};
  return names.at(static_cast<size_t>(kind));
}

const Failure* GraphFacts::failure(NodeId id) const {
  const auto found = std::ranges::lower_bound(failures, id, {}, &Failure::node);
  return found != failures.end() && found->node == id ? &*found : nullptr;
}

GraphFacts propagate(const Program& program) {
  const Graph& root = program.root();
  std::vector<Argument> inputs;
  inputs.reserve(root.inputs().size());
  for (const ValueId input : root.inputs()) {
    const Argument* const example = root.recorded(input);
    if (example == nullptr) {
      throw UsageError(fmt::format("input {} has no example", root.label(input).name));
    }
    inputs.push_back(*example);
  }
  const SettingsScope settings(program.mode(), program.settings());
  return propagate(program, program.root_id(), inputs);
}

GraphFacts propagate(const Program& program, GraphId graph, std::span<const Argument> inputs) {
  const auto& stored = static_cast<const detail::StoredGraph&>(program.subgraph(graph));
  return detail::NodeRunner(stored.store(), stored.graph(), inputs).run_all();
}

}  // namespace refold
