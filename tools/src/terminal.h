// The process's stdout and stderr: checked writes, colour and progress.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string_view>
#include <thread>

namespace refold::tools {

/// Throws `IoError` if stdout is closed. Ask before opening a file, which would take its place.
void require_stdout();

/// Writes all of `text`, or throws `IoError`.
void write_stdout(std::string_view text);

/// Whether stdout is a terminal and the user has not turned colour off.
bool stdout_has_colour();

/// While it lives, a terminal on stderr shows the current step and the time so far. Work that
/// ends quickly shows nothing.
class Progress {
 public:
  Progress();
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  /// `name` is a literal, such as `reading`.
  void step(std::string_view name);

 private:
  void draw_until_done();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::string_view step_ = "working";
  bool done_ = false;
  std::thread drawer_;
};

}  // namespace refold::tools
