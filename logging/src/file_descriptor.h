// An open POSIX file that closes itself.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <string_view>
#include <system_error>

namespace refold::detail {

/// Throws `std::system_error` from `errno` if a system call's `result` is negative.
template <typename Result>
Result require_success(Result result) {
  if (result < 0) throw std::system_error(errno, std::generic_category());
  return result;
}

/// Every failure is a `std::system_error`.
class FileDescriptor {
 public:
  FileDescriptor(const std::filesystem::path& path, int flags, mode_t permissions = 0666)
      : number_(require_success(::open(path.c_str(), flags | O_CLOEXEC, permissions))) {}
  ~FileDescriptor() { ::close(number_); }
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;

  int number() const { return number_; }

  void write_all(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = ::write(number_, bytes.data(), bytes.size());
      if (written < 0 && errno == EINTR) continue;
      bytes.remove_prefix(require_success(written));
    }
  }

 private:
  int number_;
};

}  // namespace refold::detail
