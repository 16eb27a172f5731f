#include "formats/pt2/locations.h"

namespace refold::pt2 {
namespace {

// The stack is `key,path,class` for each module, outermost first, joined by `;`.
std::string_view innermost_module(std::string_view stack) {
  const std::string_view entry = stack.substr(stack.rfind(';') + 1);
  const size_t first = entry.find(',');
  const size_t last = entry.rfind(',');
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

}  // namespace

const Location* read_location(JsonObject metadata, Program& program) {
  const auto stack = field_or<std::string_view>(metadata, "stack_trace", {});
  const auto modules = field_or<std::string_view>(metadata, "nn_module_stack", {});
  const std::string own = modules.empty() ? module_of_call(metadata) : "";
  return program.keep(
      Location{user_source_line(stack), modules.empty() ? own : innermost_module(modules), stack});
}

}  // namespace refold::pt2
