// Delivers log lines to the user's callback, or through spdlog to stderr or a file.
#include "refold/logging/sink.h"

#include <fmt/format.h>
#include <spdlog/details/log_msg.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/basic_file_sink.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>

#include "emit.h"
#include "refold/logging/error.h"

namespace refold {
namespace {

using SpdlogSink = std::unique_ptr<spdlog::sinks::sink>;

SpdlogSink open_log_output(const std::string& path) {
  SpdlogSink output;
  try {
    if (path.empty()) {
      output = std::make_unique<spdlog::sinks::stderr_sink_st>();
    } else {
      output = std::make_unique<spdlog::sinks::basic_file_sink_st>(path);
    }
  } catch (const spdlog::spdlog_ex& error) {
    throw IoError(fmt::format("cannot write logs to {}: {}", path, error.what()));
  }
  output->set_pattern("%v");
  return output;
}

class DefaultLogSink {
 public:
  void redirect(const std::string& path) {
    SpdlogSink output = open_log_output(path);
    const std::lock_guard lock(mutex_);
    output_ = std::move(output);
  }

  void write(const LogRecord& record) {
    const std::lock_guard lock(mutex_);
    try {
      if (!output_) {
        const char* path = std::getenv("REFOLD_LOGS_OUT");
        output_ = open_log_output(path != nullptr ? path : "");
      }
      put(record);
    } catch (const std::exception& error) {
      output_ = open_log_output("");
      const std::string why = printable(error.what()) + "; logging to stderr";
      put({.level = Level::warning, .message = why});
      put(record);
    }
  }

 private:
  void put(const LogRecord& record) {
    const std::string line = to_string(record);
    output_->log(spdlog::details::log_msg("refold", spdlog::level::info, line));
    output_->flush();
  }

  std::mutex mutex_;
  SpdlogSink output_;
};

struct LogSinks {
  DefaultLogSink standard;
  std::mutex mutex;
  std::shared_ptr<const LogSink> callback;
};

// Never destroyed, so that destructors of other statics can log.
LogSinks& log_sinks() {
  static auto* const sinks = new LogSinks;
  return *sinks;
}

bool deliver_to_callback(const LogRecord& record) {
  thread_local bool delivering = false;
  if (delivering) return false;
  std::shared_ptr<const LogSink> callback;
  {
    const std::lock_guard lock(log_sinks().mutex);
    callback = log_sinks().callback;
  }
  if (!callback) return false;
  delivering = true;
  bool delivered = true;
  try {
    (*callback)(record);
  } catch (const std::exception&) {
    delivered = false;
  }
  delivering = false;
  return delivered;
}

}  // namespace

std::string to_string(const LogRecord& record) {
  std::string line =
      record.channel.empty() ? "[refold] " : fmt::format("[refold:{}] ", record.channel);
  if (!record.compile_id.empty()) line += to_string(record.compile_id) + ' ';
  if (record.level == Level::error) line += "error: ";
  if (record.level == Level::warning) line += "warning: ";
  return line.append(record.message);
}

LogSink set_log_sink(LogSink sink) {
  auto callback = sink ? std::make_shared<const LogSink>(std::move(sink)) : nullptr;
  {
    const std::lock_guard lock(log_sinks().mutex);
    log_sinks().callback.swap(callback);
  }
  return callback ? *callback : LogSink();
}

void set_log_file(const std::string& path) { log_sinks().standard.redirect(path); }

void detail::emit_line(std::string_view channel, Level level, std::string_view message) {
  const std::string shown = printable(message);
  const LogRecord record{channel, level, current_compile_id(), shown};
  if (!deliver_to_callback(record)) log_sinks().standard.write(record);
}

}  // namespace refold
