#include "ir/main_module.h"

#include <algorithm>

namespace refold::detail {

std::string_view main_module(const Graph& graph, uint32_t begin, uint32_t end) {
  constexpr uint32_t most_sampled = 16;
  std::vector<std::string_view> modules;
  for (uint32_t at = begin; at < end; at += (end - begin + most_sampled - 1) / most_sampled) {
    const Location* location = graph.nodes()[at].location;
    if (location != nullptr && !location->module.empty()) modules.push_back(location->module);
  }
  if (modules.empty()) return {};
  // A module that holds most of a run also holds its middle.
  std::string_view candidate = modules[modules.size() / 2];
  const auto holds = [&](std::string_view module) {
    return module.starts_with(candidate) &&
           (module.size() == candidate.size() || module[candidate.size()] == '.');
  };
  while (!candidate.empty() &&
         4 * std::ranges::count_if(modules, holds) < 3 * std::ssize(modules)) {
    const size_t dot = candidate.rfind('.');
    // One of a list says more than the list, even if the run reaches into the next.
    const bool is_numbered =
        dot != std::string_view::npos &&
        candidate.find_first_not_of("0123456789", dot + 1) == std::string_view::npos;
    if (is_numbered && 2 * std::ranges::count_if(modules, holds) >= std::ssize(modules)) break;
    candidate = candidate.substr(0, dot == std::string_view::npos ? 0 : dot);
  }
  return candidate;
}

}  // namespace refold::detail
