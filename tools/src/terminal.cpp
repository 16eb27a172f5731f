// Checked writes to stdout, and what is shown only on a terminal.
#include "terminal.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <system_error>

#include "refold/logging/error.h"

namespace refold::tools {
namespace {

[[noreturn]] void throw_stdout_error() {
  throw IoError("cannot write to standard output: " + std::generic_category().message(errno));
}

bool is_capable_terminal(int descriptor) {
  const char* term = std::getenv("TERM");
  return isatty(descriptor) != 0 && !(term && std::string_view(term) == "dumb");
}

}  // namespace

void require_stdout() {
  if (fcntl(STDOUT_FILENO, F_GETFD) < 0) throw_stdout_error();
}

void write_stdout(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(STDOUT_FILENO, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(static_cast<size_t>(written));
    } else if (errno == EAGAIN) {  // Another user of the pipe made it non-blocking.
      pollfd writable{.fd = STDOUT_FILENO, .events = POLLOUT};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      throw_stdout_error();
    }
  }
}

bool stdout_has_colour() {
  const char* no_colour = std::getenv("NO_COLOR");
  return is_capable_terminal(STDOUT_FILENO) && !(no_colour && *no_colour);
}

Progress::Progress() {
  if (!is_capable_terminal(STDERR_FILENO)) return;
  try {
    drawer_ = std::thread([this] { draw_until_done(); });
  } catch (const std::system_error&) {
    done_ = true;  // The work matters more than its display.
  }
}

Progress::~Progress() {
  if (!drawer_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    done_ = true;
  }
  wake_.notify_one();
  drawer_.join();
}

void Progress::step(std::string_view name) {
  const std::lock_guard lock(mutex_);
  step_ = name;
}

void Progress::draw_until_done() {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  std::unique_lock lock(mutex_);
  bool drawn = false;
  while (!wake_.wait_for(lock, std::chrono::milliseconds(250), [this] { return done_; })) {
    // The cursor goes back to the margin, so that a log line replaces this one.
    std::fprintf(stderr, "\x1b[K%.*s, %.1f s\r", static_cast<int>(step_.size()), step_.data(),
                 std::chrono::duration<double>(Clock::now() - start).count());
    drawn = true;
  }
  if (drawn) std::fputs("\x1b[K", stderr);
}

}  // namespace refold::tools
