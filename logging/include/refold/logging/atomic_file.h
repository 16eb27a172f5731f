// Writes a file so that readers, and a crash, see either the old contents or all of the new.
#pragma once

#include <filesystem>
#include <string_view>

namespace refold {

/// A file under a temporary name beside its destination, removed unless it is committed. A
/// destination that exists must be writable and keeps its permissions and group, a symbolic link is
/// followed, and a device or pipe is written to rather than replaced. Every failure is an `IoError`
/// that names the destination.
class AtomicFile {
 public:
  static constexpr std::filesystem::perms default_permissions{0666};

  /// Creates the temporary file, empty. The destination's folder must exist. A new destination gets
  /// `permissions`, less the umask.
  explicit AtomicFile(std::filesystem::path destination,
                      std::filesystem::perms permissions = default_permissions);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  /// For a library that writes by name. It may replace the file.
  const std::filesystem::path& temporary_path() const { return temporary_; }

  /// Appends to the temporary file, without buffering.
  void write(std::string_view bytes);

  /// Flushes the temporary file to disk and renames it to the destination.
  void commit();

 private:
  std::filesystem::path destination_;
  std::filesystem::path target_;  // The destination without links; empty for a device or pipe.
  std::filesystem::path temporary_;
  std::filesystem::perms permissions_{};  // Of a new destination.
};

/// Replaces `destination` with `contents` through an `AtomicFile`.
void write_file_atomically(const std::filesystem::path& destination, std::string_view contents);

}  // namespace refold
