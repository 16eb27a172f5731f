// What a program keeps of the JSON that it was read from, so that it can be written back with
// every field that refold does not know. The tags of nodes and values index these tables.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "formats/pt2/json.h"
#include "formats/pt2/layout.h"
#include "refold/graph/program.h"

namespace refold::pt2 {

/// `literal` is a constant that stands in a list of inputs or results, and has no name.
enum class ValueKind : uint8_t { tensor, sym_int, sym_bool, sym_float, custom_obj, literal };

/// By `ValueKind`: the argument that names a value, and the table that records it.
inline constexpr std::array<std::string_view, 5> argument_keys = {
    "as_tensor", "as_sym_int", "as_sym_bool", "as_sym_float", "as_custom_obj"};
inline constexpr std::array<std::string_view, 5> table_keys = {
    "tensor_values", "sym_int_values", "sym_bool_values", "sym_float_values", "custom_obj_values"};

/// The fields of a graph that are written from the program. The others are copied.
inline bool is_rewritten_graph_field(std::string_view key) {
  return key == "inputs" || key == "outputs" || key == "nodes" ||
         std::ranges::count(table_keys, key) != 0;
}

/// A written body's name ends in `_` and this many hexadecimal digits, which the reader drops.
inline constexpr size_t body_hash_digits = 20;

struct SourceValue {
  ValueKind kind = ValueKind::literal;
  /// Its entry in the table of its kind, or a literal's argument.
  std::optional<JsonPiece> record;
};

struct SourceNode {
  JsonPiece json;
  /// Where it is in the program as that was read.
  GraphId graph{};
  NodeId node{};
};

/// Reads an `ExportedProgram`.
Program read_json(PaddedText text, FakeMode& mode, std::shared_ptr<detail::ProgramSource> source);
/// `program` must have a source.
std::string write_json(const Program& program);

}  // namespace refold::pt2

namespace refold::detail {

struct ProgramSource {
  /// What the pieces below view.
  std::optional<pt2::PaddedText> text;
  std::vector<pt2::JsonParser::Document> documents;

  /// Its root graph may lack its nodes and records.
  pt2::JsonObject exported;
  std::vector<pt2::SourceNode> nodes;
  std::vector<pt2::SourceValue> values;

  /// The names of the arguments that are pickled constants, such as members of an enum.
  std::vector<std::string> pickled_arguments;

  /// Absolute. Empty if the JSON came from memory.
  std::filesystem::path path;
  /// Empty for bare JSON.
  std::optional<pt2::Archive> archive;
  pt2::ModelPlace model;
};

}  // namespace refold::detail
