// Tracing marked regions, branches and loops.
#include <algorithm>
#include <limits>

#include "sources/trace.h"

namespace refold::detail {

std::vector<Value> Trace::cond(const Value& predicate, std::span<const Value> operands,
                               const Tracer::BodyFunction& if_true,
                               const Tracer::BodyFunction& if_false) {
  const BodyPair pair = trace_pair(operands, false, if_true, if_false);
  const std::vector<Argument> inputs = currents(pair.captured);
  static const OpId op = get_operator("higher_order.cond");
  const CallResult& result =
      mode_.call(op, {current(predicate), program_.subgraph(pair.first),
                      program_.subgraph(pair.second), Argument::list(inputs)});
  std::vector<Operand> call{operand(predicate), pair.first, pair.second};
  append(call, pair.captured);
  return with_doubts(add_node(op, call, result), pair.doubted_results);
}

std::vector<Value> Trace::while_loop(const std::vector<Value>& carried,
                                     const Tracer::BodyFunction& condition,
                                     const Tracer::BodyFunction& body) {
  const BodyPair pair = trace_pair(carried, true, condition, body);
  const std::vector<Value> additional(pair.captured.begin() + std::ssize(carried),
                                      pair.captured.end());
  const std::vector<Argument> first = currents(carried);
  const std::vector<Argument> others = currents(additional);
  static const OpId op = get_operator("higher_order.while_loop");
  const CallResult& result =
      mode_.call(op, {program_.subgraph(pair.first), program_.subgraph(pair.second),
                      Argument::list(first), Argument::list(others)});
  std::vector<Operand> call{pair.first, pair.second};
  append(call, carried);
  append(call, additional);
  // A loop that makes no trip returns what it was given.
  return with_doubts(with_doubts(add_node(op, call, result), pair.doubted_results),
                     doubts_about(carried));
}

std::vector<Value> Trace::region(std::string_view function, std::span<const Value> operands,
                                 const Tracer::BodyFunction& body) {
  require_unfinished();
  const ShapeEnv::Checkpoint before = mode_.shapes().checkpoint();
  const size_t depth = open_.size();
  OpenGraph& inner = open();
  std::vector<Argument> results;
  EndedRegion ended{.function = std::string(function), .settings = inner.settings};
  const uint64_t earlier_region = last_region_;
  const uint64_t constants_read_before = constants_read_;
  CallResult call;
  std::vector<StorageId> written;
  try {
    const SettingsScope settings(mode_, inner.settings);
    std::vector<Value> inputs;
    inputs.reserve(operands.size());
    for (const Value& operand : operands) inputs.push_back(handle(inner, capture(operand)));
    const std::vector<Value> outputs = body(inputs);
    for (const Value& output : outputs) results.push_back(current(output));
    set_outputs(outputs);
    written = inputs_written(inner);
    call = {results, written, effects_of(inner.facts)};
    for (const ValueId input : inner.graph.inputs())
      ended.examples.push_back(inner.facts.value(input));
    ended.body = bodies_.install(function, std::move(inner.graph), ended.examples, inner.settings);
  } catch (...) {
    open_.resize(depth);
    last_region_ = earlier_region;
    mode_.shapes().forget_asserts_since(before);
    throw;
  }
  const std::vector<Value> inputs = std::move(inner.captured);
  ended.captured.assign(inputs.begin() + std::ssize(operands), inputs.end());
  ended.doubted_inputs = doubts_about(inputs);
  ended.doubted_results = std::move(inner.doubted_outputs);
  ended.reads_constants = constants_read_ != constants_read_before;
  last_region_ = inner.serial;
  open_.pop_back();
  const EndedRegion& kept = regions_[last_region_] = std::move(ended);
  return with_doubts(add_call(kept.body, inputs, call), kept.doubted_results);
}

OpId Trace::invoke_subgraph() {
  static const OpId op = get_operator("higher_order.invoke_subgraph");
  return op;
}

std::vector<Value> Trace::add_call(GraphId body, std::span<const Value> inputs,
                                   const CallResult& result) {
  std::vector<Operand> operands{body};
  for (const Value& value : inputs) operands.push_back(operand(value));
  return add_node(invoke_subgraph(), operands, result);
}

Trace::BodyPair Trace::trace_pair(std::span<const Value> operands, bool is_loop,
                                  const Tracer::BodyFunction& first_body,
                                  const Tracer::BodyFunction& second_body) {
  OpenGraph first = trace_branch(operands, operands.size(), is_loop, first_body);
  OpenGraph second = trace_branch(first.captured, operands.size(), is_loop, second_body);
  for (const Value& value : std::span(second.captured).subspan(first.captured.size())) {
    add_input(first, name_of(value), current(value));
  }
  std::vector<bool>& doubts = second.doubted_outputs;
  for (size_t at = 0; at < std::min(doubts.size(), first.doubted_outputs.size()); ++at)
    doubts[at] = doubts[at] || first.doubted_outputs[at];
  return {program_.add_graph(std::move(first.graph)), program_.add_graph(std::move(second.graph)),
          std::move(second.captured), std::move(doubts)};
}

Trace::OpenGraph Trace::trace_branch(std::span<const Value> inputs, size_t count, bool is_loop,
                                     const Tracer::BodyFunction& body) {
  require_unfinished();
  const ShapeEnv::Checkpoint before = mode_.shapes().checkpoint();
  const size_t depth = open_.size();
  OpenGraph& inner = open();
  const auto leave = [&] {
    open_.resize(depth);
    mode_.shapes().forget_asserts_since(before);
  };
  try {
    Settings settings = mode_.settings();
    settings.evaluate_constants = settings.evaluate_constants && !is_loop;
    inner.settings = mode_.context().intern(settings);
    const SettingsScope scope(mode_, inner.settings);
    std::vector<Value> given;
    for (const Value& value : inputs) {
      if (given.size() == count) {
        inner.lifted.try_emplace(identity(value), capture(value));
        continue;
      }
      const Argument example = is_loop ? on_any_trip(current(value)) : current(value);
      given.push_back(handle(inner, add_input(inner, name_of(value), example)));
      inner.captured.push_back(value);
      // Off the CPU, a later trip may carry what any kernel has left.
      const bool may_change = is_loop && example.is_tensor() &&
                              mode_.meta(example.tensor()).device.kind != DeviceKind::cpu;
      if (may_change || !has_known_layout(value)) doubt_layout(given.back());
    }
    const std::vector<Value> outputs = body(given);
    for (const Value& output : outputs) current(output);
    set_outputs(outputs);
  } catch (...) {
    leave();
    throw;
  }
  OpenGraph closed = std::move(inner);
  leave();
  return closed;
}

Argument Trace::on_any_trip(const Argument& first) {
  const ArgumentKind kind = first.kind();
  if (kind == ArgumentKind::integer || kind == ArgumentKind::sym_int) {
    return mode_.shapes().create_data_dependent(std::numeric_limits<int64_t>::min()).sym_int();
  }
  const bool is_truth = kind == ArgumentKind::boolean || kind == ArgumentKind::sym_bool;
  return is_truth ? Argument(mode_.shapes().create_data_dependent_bool()) : first;
}

std::vector<Argument> Trace::currents(std::span<const Value> values) const {
  std::vector<Argument> arguments;
  arguments.reserve(values.size());
  for (const Value& value : values) arguments.push_back(current(value));
  return arguments;
}

std::vector<StorageId> Trace::inputs_written(const OpenGraph& region) {
  std::set<StorageId> written(region.facts.writes.begin(), region.facts.writes.end());
  std::vector<StorageId> inputs;
  for (const ValueId input : region.graph.inputs()) {
    const Argument& value = region.facts.value(input);
    if (value.is_tensor() && written.erase(value.tensor().storage) != 0) {
      inputs.push_back(value.tensor().storage);
    }
  }
  return inputs;
}

Effects Trace::effects_of(const GraphFacts& facts) {
  BodyEffects effects;
  for (const NodeFacts& node : facts.nodes) effects.add(node.effects);
  return effects.total();
}

}  // namespace refold::detail
