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

constexpr uint8_t index_of_select = 2;

Operand number_operand(const NodeSequence& nodes, uint32_t position) {
  const uint8_t place = nodes.encoder.leeway().free_numbers[position];
  return nodes.graph.operands(nodes.graph.nodes()[position])[place];
}

// Dropout that is off, or whose rate is 0 or 1, draws nothing, and may return its operand.
bool has_liftable_probability(const Context& context, const Node& node,
                              std::span<const Operand> operands) {
  constexpr std::string_view dropouts[] = {"aten.dropout", "aten.dropout_", "aten.feature_dropout",
                                           "aten.feature_dropout_"};
  const std::string_view op = node.op->name();
  const bool drops = std::ranges::count(dropouts, op) > 0;
  if (!drops && op != "aten.bernoulli_.float" && op != "aten.bernoulli.p") return false;
  if (operands.size() != 3 || operands[1].kind() != Operand::Kind::constant ||
      operands[2].kind() != Operand::Kind::constant) {
    return false;
  }
  const Argument& rate = context.constant(operands[1].constant());
  const Argument& is_on_or_generator = context.constant(operands[2].constant());
  if (rate.kind() != ArgumentKind::floating) return false;
  return drops ? is_on_or_generator == Argument(true) && rate.floating() > 0 && rate.floating() < 1
               : is_on_or_generator.is_none();
}

// A negative index would need a function of its own.
bool has_liftable_index(const Context& context, const Node& node,
                        std::span<const Operand> operands) {
  if (node.op->name() != "aten.select.int" || operands.size() != 3 ||
      operands[index_of_select].kind() != Operand::Kind::constant) {
    return false;
  }
  const Argument& place = context.constant(operands[index_of_select].constant());
  return place.kind() == ArgumentKind::integer && place.integer() >= 0;
}

}  // namespace

// Beside an integer tensor, or one of rank 0, the float64 would decide the result's dtype.
bool can_lift_number(std::string_view op, const TensorMeta& self) {
  const bool scales = op == "aten.mul.Tensor" || op == "aten.div.Tensor" ||
                      op == "aten.mul_.Tensor" || op == "aten.div_.Tensor";
  const bool shifts = op == "aten.add.Tensor" || op == "aten.sub.Tensor" ||
                      op == "aten.add_.Tensor" || op == "aten.sub_.Tensor";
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

uint8_t liftable_in_a_function(const Context& context, const KnownGraph& known, const Node& node) {
  if (has_liftable_number(context, known, node)) return 1;
  const std::span<const Operand> operands = known.graph.operands(node);
  if (operands.empty() || !operands[0].is_value() ||
      !known.facts.value(operands[0].value()).is_tensor() || node.op->index == 0) {
    return 0;
  }
  if (has_liftable_probability(context, node, operands)) return 1;
  return has_liftable_index(context, node, operands) ? index_of_select : 0;
}

std::vector<uint8_t> find_liftable(const Context& context, const KnownGraph& known,
                                   const Target& target) {
  std::vector<uint8_t> found;
  found.reserve(known.graph.nodes().size());
  for (const Node& node : known.graph.nodes()) {
    found.push_back(target.lifts_probabilities_and_indices
                        ? liftable_in_a_function(context, known, node)
                        : uint8_t{has_liftable_number(context, known, node)});
  }
  return found;
}

std::vector<uint32_t> differing_numbers(const NodeSequence& nodes, const Copies& family) {
  const std::vector<uint8_t>& places = nodes.encoder.leeway().free_numbers;
  std::vector<uint32_t> offsets;
  for (uint32_t offset = 0; offset < family.length && !places.empty(); ++offset) {
    const uint32_t first = family.starts[0] + offset;
    if (places[first] != 0 && std::ranges::any_of(family.starts, [&](uint32_t start) {
          return number_operand(nodes, start + offset) != number_operand(nodes, first);
        })) {
      offsets.push_back(offset);
    }
  }
  return offsets;
}

Argument number_of(const NodeSequence& nodes, uint32_t position) {
  const Argument& number =
      nodes.encoder.program().context().constant(number_operand(nodes, position).constant());
  const bool is_index = nodes.encoder.leeway().free_numbers[position] == index_of_select;
  if (is_index || number.kind() != ArgumentKind::integer) return number;
  return static_cast<double>(number.integer());
}

}  // namespace refold::detail
