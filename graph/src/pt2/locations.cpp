#include "pt2/locations.h"

namespace refold::pt2 {
namespace {

// The innermost frame outside PyTorch itself, or else the innermost of all, as `model.py:41`.
std::string user_source_line(std::string_view stack) {
  constexpr std::string_view opening = "File \"";
  constexpr std::string_view closing = "\", line ";
  std::string innermost;
  for (size_t at = 0; (at = stack.rfind(opening)) != std::string_view::npos; stack = stack.substr(0, at)) {
    const std::string_view frame = stack.substr(at + opening.size());
    const size_t end = frame.find(closing);
    if (end == std::string_view::npos) continue;
    const std::string_view path = frame.substr(0, end);
    std::string_view line = frame.substr(end + closing.size());
    line = line.substr(0, line.find_first_not_of("0123456789"));
    const bool is_users = !path.starts_with("torch/") && !path.starts_with('<') &&
                          path.find("-packages/torch/") == std::string_view::npos;
    if (is_users || innermost.empty()) {
      innermost.assign(path.substr(path.find_last_of("/\\") + 1)).append(":").append(line);
    }
    if (is_users) break;
  }
  return innermost;
}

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

}  // namespace

const Location* read_location(JsonObject metadata, Program& program) {
  const auto stack = field_or<std::string_view>(metadata, "stack_trace", {});
  const auto modules = field_or<std::string_view>(metadata, "nn_module_stack", {});
  return program.keep(Location{user_source_line(stack), innermost_module(modules), stack});
}

}  // namespace refold::pt2
