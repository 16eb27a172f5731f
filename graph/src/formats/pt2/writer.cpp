// Writes a program as JSON by copying what it was read from, with values renamed and graphs
// replaced. Fields that refold does not know stay as they were.
//
// PyTorch merges bodies by name and caches them by identifier, and cannot decompose a body that has
// two parents. So each body gets a name of its own under each parent, which is also its identifier.
// Two files may be traced in one module, so that name ends in a hash of the whole file: a hash of
// the body alone would give it two parents again.
#include <fmt/format.h>
#include <xxhash.h>

#include <map>
#include <set>

#include "formats/pt2/constants.h"
#include "formats/pt2/metadata.h"
#include "formats/pt2/renaming.h"
#include "formats/reading.h"

namespace refold::pt2 {
namespace {

// Stands for each digit of the hash until that is known. JSON never holds this character bare.
constexpr char pending_digit = '\2';

constexpr std::string_view lifted_number_record =
    R"({"dtype":8,"sizes":[],"requires_grad":false,"device":{"type":"cpu","index":null},)"
    R"("strides":[],"storage_offset":{"as_int":0},"layout":7})";

void separate(std::string& out) {
  if (out.back() != '[' && out.back() != '{') out += ',';
}

void append_key(std::string& out, std::string_view key) {
  separate(out);
  out += json_string(key) + ':';
}

/// Copies the object. `replace(key, value)` may append a value itself, and then returns true.
template <class Replace>
void copy_object(std::string& out, JsonObject object, const Replace& replace) {
  out += '{';
  for (const auto [key, value] : object) {
    append_key(out, key);
    if (!replace(key, value)) out += simdjson::minify(value);
  }
  out += '}';
}

// Each with a comma before it.
std::string copied_graph_fields(JsonObject graph) {
  std::string fields;
  for (const auto [key, value] : graph) {
    if (!is_rewritten_graph_field(key))
      fields += fmt::format(",{}:{}", json_string(key), simdjson::minify(value));
  }
  return fields;
}

class GraphWriter {
 public:
  GraphWriter(const Program& program, const Graph& graph, std::set<std::string>& body_names,
              std::string& out)
      : program_(program),
        source_(*program.source()),
        graph_(graph),
        body_names_(body_names),
        out_(out) {
    for (uint32_t value = 0; value < graph.value_count(); ++value)
      names_.emplace(graph.label(ValueId{value}).name);
  }

  /// The root may have more outputs than `output_count`, which only keep the values of module
  /// signatures in place.
  void write(std::string_view copied_fields, size_t output_count = SIZE_MAX) {
    out_ += R"({"inputs":[)";
    for (const ValueId input : graph_.inputs()) append_item(argument_json(input));
    out_ += R"(],"outputs":[)";
    for (const Operand output : graph_.outputs()) {
      if (output_count-- == 0) break;
      append_item(argument_json(output));
    }
    out_ += R"(],"nodes":[)";
    for (uint32_t node = 0; node < graph_.nodes().size(); ++node) write_node(NodeId{node});
    out_ += ']';
    for (size_t kind = 0; kind < table_keys.size(); ++kind)
      write_table(static_cast<ValueKind>(kind));
    out_ += copied_fields;
    out_ += '}';
  }

  /// Copies an argument of the file, which may be a list, with its values and graphs replaced.
  void copy_argument(Json json, const Renaming& renaming,
                     std::span<const Operand>* graphs = nullptr) {
    if (JsonArray items; json.get(items) == simdjson::SUCCESS) {
      out_ += '[';
      for (const Json item : items) {
        separate(out_);
        copy_argument(item, renaming, graphs);
      }
      out_ += ']';
    } else if (const std::optional<ConstantId> constant = replacing_constant(json, renaming)) {
      out_ += constant_json(program_.context().constant(*constant));
    } else if (JsonObject fields; json.get(fields) == simdjson::SUCCESS) {
      copy_object(out_, fields, [&](std::string_view key, Json value) {
        std::string_view name;
        if (key == "as_graph" && graphs != nullptr && chosen(json, key).key == key) {
          out_ += body(take_graph(*graphs), as<JsonObject>(value, key), false).json;
        } else if ((key == "name" || key == "as_name") && value.get(name) == simdjson::SUCCESS &&
                   renaming.contains(name)) {
          out_ += json_string(graph_.label(renaming.at(name).value()).name);
        } else {
          copy_argument(value, renaming, graphs);
        }
        return true;
      });
    } else {
      out_ += simdjson::minify(json);
    }
  }

 private:
  struct WrittenBody {
    std::string name;
    std::string json;
  };

  // Inlining a call that passes a number leaves that number where a value was named.
  static std::optional<ConstantId> replacing_constant(Json json, const Renaming& renaming) {
    if (!json.is_object() ||
        std::ranges::all_of(renaming, [](const auto& entry) { return entry.second.is_value(); })) {
      return std::nullopt;
    }
    for (const char* place : {"/as_name", "/as_tensor/name", "/as_sym_int/as_name",
                              "/as_sym_bool/as_name", "/as_sym_float/as_name"}) {
      std::string_view name;
      if (json.at_pointer(place).get(name) != simdjson::SUCCESS || !renaming.contains(name))
        continue;
      if (!renaming.at(name).is_value()) return renaming.at(name).constant();
    }
    return std::nullopt;
  }

  static GraphId take_graph(std::span<const Operand>& operands) {
    const auto found = std::ranges::find(operands, Operand::Kind::graph, &Operand::kind);
    if (found == operands.end())
      throw FormatError("an argument has a graph in a field that refold does not know");
    const GraphId id = found->graph();
    operands = {found + 1, operands.end()};
    return id;
  }

  void append_item(std::string_view json) {
    separate(out_);
    out_ += json;
  }

  // The only values that refold makes are numbers that it has lifted into tensors.
  bool is_lifted_number(ValueId value) const { return graph_.label(value).tag == no_tag; }

  SourceValue source_of(ValueId value) const {
    const Label& label = graph_.label(value);
    if (label.tag < source_.values.size()) return source_.values[label.tag];
    if (is_lifted_number(value) && !label.name.empty()) return {ValueKind::tensor};
    throw UsageError("the program has a value that is not from its file");
  }

  JsonObject source_node(Tag tag, JsonParser& parser) const {
    return as<JsonObject>(parser.parse(source_.nodes[tag].json), "a node");
  }

  std::string argument_json(Operand operand) {
    if (!operand.is_value()) return constant_json(program_.context().constant(operand.constant()));
    const SourceValue source = source_of(operand.value());
    if (source.kind == ValueKind::literal) return record_json(operand.value());
    const std::string name = json_string(graph_.label(operand.value()).name);
    const std::string_view key = argument_keys[static_cast<size_t>(source.kind)];
    if (source.kind == ValueKind::custom_obj)
      return fmt::format(R"({{"{}":{}}})", key, record_json(operand.value()));
    return fmt::format(R"({{"{}":{{"{}":{}}}}})", key,
                       source.kind == ValueKind::tensor ? "name" : "as_name", name);
  }

  std::string record_json(ValueId value) {
    if (is_lifted_number(value)) return std::string(lifted_number_record);
    const SourceValue source = source_of(value);
    if (source.kind != ValueKind::custom_obj)
      return simdjson::minify(parser_.parse(*source.record));
    std::string_view type;
    if (source.record) std::ignore = parser_.parse(*source.record)["class_fqn"].get(type);
    return fmt::format(R"({{"name":{},"class_fqn":{}}})", json_string(graph_.label(value).name),
                       json_string(type));
  }

  void write_table(ValueKind kind) {
    append_key(out_, table_keys[static_cast<size_t>(kind)]);
    out_ += '{';
    for (uint32_t at = 0; at < graph_.value_count(); ++at) {
      const ValueId value{at};
      const SourceValue source = source_of(value);
      if (source.kind != kind || (!source.record && !is_lifted_number(value))) continue;
      append_key(out_, graph_.label(value).name);
      out_ += record_json(value);
    }
    out_ += '}';
  }

  std::string unused_name(std::string_view stem, bool in_whole_file) {
    std::string name(stem);
    while (names_.contains(name) || (in_whole_file && body_names_.contains(name)))
      name = fmt::format("{}_{}", stem, ++suffix_);
    if (in_whole_file) body_names_.insert(name);
    return *names_.insert(std::move(name)).first;
  }

  const WrittenBody& body(GraphId id, std::optional<JsonObject> original, bool is_invoked) {
    std::string fields = original ? copied_graph_fields(field<JsonObject>(*original, "graph")) : "";
    if (fields.empty()) fields = R"(,"is_single_tensor_return":false)";
    const auto [entry, is_new] = bodies_.try_emplace({id, is_invoked, fields});
    WrittenBody& written = entry->second;
    if (!is_new) return written;
    const Graph& graph = program_.graph(id);
    written.name =
        unused_name(detail::is_identifier(graph.name()) ? graph.name() : "body", is_invoked);
    if (is_invoked) written.name += '_' + std::string(body_hash_digits, pending_digit);
    written.json = fmt::format(R"({{"name":"{}","graph":)", written.name);
    GraphWriter(program_, graph, body_names_, written.json).write(fields);
    written.json += '}';
    return written;
  }

  // An argument with a name is a keyword, unless it is the first.
  void append_argument(std::string_view name, std::string_view json) {
    const bool has_kinds =
        field_or<int64_t>(field<JsonObject>(source_.exported, "schema_version"), "minor", 0) > 2;
    const std::string_view kind =
        name.empty() || out_.back() == '[' ? R"(,"kind":1)" : R"(,"kind":2)";
    append_item(fmt::format(R"({{"name":"{}","arg":{}{}}})", name, json, has_kinds ? kind : ""));
  }

  void write_call_arguments(const Node& node, std::optional<JsonObject> original_body) {
    const std::span<const Operand> operands = graph_.operands(node);
    const WrittenBody& called = body(operands[0].graph(), original_body, true);
    out_ += '[';
    append_argument("", fmt::format(R"({{"as_graph":{}}})", called.json));
    append_argument("", fmt::format(R"({{"as_string":"{}"}})", called.name));
    for (const Operand operand : operands.subspan(1)) append_argument("", argument_json(operand));
    out_ += ']';
  }

  // The `custom` metadata that all nodes of a body have, if they agree. Their call gets it too, for
  // passes that do not look inside bodies.
  const std::string& shared_custom(GraphId id) {
    const auto [entry, is_new] = shared_customs_.try_emplace(id);
    if (!is_new) return entry->second;
    const Graph& graph = program_.graph(id);
    std::set<std::string> customs;
    for (uint32_t at = 0; at < graph.nodes().size(); ++at) {
      const Node& node = graph.nodes()[at];
      if (const Tag tag = graph.label(NodeId{at}).tag; tag < source_.nodes.size()) {
        customs.insert(custom_metadata(source_node(tag, parser_)));
      } else if (node.op->higher_order == HigherOrder::invoke_subgraph) {
        customs.insert(shared_custom(graph.operands(node)[0].graph()));
      }
    }
    return entry->second = customs.size() == 1 ? *customs.begin() : "";
  }

  bool lifts_a_number(const Node& node) const {
    static const OpId scalar_tensor = get_operator("aten.scalar_tensor");
    return node.op == scalar_tensor && node.result_count == 1 && is_lifted_number(node.result()) &&
           graph_.operands(node)[1] == Operand(program_.context().intern(DType::float64));
  }

  void write_new_node(NodeId id) {
    const Node& node = graph_.node(id);
    const Operand first = node.operand_count > 0 ? graph_.operands(node)[0] : Operand();
    const bool is_call = node.op->higher_order == HigherOrder::invoke_subgraph;
    if (is_call) {
      out_ += R"({"target":"torch.ops.higher_order.invoke_subgraph","inputs":)";
      write_call_arguments(node, std::nullopt);
    } else if (lifts_a_number(node)) {
      out_ += R"({"target":"torch.ops.aten.scalar_tensor.default","inputs":[)";
      append_argument("s", argument_json(first));
      append_argument("dtype", R"({"as_scalar_type":8})");
      append_argument("device", R"({"as_device":{"type":"cpu","index":null}})");
      out_ += ']';
    } else {
      throw UsageError("the program has a node that is not from its file");
    }
    out_ += R"(,"outputs":[)";
    for (uint32_t at = 0; at < node.result_count; ++at) append_item(argument_json(node.result(at)));
    out_ += R"(],"metadata":)" +
            new_metadata(node.location, is_call ? shared_custom(first.graph()) : "");
    if (is_call) out_ += R"(,"is_hop_single_tensor_return":false)";
    if (!source_.nodes.empty() && find_field(source_node(0, parser_), "name")) {
      out_ += R"(,"name":)" + json_string(is_call ? unused_name(graph_.display_name(id), false)
                                                  : std::string(graph_.label(node.result()).name));
    }
    out_ += '}';
  }

  void write_node(NodeId id) {
    separate(out_);
    const Tag tag = graph_.label(id).tag;
    if (tag >= source_.nodes.size()) return write_new_node(id);
    const Node& node = graph_.node(id);
    const Renaming renaming = renaming_for(program_, graph_, node, source_.nodes[tag]);
    std::span<const Operand> graphs = graph_.operands(node);
    copy_object(out_, source_node(tag, node_parser_), [&](std::string_view key, Json value) {
      if (std::string_view name; key == "name" && value.get(name) == simdjson::SUCCESS) {
        const bool is_result = renaming.contains(name) && renaming.at(name).is_value() &&
                               graph_.producer(renaming.at(name).value()) == id;
        out_ += json_string(is_result ? std::string(graph_.label(renaming.at(name).value()).name)
                                      : unused_name(name, false));
      } else if (key == "inputs" && node.op->higher_order == HigherOrder::invoke_subgraph) {
        JsonObject original_body;
        const bool has_body =
            value.at_pointer("/0/arg/as_graph").get(original_body) == simdjson::SUCCESS;
        write_call_arguments(node, has_body ? std::optional(original_body) : std::nullopt);
      } else if (key == "inputs") {
        copy_arguments(as<JsonArray>(value, key), renaming, graphs,
                       replaced_constants(program_, graph_, node, source_.nodes[tag]));
      } else if (key == "outputs") {
        copy_argument(value, renaming);
      } else {
        return false;
      }
      return true;
    });
  }

  void copy_arguments(JsonArray arguments, const Renaming& renaming,
                      std::span<const Operand> graphs, Renaming replaced) {
    out_ += '[';
    for (const Json named : arguments) {
      const auto fields = as<JsonObject>(named, "an argument");
      const auto lifted = replaced.extract(field_or<std::string_view>(fields, "name", ""));
      separate(out_);
      copy_object(out_, fields, [&](std::string_view key, Json value) {
        if (key != "arg") return false;
        if (lifted) {
          out_ += argument_json(lifted.mapped());
        } else {
          copy_argument(value, renaming, &graphs);
        }
        return true;
      });
    }
    if (!replaced.empty())
      throw UsageError("the program has an argument that is not from its file");
    out_ += ']';
  }

  const Program& program_;
  const detail::ProgramSource& source_;
  const Graph& graph_;
  std::set<std::string>& body_names_;
  std::string& out_;
  // The first holds the node that is being written, and the second whatever is looked up meanwhile.
  JsonParser node_parser_;
  JsonParser parser_;
  std::set<std::string, std::less<>> names_;
  size_t suffix_ = 0;
  std::map<std::tuple<GraphId, bool, std::string>, WrittenBody> bodies_;
  std::map<GraphId, std::string> shared_customs_;
};

void fill_in_hash(std::string& json) {
  const XXH128_hash_t hash = XXH3_128bits(json.data(), json.size());
  const std::string digits = fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
  for (size_t at = 0; (at = json.find(pending_digit, at)) != std::string::npos;)
    json.replace(at, body_hash_digits, digits, 0, body_hash_digits);
}

}  // namespace

std::string write_json(const Program& program) {
  const JsonObject exported = program.source()->exported;
  const auto module = field<JsonObject>(exported, "graph_module");
  const auto original = field<JsonObject>(module, "graph");
  std::string out;
  std::set<std::string> body_names;
  GraphWriter root(program, program.root(), body_names, out);
  const auto write_signature = [&](std::string_view key, Json value) {
    if (key == "output_specs") root.copy_argument(value, renamed_outputs(original, program.root()));
    return key == "output_specs";
  };
  const auto write_module = [&](std::string_view key, Json value) {
    if (key == "graph") {
      root.write(copied_graph_fields(original), field<JsonArray>(original, "outputs").size());
    }
    if (key == "signature" && value.is_object())
      copy_object(out, as<JsonObject>(value, key), write_signature);
    return key == "graph" || (key == "signature" && value.is_object());
  };
  copy_object(out, exported, [&](std::string_view key, Json) {
    if (key == "graph_module") copy_object(out, module, write_module);
    return key == "graph_module";
  });
  restore_bare_numbers(out);
  if (!body_names.empty()) fill_in_hash(out);
  return out;
}

}  // namespace refold::pt2
