// Backward dataflow, in one pass from the last node to the first. Views and writes need no case of
// their own, since all the tensors of one storage share a set.
#include "regions/gradients.h"

namespace refold::detail {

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
  for (uint32_t at = nodes.size(); at-- > 0;) trace_back(at);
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

void Gradients::trace_back(uint32_t position) {
  const Node& node = nodes_.graph.nodes()[position];
  uint32_t outputs = no_outputs;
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
    const bool is_constant = node.observation != nullptr &&
                             std::ranges::count(node.observation->constant_operands, at) > 0;
    if (operands[at].is_value() && !is_constant) add(operands[at].value(), outputs);
  }
}

}  // namespace refold::detail
