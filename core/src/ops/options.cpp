#include "ops/options.h"

#include <algorithm>

#include "call.h"
#include "devices.h"

namespace refold::ops {

Argument argument_named(RuleContext& rule, std::string_view name) {
  const std::optional<size_t> position = rule.call().op.schema.find_parameter(name);
  return position ? rule.arguments()[*position] : Argument();
}

std::optional<double> real_value(const Argument& number) {
  switch (number.kind()) {
    case ArgumentKind::floating: return number.floating();
    case ArgumentKind::integer:
    case ArgumentKind::boolean: return static_cast<double>(number.integer());
    default: return std::nullopt;
  }
}

void require_ordered(RuleContext& rule, const Argument& low, const Argument& high) {
  const std::optional<double> from = real_value(low);
  const std::optional<double> to = real_value(high);
  rule.require(!from || !to || *from <= *to, "the lower bound {} is above the upper bound {}", low,
               high);
}

void require_at_least(RuleContext& rule, std::string_view name, double least) {
  const Argument given = argument_named(rule, name);
  rule.require(real_value(given).value_or(least) >= least, "{} must be at least {}, but is {}",
               name, least, given);
}

void require_probability(RuleContext& rule, std::string_view name) {
  const Argument given = argument_named(rule, name);
  const double value = real_value(given).value_or(0);
  rule.require(value >= 0 && value <= 1, "{} must be from 0 to 1, but is {}", name, given);
}

void require_one_of(RuleContext& rule, std::string_view name, List<std::string_view> choices) {
  const Argument given = argument_named(rule, name);
  rule.require(
      given.kind() != ArgumentKind::string || std::ranges::count(choices, given.text()) > 0,
      "the {} {} is unknown", name, given);
}

std::optional<DType> dtype_option(RuleContext& rule) {
  const Argument dtype = argument_named(rule, "dtype");
  return dtype.is_none() ? std::nullopt : std::optional(dtype.dtype());
}

MemoryFormat format_option(RuleContext& rule) {
  const Argument format = argument_named(rule, "memory_format");
  return format.is_none() ? MemoryFormat::preserve_format : format.memory_format();
}

Tensor with_options(RuleContext& rule, Tensor tensor) {
  const Argument layout = argument_named(rule, "layout");
  if (!layout.is_none() && layout.layout() != Layout::strided) {
    rule.unsupported("the rule covers strided tensors, and not the layout {}", layout);
  }
  const Argument device = argument_named(rule, "device");
  if (!device.is_none()) {
    tensor.device = detail::resolved(
        device.kind() == ArgumentKind::string ? *parse_device(device.text()) : device.device(),
        rule.settings().default_device);
  }
  return tensor;
}

}  // namespace refold::ops
