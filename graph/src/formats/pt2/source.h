// What a program keeps of the JSON that it was read from, so that it can be written back with
// every field that refold does not know. The tags of nodes and values index these tables.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "formats/pt2/json.h"
#include "refold/graph/program.h"

namespace refold::pt2 {

/// `literal` is a constant that stands in a list of inputs or results, and has no name.
enum class ValueKind : uint8_t { tensor, sym_int, sym_bool, sym_float, custom_obj, literal };

/// By `ValueKind`: the argument that names a value, and the table that records it.
inline constexpr std::array<std::string_view, 5> argument_keys = {
    "as_tensor", "as_sym_int", "as_sym_bool", "as_sym_float", "as_custom_obj"};
inline constexpr std::array<std::string_view, 5> table_keys = {
    "tensor_values", "sym_int_values", "sym_bool_values", "sym_float_values", "custom_obj_values"};

struct SourceValue {
  ValueKind kind = ValueKind::literal;
  /// Its entry in the table of its kind, or a literal's argument.
  std::optional<Json> record;
};

struct SourceNode {
  JsonObject json;
  /// Where it is in the program as that was read.
  GraphId graph{};
  NodeId node{};
};

/// Reads an `ExportedProgram`.
Program read_json(const PaddedText& text, FakeMode& mode,
                  std::shared_ptr<detail::ProgramSource> source);
/// `program` must have a source.
std::string write_json(const Program& program);

}  // namespace refold::pt2

namespace refold::detail {

struct ProgramSource {
  simdjson::dom::document document;
  pt2::JsonObject exported;
  std::vector<pt2::SourceNode> nodes;
  std::vector<pt2::SourceValue> values;

  /// Empty for bare JSON.
  std::optional<pt2::Archive> archive;
  size_t graph_member = 0;
};

}  // namespace refold::detail
