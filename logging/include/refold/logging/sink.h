// Where log lines go: stderr, the file that `REFOLD_LOGS_OUT` names, or a callback.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "refold/logging/channel.h"
#include "refold/logging/compile_id.h"

namespace refold {

/// One log line. Its views are valid during the sink's call only.
struct LogRecord {
  std::string_view channel;  ///< Empty for `warn` and for the `help` listing.
  Level level = Level::info;
  CompileId compile_id;      ///< Empty outside a compile.
  std::string_view message;  ///< Already `printable`.
};

/// The line as the default sink writes it, such as `[refold:recompiles] [0/1] ...`.
std::string to_string(const LogRecord& record);

/// Receives each line on the thread that logged it, with no lock held. A line that it logs itself,
/// or for which it throws, goes to the default sink.
using LogSink = std::function<void(const LogRecord&)>;

/// Replaces the sink and returns the one before. An empty function is the default sink.
/// Restore the default before anything that the callback uses is destroyed: refold logs at exit.
LogSink set_log_sink(LogSink sink);

/// Makes the default sink append to `path`, as `REFOLD_LOGS_OUT` does; an empty path is stderr.
/// Throws `IoError` if the file cannot be opened.
void set_log_file(const std::string& path);

}  // namespace refold
