#include "regions/node_sequence.h"

#include <numeric>

#include "regions/lifting.h"

namespace refold::detail {
namespace {

// A node weighs what its inner graphs do.
Weights weights_with_inner_graphs(const Program& program, const Graph& graph) {
  Weights weights{{0}};
  for (const Node& node : graph.nodes()) {
    uint32_t weight = 1;
    for (const Operand operand : graph.operands(node)) {
      if (operand.kind() == Operand::Kind::graph)
        weight += weights_with_inner_graphs(program, program.graph(operand.graph())).before.back();
    }
    weights.before.push_back(weights.before.back() + weight);
  }
  return weights;
}

std::vector<Argument> without_offsets(Context& context, std::vector<Argument> values) {
  for (Argument& value : values) {
    if (!value.is_tensor() || context.meta(value.tensor().meta).offset == 0) continue;
    TensorMeta meta = context.meta(value.tensor().meta);
    meta.offset = 0;
    value = FakeTensor{context.intern(meta), value.tensor().storage};
  }
  return values;
}

}  // namespace

NodeSequence::NodeSequence(BodyShapes& shapes, const Program& program, const KnownGraph& known,
                           const Target& target, bool lifts_numbers)
    : graph(known.graph),
      facts(known.facts),
      values_without_offsets(target.takes_any_offset
                                 ? without_offsets(program.context(), facts.values)
                                 : std::vector<Argument>()),
      encoder(
          shapes, program, graph, target.takes_any_offset ? values_without_offsets : facts.values,
          &facts,
          {target.renames_symbols, lifts_numbers ? find_liftable(program.context(), known, target)
                                                 : std::vector<uint8_t>()}),
      is_taken_(graph.value_count()) {
  if (target.holds_inner_graphs) weights = weights_with_inner_graphs(program, graph);
  find_scopes();
  find_tokens();
  find_lifetimes();
  find_metadata_changes();
}

void NodeSequence::find_scopes() {
  constexpr Effects scoping = Effects::opens_scope | Effects::closes_scope;
  if (std::ranges::none_of(facts.nodes,
                           [](const NodeFacts& node) { return has(node.effects, scoping); }))
    return;
  scope.push_back(0);
  for (const NodeFacts& node : facts.nodes) {
    const uint32_t current = scope.back();
    const auto cut = static_cast<uint32_t>(scope.size());
    if (has(node.effects, Effects::opens_scope)) {
      scope.push_back(cut);
    } else if (has(node.effects, Effects::closes_scope)) {
      // A scope that was opened before the graph: what follows is in another state, as in a new
      // one.
      scope.push_back(current != 0 && has(facts.nodes[current - 1].effects, Effects::opens_scope)
                          ? scope[current - 1]
                          : cut);
    } else {
      scope.push_back(current);
    }
  }
}

// A node alone is a region too, and its encoding says all but how it is wired to others.
void NodeSequence::find_tokens() {
  WordTable table;
  Encoding encoding;
  tokens.reserve(graph.nodes().size());
  for (uint32_t at = 0; at < graph.nodes().size(); ++at) {
    encoder.interval(at, at + 1, encoding);
    if (!scope.empty() && scope[at] != 0) encoding.words.push_back(tokens[scope[at] - 1]);
    const Node& node = graph.nodes()[at];
    if (is_call(node)) {
      const GraphId body = graph.operands(node).front().graph();
      ++calls[body];
      encoding.words.push_back(index(body));
    }
    tokens.push_back(table.intern(encoding.words));
  }
  token_count = table.size();
}

void NodeSequence::find_lifetimes() {
  used_until.assign(graph.value_count(), 0);
  for (uint32_t at = 0; at <= size(); ++at) {
    for (const Operand operand :
         at < size() ? graph.operands(graph.nodes()[at]) : graph.outputs()) {
      if (operand.is_value()) used_until[index(operand.value())] = at + 1;
    }
  }
  storage_defined_by.assign(encoder.storage_count(), UINT32_MAX);
  crossing.assign(size() + 2, 0);
  for (uint32_t at = 0; at < graph.value_count(); ++at) {
    const ValueId value{at};
    const uint32_t defined = defined_by(value);
    if (const uint32_t storage = encoder.storage(value); storage != RegionEncoder::no_storage) {
      storage_defined_by[storage] = std::min(storage_defined_by[storage], defined);
    }
    if (defined == 0 || used_until[at] == 0) continue;
    ++crossing[defined];
    --crossing[used_until[at]];
  }
  // A cut between a tensor and a write to it would keep that write in the caller.
  constexpr uint32_t write_weight = 3;
  written_until.assign(encoder.storage_count(), 0);
  for (uint32_t at = 0; at < size(); ++at) {
    for (const StorageId written : facts.written(NodeId{at})) {
      const uint32_t storage = encoder.storage(written);
      if (storage == RegionEncoder::no_storage) continue;
      written_until[storage] = at + 1;
      if (storage_defined_by[storage] == 0) continue;
      crossing[storage_defined_by[storage]] += write_weight;
      crossing[at + 1] -= write_weight;
    }
  }
  std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());
}

void NodeSequence::find_metadata_changes() {
  if (std::ranges::none_of(facts.nodes, &NodeFacts::changed_metadata)) return;
  changed_at.assign(graph.value_count(), UINT32_MAX);
  std::vector<uint32_t> next_change(encoder.storage_count(), UINT32_MAX);
  const auto note = [&](ValueId value) {
    if (encoder.storage(value) != RegionEncoder::no_storage)
      changed_at[index(value)] = next_change[encoder.storage(value)];
  };
  for (uint32_t at = size(); at-- > 0;) {
    const Node& node = graph.nodes()[at];
    for (uint32_t result = 0; result < node.result_count; ++result) note(node.result(result));
    if (!facts.nodes[at].changed_metadata || node.operand_count == 0) continue;
    const Operand changed = graph.operands(node).front();
    if (changed.is_value() && encoder.storage(changed.value()) != RegionEncoder::no_storage) {
      next_change[encoder.storage(changed.value())] = at;
    }
  }
  for (const ValueId input : graph.inputs()) note(input);
}

const TensorMeta* NodeSequence::meta(ValueId value) const {
  const Argument& fact = facts.value(value);
  return fact.is_tensor() ? &encoder.program().context().meta(fact.tensor().meta) : nullptr;
}

ValueId NodeSequence::counterpart(ValueId value, uint32_t first, uint32_t start) const {
  const uint32_t producer = index(graph.producer(value));
  return graph.nodes()[producer - first + start].result(index(value) -
                                                        graph.nodes()[producer].first_result);
}

std::vector<ValueId> NodeSequence::operands(uint32_t begin, uint32_t end) const {
  std::vector<ValueId> taken;
  for (const Node& node : graph.nodes().subspan(begin, end - begin)) {
    for (const Operand operand : graph.operands(node)) {
      if (!operand.is_value() || defined_by(operand.value()) > begin) continue;
      if (!std::exchange(is_taken_[index(operand.value())], true)) taken.push_back(operand.value());
    }
  }
  for (const ValueId value : taken) is_taken_[index(value)] = false;
  return taken;
}

std::vector<ValueId> NodeSequence::outputs(const Copies& copies) const {
  std::vector<ValueId> needed;
  for (const uint32_t start : copies.starts) {
    const uint32_t end = start + copies.length;
    for (uint32_t at = start; at < end; ++at) {
      const Node& node = graph.nodes()[at];
      for (uint32_t result = 0; result < node.result_count; ++result) {
        if (is_used_from(node.result(result), end))
          needed.push_back(counterpart(node.result(result), start, copies.starts[0]));
      }
    }
  }
  std::ranges::sort(needed);
  needed.erase(std::unique(needed.begin(), needed.end()), needed.end());
  return needed;
}

}  // namespace refold::detail
