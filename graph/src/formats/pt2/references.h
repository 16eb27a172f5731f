// The arguments of an export that name values, alone or in lists.
#pragma once

#include "formats/pt2/source.h"

namespace refold::pt2 {

/// An argument that names a value.
struct Reference {
  ValueKind kind;
  std::string_view name;
};

/// Empty for any other argument.
inline std::optional<Reference> as_reference(std::string_view key, Json value) {
  const auto* found = std::ranges::find(argument_keys, key);
  if (found == argument_keys.end()) return std::nullopt;
  const auto kind = static_cast<ValueKind>(found - argument_keys.begin());
  const auto fields = as<JsonObject>(value, key);
  if (kind == ValueKind::tensor || kind == ValueKind::custom_obj) {
    return Reference{kind, field<std::string_view>(fields, "name")};
  }
  const std::optional<Json> name = find_field(fields, "as_name");
  if (!name) return std::nullopt;
  return Reference{kind, as<std::string_view>(*name, "as_name")};
}

/// For `as_ints`, the key that each item has, and so on; empty if `key` is not that of a list.
inline std::string_view item_key(std::string_view key) {
  static constexpr std::array<std::string_view, 9> lists = {
      "as_tensors", "as_ints",      "as_sym_ints",   "as_floats",          "as_strings",
      "as_bools",   "as_sym_bools", "as_sym_floats", "as_optional_tensors"};
  const bool is_list = key.ends_with('s') && std::ranges::find(lists, key) != lists.end();
  return is_list ? key.substr(0, key.size() - 1) : std::string_view();
}

}  // namespace refold::pt2
