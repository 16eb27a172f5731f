#include "regions/identities.h"

#include <algorithm>
#include <array>

namespace refold::detail {
namespace {

std::string_view without_overload(const Node& node) {
  const std::string_view name = node.op->name();
  return name.substr(0, name.find('.', name.find('.') + 1));
}

// Whether a compiler can see that all its elements are one number.
bool is_uniform(const NodeSequence& nodes, ValueId value, uint32_t begin, int depth) {
  constexpr std::array<std::string_view, 10> fillers = {
      "aten.zeros",    "aten.zeros_like", "aten.new_zeros", "aten.ones",     "aten.ones_like",
      "aten.new_ones", "aten.full",       "aten.full_like", "aten.new_full", "aten.scalar_tensor"};
  if (depth == 0 || nodes.defined_by(value) <= begin) return false;
  const Node& node = nodes.graph.nodes()[nodes.defined_by(value) - 1];
  if (std::ranges::count(fillers, without_overload(node)) > 0) return true;
  bool takes_tensor = false;
  for (const Operand operand : nodes.graph.operands(node)) {
    if (!operand.is_value() || nodes.meta(operand.value()) == nullptr) continue;
    if (!is_uniform(nodes, operand.value(), begin, depth - 1)) return false;
    takes_tensor = true;
  }
  return takes_tensor;
}

std::optional<ValueId> operand_passed_on(const NodeSequence& nodes, const Node& node,
                                         uint32_t begin) {
  constexpr int most_steps_from_filler = 8;
  const std::string_view name = without_overload(node);
  const bool shifts = name == "aten.add" || name == "aten.sub";
  const std::span<const Operand> operands = nodes.graph.operands(node);
  if ((!shifts && name != "aten.mul" && name != "aten.div") || operands.size() < 2)
    return std::nullopt;
  const auto may_be_neutral = [&](Operand operand) {
    if (operand.is_value())
      return is_uniform(nodes, operand.value(), begin, most_steps_from_filler);
    if (operand.kind() != Operand::Kind::constant) return false;
    const Argument& number = nodes.encoder.program().context().constant(operand.constant());
    const int64_t neutral = shifts ? 0 : 1;
    switch (number.kind()) {
      case ArgumentKind::floating: return number.floating() == static_cast<double>(neutral);
      case ArgumentKind::integer: return number.integer() == neutral;
      default: return true;
    }
  };
  for (const size_t kept : {0U, 1U}) {
    if (operands[kept].is_value() && nodes.meta(operands[kept].value()) != nullptr &&
        may_be_neutral(operands[1 - kept]) &&
        (kept == 0 || name == "aten.add" || name == "aten.mul"))
      return operands[kept].value();
  }
  return std::nullopt;
}

}  // namespace

uint32_t storage_without_identities(const NodeSequence& nodes, ValueId value, uint32_t begin) {
  uint32_t storage = nodes.storage(value);
  while (storage != RegionEncoder::no_storage && nodes.storage_defined_by[storage] > begin) {
    const Node& maker = nodes.graph.nodes()[nodes.storage_defined_by[storage] - 1];
    const std::optional<ValueId> operand = operand_passed_on(nodes, maker, begin);
    if (!operand || nodes.storage(*operand) == storage) break;
    storage = nodes.storage(*operand);
  }
  return storage;
}

}  // namespace refold::detail
