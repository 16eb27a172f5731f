// Backward dataflow, in one pass from the last node to the first. Views and writes need no case of
// their own, since all the tensors of one storage share a set.
#include "regions/gradients.h"

namespace refold::detail {
namespace {

// These take only sizes or a dtype from their second operand.
bool gets_no_gradient(const Node& node, uint32_t operand) {
  if (is_observed(node))
    return std::ranges::count(node.observation->constant_operands, operand) > 0;
  constexpr std::string_view like_other[] = {"aten.expand_as", "aten.reshape_as", "aten.to.other",
                                             "aten.type_as", "aten.view_as"};
  return operand == 1 && std::ranges::count(like_other, node.op->name()) > 0;
}

// By node, whether it lies in the scope of vmap, grad or one of their kin.
std::vector<bool> inside_transforms(const NodeSequence& nodes) {
  std::vector<bool> inside(nodes.size());
  for (uint32_t at = 0; at < nodes.size() && !nodes.scope.empty(); ++at) {
    if (nodes.scope[at] == 0) continue;
    const uint32_t position = nodes.scope[at] - 1;
    const Node& opener = nodes.graph.nodes()[position];
    inside[at] = inside[position] || !is_observed(opener) ||
                 opener.observation->scope == ScopeKind::transform;
  }
  return inside;
}

}  // namespace

Gradients::Gradients(const NodeSequence& nodes)
    : nodes_(nodes), reached_(nodes.encoder.storage_count() + nodes.graph.value_count()) {
  sets_.intern({});
  uint64_t position = 0;
  for (const Operand output : nodes.graph.outputs()) {
    if (output.is_value()) add(output.value(), sets_.intern({&position, 1}));
    ++position;
  }
  // What is written to an input is an output too.
  for (uint32_t at = 0; at < nodes.graph.value_count(); ++at) {
    const ValueId value{at};
    if (nodes.is_written_from(value, 0) && nodes.storage_defined_by[nodes.storage(value)] == 0)
      add(value, sets_.intern({&position, 1}));
  }
  // A transform has wrappers and tangents that no value shows. So all that leaves its scope is
  // taken to depend on all that has entered it before.
  const std::vector<bool> is_inside = inside_transforms(nodes);
  uint32_t leaving = no_outputs;
  for (uint32_t at = nodes.size(); at-- > 0;) {
    const uint32_t outputs = trace_back(at, is_inside[at] ? leaving : no_outputs);
    leaving = is_inside[at] ? outputs : no_outputs;
  }
}

bool Gradients::may_need_gradient(ValueId value) const {
  const TensorMeta* meta = nodes_.meta(value);
  return meta != nullptr ? meta->requires_grad
                         : nodes_.facts.value(value).kind() == ArgumentKind::bytes;
}

size_t Gradients::cell(ValueId value) const {
  const uint32_t storage = nodes_.storage(value);
  return storage != RegionEncoder::no_storage ? storage
                                              : nodes_.encoder.storage_count() + index(value);
}

uint32_t Gradients::joined(uint32_t a, uint32_t b) {
  if (a == b || b == no_outputs) return a;
  if (a == no_outputs) return b;
  Words all;
  std::ranges::set_union(sets_.words(a), sets_.words(b), std::back_inserter(all));
  return sets_.intern(all);
}

void Gradients::add(ValueId value, uint32_t outputs) {
  if (may_need_gradient(value)) reached_[cell(value)] = joined(reached_[cell(value)], outputs);
}

uint32_t Gradients::trace_back(uint32_t position, uint32_t outputs) {
  const Node& node = nodes_.graph.nodes()[position];
  for (uint32_t at = 0; at < node.result_count; ++at) {
    if (may_need_gradient(node.result(at)))
      outputs = joined(outputs, reached_from(node.result(at)));
  }
  for (const StorageId written : nodes_.facts.written(NodeId{position})) {
    const uint32_t storage = nodes_.encoder.storage(written);
    if (storage != RegionEncoder::no_storage) outputs = joined(outputs, reached_[storage]);
  }
  const std::span<const Operand> operands = nodes_.graph.operands(node);
  for (uint32_t at = 0; at < operands.size(); ++at) {
    if (operands[at].is_value() && !gets_no_gradient(node, at)) add(operands[at].value(), outputs);
  }
  return outputs;
}

}  // namespace refold::detail
