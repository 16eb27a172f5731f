#include "refold/core/location.h"

#include <cstring>

namespace refold {

namespace {

constexpr std::string_view opening = "File \"";

// `rfind` compares at every byte, which shows when a graph has thousands of long stacks.
size_t last_frame(std::string_view stack) {
  while (const void* found = stack.empty() ? nullptr : memrchr(stack.data(), '"', stack.size())) {
    const auto quote = static_cast<size_t>(static_cast<const char*>(found) - stack.data());
    if (stack.substr(0, quote + 1).ends_with(opening)) return quote + 1 - opening.size();
    stack = stack.substr(0, quote);
  }
  return std::string_view::npos;
}

}  // namespace

std::string user_source_line(std::string_view stack) {
  constexpr std::string_view closing = "\", line ";
  std::string innermost;
  for (size_t at = 0; (at = last_frame(stack)) != std::string_view::npos;
       stack = stack.substr(0, at)) {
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

}  // namespace refold
