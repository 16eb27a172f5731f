// What tests use to see logs, errors and files.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <string>
#include <vector>

#include "refold/logging/error.h"
#include "refold/logging/sink.h"

namespace refold {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

/// Sets the log spec, and keeps the lines instead of printing them.
class CapturedLogs {
 public:
  explicit CapturedLogs(std::string_view spec = "") {
    set_log_sink([this](const LogRecord& record) {
      const std::lock_guard lock(mutex_);
      lines.push_back(to_string(record));
    });
    set_logs(spec);
  }
  ~CapturedLogs() {
    set_logs("");
    set_log_sink({});
  }

  std::vector<std::string> lines;

 private:
  std::mutex mutex_;
};

/// The message of the error that `work` must throw.
template <class Expected, class Work>
std::string error_of(const Work& work) {
  try {
    work();
  } catch (const Expected& error) {
    return error.what();
  }
  return "nothing was thrown";
}

class ScratchFolder {
 public:
  ScratchFolder() {
    std::string name = std::filesystem::temp_directory_path() / "refold-XXXXXX";
    path = mkdtemp(name.data());
  }
  ~ScratchFolder() { std::filesystem::remove_all(path); }

  std::vector<std::string> files() const {
    std::vector<std::string> names;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(path))
      names.push_back(entry.path().lexically_relative(path));
    std::sort(names.begin(), names.end());
    return names;
  }

  std::filesystem::path path;
};

inline std::string contents_of(const std::filesystem::path& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace refold
