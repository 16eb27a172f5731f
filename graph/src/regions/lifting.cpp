#include "regions/lifting.h"

#include <algorithm>

#include "refold/graph/lifting.h"

namespace refold::detail {
namespace {

bool is_exact_as_double(const Argument& number) {
  constexpr int64_t limit = int64_t{1} << 53;
  return number.kind() == ArgumentKind::floating ||
         (number.kind() == ArgumentKind::integer && number.integer() >= -limit &&
          number.integer() <= limit);
}

Operand number_operand(const NodeSequence& nodes, uint32_t position) {
  return nodes.graph.operands(nodes.graph.nodes()[position])[1];
}

}  // namespace

// Beside an integer tensor, or one of rank 0, the float64 would decide the result's dtype.
bool can_lift_number(std::string_view op, const TensorMeta& self) {
  const bool scales = op == "aten.mul.Tensor" || op == "aten.div.Tensor";
  const bool shifts = op == "aten.add.Tensor" || op == "aten.sub.Tensor";
  // Inductor rounds a constant to 16 bits before it adds it, and an operand it does not.
  const DType narrowest = scales ? DType::float16 : DType::float32;
  return (scales || shifts) && !self.sizes.empty() && self.layout == Layout::strided &&
         self.dtype >= narrowest && self.dtype <= DType::float64 &&
         self.device.kind <= DeviceKind::meta;
}

bool has_liftable_number(const Context& context, const KnownGraph& known, const Node& node) {
  const std::span<const Operand> operands = known.graph.operands(node);
  if (operands.size() < 2 || !operands[0].is_value() ||
      operands[1].kind() != Operand::Kind::constant || node.op->index == 0) {
    return false;
  }
  const Argument& self = known.facts.value(operands[0].value());
  if (!self.is_tensor() || !is_exact_as_double(context.constant(operands[1].constant())))
    return false;
  const bool has_alpha = operands.size() > 2 && (operands[2].kind() != Operand::Kind::constant ||
                                                 context.constant(operands[2].constant()) != 1);
  return !has_alpha && can_lift_number(node.op->name(), context.meta(self.tensor().meta));
}

std::vector<bool> find_liftable(const Context& context, const KnownGraph& known) {
  std::vector<bool> found;
  found.reserve(known.graph.nodes().size());
  for (const Node& node : known.graph.nodes())
    found.push_back(has_liftable_number(context, known, node));
  return found;
}

std::vector<uint32_t> differing_numbers(const NodeSequence& nodes, const Copies& family) {
  const std::vector<bool>& is_free = nodes.encoder.leeway().free_numbers;
  std::vector<uint32_t> offsets;
  for (uint32_t offset = 0; offset < family.length && !is_free.empty(); ++offset) {
    const uint32_t first = family.starts[0] + offset;
    if (is_free[first] && std::ranges::any_of(family.starts, [&](uint32_t start) {
          return number_operand(nodes, start + offset) != number_operand(nodes, first);
        })) {
      offsets.push_back(offset);
    }
  }
  return offsets;
}

double number_of(const NodeSequence& nodes, uint32_t position) {
  const Argument& number =
      nodes.encoder.program().context().constant(number_operand(nodes, position).constant());
  return number.kind() == ArgumentKind::integer ? static_cast<double>(number.integer())
                                                : number.floating();
}

}  // namespace refold::detail
