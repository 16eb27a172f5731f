#include "formats/pt2/metadata.h"

#include <fmt/format.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "formats/pt2/source.h"

namespace refold::pt2 {
namespace {

// Where refold's own calls keep their module, in the metadata's `custom` object.
constexpr std::string_view call_module_key = "refold_module";

// `rfind` looks at one byte at a time.
size_t find_last(std::string_view text, char wanted) {
  const void* found = text.empty() ? nullptr : memrchr(text.data(), wanted, text.size());
  return found != nullptr ? static_cast<const char*>(found) - text.data() : std::string_view::npos;
}

// The stack is `key,path,class` for each module, outermost first, joined by `;`.
std::string_view innermost_module(std::string_view stack) {
  const std::string_view entry = stack.substr(find_last(stack, ';') + 1);
  const size_t first = entry.find(',');
  const size_t last = find_last(entry, ',');
  if (first == last) return {};
  std::string_view path = entry.substr(first + 1, last - first - 1);
  for (const std::string_view wrapper : {"_export_root", "L['self']", "."}) {
    if (path.starts_with(wrapper)) path.remove_prefix(wrapper.size());
  }
  return path;
}

std::string module_of_call(JsonObject metadata) {
  const auto custom = field_or<std::string_view>(metadata, "custom", {});
  if (custom.find(call_module_key) == std::string_view::npos) return {};
  simdjson::dom::parser parser;
  std::string_view module;
  std::ignore = parser.parse(std::string(custom))[call_module_key].get(module);
  return std::string(module);
}

// Tracing a folded program again copies a call's module to the nodes of its body.
[[gnu::noinline]] std::string without_call_module(std::string_view custom) {
  if (custom.find(call_module_key) == std::string_view::npos)
    return custom == "{}" ? "" : std::string(custom);
  simdjson::dom::parser parser;
  JsonObject fields;
  if (parser.parse(std::string(custom)).get(fields) != simdjson::SUCCESS)
    return std::string(custom);
  std::string kept;
  for (const auto [key, value] : fields) {
    if (key == call_module_key) continue;
    kept += fmt::format("{}{}: {}", kept.empty() ? "{" : ", ", json_string(key),
                        simdjson::minify(value));
  }
  return kept.empty() ? kept : kept + '}';
}

/// Collects what is not understood, in one pass over each object.
class AnnotationReader {
 public:
  std::string of_node(JsonObject node) && {
    for (const auto [key, value] : node) {
      if (key == "inputs") {
        for (const Json argument : as<JsonArray>(value, key))
          read_argument(as<JsonObject>(argument, "an argument"));
      } else if (key == "metadata") {
        if (!value.is_null()) read_metadata(as<JsonObject>(value, key));
      } else if (key != "target" && key != "outputs" && key != "name" &&
                 key != "is_hop_single_tensor_return") {
        add_unknown(key, value);
      }
    }
    return std::move(text_);
  }

 private:
  void read_metadata(JsonObject metadata) {
    for (const auto [key, value] : metadata) {
      if (key == "custom" && value.is_string()) {
        const std::string custom = without_call_module(as<std::string_view>(value, key));
        if (!custom.empty()) add(key, custom);
      } else if (key != "stack_trace" && key != "nn_module_stack" && key != "torch_fn" &&
                 key != "source_fn_stack" && key != "from_node") {
        add_unknown(key, value);
      }
    }
  }

  void read_argument(JsonObject argument) {
    for (const auto [key, value] : argument) {
      if (key == "arg") {
        JsonObject body;
        if (value["as_graph"]["graph"].get(body) == simdjson::SUCCESS) read_body(body);
      } else if (key != "name" && key != "kind" && !value.is_null()) {
        add_of_argument(key, value);
      }
    }
    ++position_;
  }

  [[gnu::noinline]] void read_body(JsonObject graph) {
    for (const auto [key, value] : graph) {
      if (!is_rewritten_graph_field(key) && key != "is_single_tensor_return")
        add_unknown(fmt::format("arguments[{}].graph.{}", position_, key), value);
    }
  }

  [[gnu::noinline]] void add_unknown(std::string_view key, Json value) {
    if (!value.is_null()) add(key, simdjson::minify(value));
  }

  [[gnu::noinline]] void add_of_argument(std::string_view key, Json value) {
    add(fmt::format("arguments[{}].{}", position_, key), simdjson::minify(value));
  }

  [[gnu::noinline]] void add(std::string_view key, std::string_view json) {
    text_ += fmt::format("{}{}={}", text_.empty() ? "" : ", ", key, json);
  }

  std::string text_;
  size_t position_ = 0;
};

}  // namespace

const Location* LocationReader::read(JsonObject metadata, Program& program) {
  const auto stack = field_or<std::string_view>(metadata, "stack_trace", {});
  const auto modules = field_or<std::string_view>(metadata, "nn_module_stack", {});
  const std::string own = modules.empty() ? module_of_call(metadata) : "";
  const std::string_view module = modules.empty() ? own : innermost_module(modules);
  // One line of a model often makes several nodes in a row.
  if (last_ != nullptr && last_->module == module && last_->stack == stack) return last_;
  auto line = source_lines_.find(stack);
  if (line == source_lines_.end())
    line = source_lines_.emplace(program.keep(stack), program.keep(user_source_line(stack))).first;
  return last_ = program.keep(Location{line->second, module, stack});
}

std::string custom_metadata(JsonObject node) {
  std::string_view custom;
  std::ignore = node["metadata"]["custom"].get(custom);
  return without_call_module(custom);
}

[[gnu::flatten]] std::string read_annotation(JsonObject node) {
  return AnnotationReader().of_node(node);
}

std::string new_metadata(const Location* location, std::string_view custom) {
  nlohmann::json metadata = nlohmann::json::object();
  if (location != nullptr && !location->stack.empty()) metadata["stack_trace"] = location->stack;
  std::string fields(custom);
  // An `nn_module_stack` that is not the real one would make `unflatten` give a wrong module.
  if (location != nullptr && !location->module.empty() &&
      (custom.empty() || custom.starts_with("{\""))) {
    fields = fmt::format("{{{}:{}{}{}", json_string(call_module_key), json_string(location->module),
                         custom.empty() ? "}" : ",", custom.substr(custom.empty() ? 0 : 1));
  }
  if (!fields.empty()) metadata["custom"] = fields;
  return metadata.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace refold::pt2
