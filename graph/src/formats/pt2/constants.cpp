#include "formats/pt2/constants.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/pt2/records.h"
#include "formats/reading.h"

namespace refold::pt2 {
namespace {

std::string float_json(double number) {
  if (std::isfinite(number)) return nlohmann::json(number).dump();
  return json_string(std::isnan(number) ? "NaN" : number < 0 ? "-Infinity" : "Infinity");
}

}  // namespace

ConstantId read_constant(const Entry& entry, Context& context) {
  const auto& [key, value] = entry;
  if (key == "as_int") {
    if (value.is_int64()) return context.intern(as<int64_t>(value, key));
    return context.intern(Argument::bytes(wide_integer_digits(value, key)));
  }
  if (key == "as_none") return {};
  if (key == "as_bool") return context.intern(as<bool>(value, key));
  if (key == "as_float") return context.intern(as_float(value));
  if (key == "as_string" || key == "as_operator")
    return context.intern(as<std::string_view>(value, key));
  if (key == "as_scalar_type") return context.intern(read_dtype(value));
  if (key == "as_layout") return context.intern(read_layout(value));
  if (key == "as_memory_format") return context.intern(read_memory_format(value));
  if (key == "as_device") return context.intern(read_device(value));
  if (key == "as_complex") {
    const auto fields = as<JsonObject>(value, key);
    const double parts[] = {as_float(field<Json>(fields, "real")),
                            as_float(field<Json>(fields, "imag"))};
    return context.intern(Argument::complex(parts));
  }
  if (key == "as_int_lists" || key == "as_float_lists" || key == "as_custom_obj")
    return context.intern(Argument::bytes(simdjson::minify(value)));
  throw FormatError(fmt::format("the argument kind {} is unknown", detail::shown(key)));
}

bool is_wide_integer(const Argument& constant) {
  return constant.kind() == ArgumentKind::bytes && is_integer_spelling(constant.text());
}

std::string constant_json(const Argument& value) {
  if (is_wide_integer(value)) return fmt::format(R"({{"as_int":{}}})", value.text());
  switch (value.kind()) {
    case ArgumentKind::none: return R"({"as_none":true})";
    case ArgumentKind::integer: return fmt::format(R"({{"as_int":{}}})", value.integer());
    case ArgumentKind::boolean: return fmt::format(R"({{"as_bool":{}}})", value.boolean());
    case ArgumentKind::string:
      return fmt::format(R"({{"as_string":{}}})", json_string(value.text()));
    case ArgumentKind::floating:
      return fmt::format(R"({{"as_float":{}}})", float_json(value.floating()));
    default:
      throw UsageError(
          "a graph's operand or output is a constant that an export cannot hold there");
  }
}

}  // namespace refold::pt2
