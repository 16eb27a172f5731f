// Log specs and compile ids. No message about one may hold a control character.
#include <algorithm>

#include "exercise.h"
#include "refold/logging/error.h"
#include "refold/logging/sink.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace refold;
  set_log_sink([](const LogRecord&) {});
  const auto require_plain = [](std::string_view message) {
    REFOLD_CHECK(std::ranges::none_of(message, [](char c) { return c >= 0 && c < ' '; }));
  };
  try {
    const CompileId id = CompileId::parse(as_text(data, size));
    REFOLD_CHECK(CompileId::parse(id.directory_name()) == id);
  } catch (const FormatError& error) {
    require_plain(error.what());
  }
  try {
    set_logs(as_text(data, size));
  } catch (const UsageError& error) {
    require_plain(error.what());
  }
  set_logs("");
  return 0;
}
