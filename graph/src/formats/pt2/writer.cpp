// Writes a program as JSON by copying what it was read from, with values renamed and graphs
// replaced. Fields that refold does not know stay as they were.
//
// PyTorch merges bodies by name and caches them by identifier, and cannot decompose a body that has
// two parents. So each body gets a name of its own under each parent, which is also its identifier.
#include <fmt/core.h>

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "formats/pt2/locations.h"
#include "formats/pt2/source.h"
#include "formats/reading.h"

namespace refold::pt2 {
namespace {

std::string json_string(std::string_view text) {
  if (detail::is_identifier(text)) return fmt::format("\"{}\"", text);
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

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

std::string constant_json(const Argument& value) {
  switch (value.kind()) {
    case ArgumentKind::none: return R"({"as_none":true})";
    case ArgumentKind::integer: return fmt::format(R"({{"as_int":{}}})", value.integer());
    case ArgumentKind::boolean: return fmt::format(R"({{"as_bool":{}}})", value.boolean());
    case ArgumentKind::string:
      return fmt::format(R"({{"as_string":{}}})", json_string(value.text()));
    case ArgumentKind::floating: {
      const double number = value.floating();
      const nlohmann::json spelling = std::isfinite(number)
                                          ? nlohmann::json(number)
                                          : nlohmann::json(std::isnan(number) ? "NaN"
                                                           : number < 0       ? "-Infinity"
                                                                              : "Infinity");
      return fmt::format(R"({{"as_float":{}}})", spelling.dump());
    }
    default:
      throw UsageError(
          "a graph's operand or output is a constant that an export cannot hold there");
  }
}

using Renaming = std::map<std::string_view, Operand>;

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

  /// `original` is the graph in the file whose place this one takes.
  void write(std::optional<JsonObject> original) {
    out_ += R"({"inputs":[)";
    for (const ValueId input : graph_.inputs()) append_item(argument_json(input));
    out_ += R"(],"outputs":[)";
    // The root may have more, which only keep the values of module signatures in place.
    size_t outputs_left =
        &graph_ == &program_.root() ? field<JsonArray>(*original, "outputs").size() : SIZE_MAX;
    for (const Operand output : graph_.outputs()) {
      if (outputs_left-- == 0) break;
      append_item(argument_json(output));
    }
    out_ += R"(],"nodes":[)";
    for (uint32_t node = 0; node < graph_.nodes().size(); ++node) write_node(NodeId{node});
    out_ += ']';
    for (size_t kind = 0; kind < table_keys.size(); ++kind)
      write_table(static_cast<ValueKind>(kind));
    if (original) {
      for (const auto [key, value] : *original) {
        if (key == "inputs" || key == "outputs" || key == "nodes" ||
            std::ranges::count(table_keys, key) != 0)
          continue;
        append_key(out_, key);
        out_ += simdjson::minify(value);
      }
    }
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

  const SourceValue& source_of(ValueId value) const {
    const Tag tag = graph_.label(value).tag;
    if (tag >= source_.values.size())
      throw UsageError("the program has a value that is not from its file");
    return source_.values[tag];
  }

  std::string argument_json(Operand operand) const {
    if (!operand.is_value()) return constant_json(program_.context().constant(operand.constant()));
    const SourceValue& source = source_of(operand.value());
    if (source.kind == ValueKind::literal) return simdjson::minify(*source.record);
    const std::string name = json_string(graph_.label(operand.value()).name);
    const std::string_view key = argument_keys[static_cast<size_t>(source.kind)];
    if (source.kind == ValueKind::custom_obj)
      return fmt::format(R"({{"{}":{}}})", key, record_json(operand.value()));
    return fmt::format(R"({{"{}":{{"{}":{}}}}})", key,
                       source.kind == ValueKind::tensor ? "name" : "as_name", name);
  }

  std::string record_json(ValueId value) const {
    const SourceValue& source = source_of(value);
    if (source.kind != ValueKind::custom_obj) return simdjson::minify(*source.record);
    std::string_view type;
    if (source.record) std::ignore = (*source.record)["class_fqn"].get(type);
    return fmt::format(R"({{"name":{},"class_fqn":{}}})", json_string(graph_.label(value).name),
                       json_string(type));
  }

  void write_table(ValueKind kind) {
    append_key(out_, table_keys[static_cast<size_t>(kind)]);
    out_ += '{';
    for (uint32_t at = 0; at < graph_.value_count(); ++at) {
      const ValueId value{at};
      if (source_of(value).kind != kind || !source_of(value).record) continue;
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
    const auto [entry, is_new] = bodies_.try_emplace({id, is_invoked});
    WrittenBody& written = entry->second;
    if (!is_new) return written;
    const Graph& graph = program_.graph(id);
    written.name =
        unused_name(detail::is_identifier(graph.name()) ? graph.name() : "body", is_invoked);
    written.json = fmt::format(R"({{"name":"{}","graph":)", written.name);
    GraphWriter(program_, graph, body_names_, written.json)
        .write(original ? std::optional(field<JsonObject>(*original, "graph")) : std::nullopt);
    written.json += '}';
    return written;
  }

  void write_call_arguments(const Node& node, std::optional<JsonObject> original_body) {
    const std::span<const Operand> operands = graph_.operands(node);
    const WrittenBody& called = body(operands[0].graph(), original_body, true);
    const bool has_kinds =
        field_or<int64_t>(field<JsonObject>(source_.exported, "schema_version"), "minor", 0) > 2;
    const auto append_argument = [&](std::string_view json) {
      append_item(
          fmt::format(R"({{"name":"","arg":{}{}}})", json, has_kinds ? R"(,"kind":1)" : ""));
    };
    out_ += '[';
    append_argument(fmt::format(R"({{"as_graph":{}}})", called.json));
    append_argument(constant_json(std::string_view(called.name)));
    for (const Operand operand : operands.subspan(1)) append_argument(argument_json(operand));
    out_ += ']';
  }

  // The call carries the stack and module of the nodes that it stands for.
  std::string call_metadata(const Node& node) const {
    if (node.location == nullptr) return "{}";
    nlohmann::json metadata = nlohmann::json::object();
    if (!node.location->stack.empty()) metadata["stack_trace"] = node.location->stack;
    // An `nn_module_stack` that is not the real one would make `unflatten` give a wrong module.
    if (!node.location->module.empty()) {
      metadata["custom"] = nlohmann::json{{call_module_key, node.location->module}}.dump(
          -1, ' ', false, nlohmann::json::error_handler_t::replace);
    }
    return metadata.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  }

  void write_new_call(NodeId id) {
    const Node& node = graph_.node(id);
    if (node.op->higher_order != HigherOrder::invoke_subgraph)
      throw UsageError("the program has a node that is not from its file");
    out_ += R"({"target":"torch.ops.higher_order.invoke_subgraph","inputs":)";
    write_call_arguments(node, std::nullopt);
    out_ += R"(,"outputs":[)";
    for (uint32_t at = 0; at < node.result_count; ++at) append_item(argument_json(node.result(at)));
    out_ +=
        fmt::format(R"(],"metadata":{},"is_hop_single_tensor_return":false)", call_metadata(node));
    if (find_field(source_.nodes.front().json, "name"))
      out_ += R"(,"name":)" + json_string(unused_name(graph_.display_name(id), false));
    out_ += '}';
  }

  // What each name in the node's JSON stands for now.
  Renaming renaming_for(const Node& node, const SourceNode& source) const {
    const Graph& before = program_.graph(source.graph);
    const Node& original = before.node(source.node);
    Renaming renaming;
    std::span<const Operand> now = graph_.operands(node);
    for_each_argument(before.operands(original), [&](size_t, std::span<const Operand> was) {
      const bool became_constant = was.size() > 1 && now[0].kind() == Operand::Kind::constant;
      for (size_t at = 0; at < was.size(); ++at) {
        if (!was[at].is_value()) continue;
        Context& context = program_.context();
        renaming[before.label(was[at].value()).name] =
            became_constant
                ? Operand(context.intern(context.constant(now[0].constant()).items()[at - 1]))
                : now[at];
      }
      now = now.subspan(became_constant ? 1 : was.size());
    });
    for (uint32_t at = 0; at < node.result_count; ++at)
      renaming[before.label(original.result(at)).name] = node.result(at);
    return renaming;
  }

  void write_node(NodeId id) {
    separate(out_);
    const Tag tag = graph_.label(id).tag;
    if (tag >= source_.nodes.size()) return write_new_call(id);
    const Node& node = graph_.node(id);
    const Renaming renaming = renaming_for(node, source_.nodes[tag]);
    std::span<const Operand> graphs = graph_.operands(node);
    copy_object(out_, source_.nodes[tag].json, [&](std::string_view key, Json value) {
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
        copy_arguments(as<JsonArray>(value, key), renaming, graphs);
      } else if (key == "outputs") {
        copy_argument(value, renaming);
      } else {
        return false;
      }
      return true;
    });
  }

  void copy_arguments(JsonArray arguments, const Renaming& renaming,
                      std::span<const Operand> graphs) {
    out_ += '[';
    for (const Json named : arguments) {
      separate(out_);
      copy_object(out_, as<JsonObject>(named, "an argument"),
                  [&](std::string_view key, Json value) {
                    if (key == "arg") copy_argument(value, renaming, &graphs);
                    return key == "arg";
                  });
    }
    out_ += ']';
  }

  const Program& program_;
  const detail::ProgramSource& source_;
  const Graph& graph_;
  std::set<std::string>& body_names_;
  std::string& out_;
  std::set<std::string, std::less<>> names_;
  size_t suffix_ = 0;
  std::map<std::pair<GraphId, bool>, WrittenBody> bodies_;
};

// The signature names the outputs, and inlining may have made one of them another value.
Renaming renamed_outputs(JsonObject original, const Graph& root) {
  Renaming renaming;
  size_t position = 0;
  for (const Json output : field<JsonArray>(original, "outputs")) {
    if (position == root.outputs().size()) break;
    const Operand now = root.outputs()[position++];
    JsonObject fields;
    if (chosen(output, "an output").value.get(fields) != simdjson::SUCCESS) continue;
    renaming[field_or<std::string_view>(fields, "name",
                                        field_or<std::string_view>(fields, "as_name", ""))] = now;
  }
  renaming.erase("");
  return renaming;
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
    if (key == "graph") root.write(original);
    if (key == "signature" && value.is_object())
      copy_object(out, as<JsonObject>(value, key), write_signature);
    return key == "graph" || (key == "signature" && value.is_object());
  };
  copy_object(out, exported, [&](std::string_view key, Json) {
    if (key == "graph_module") copy_object(out, module, write_module);
    return key == "graph_module";
  });
  restore_bare_floats(out);
  return out;
}

}  // namespace refold::pt2
