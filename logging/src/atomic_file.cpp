// Write to a temporary name, flush, rename.
#include "refold/logging/atomic_file.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <random>
#include <string>
#include <utility>

#include "file_descriptor.h"
#include "refold/logging/error.h"

namespace refold {
namespace {

namespace fs = std::filesystem;
using detail::FileDescriptor;
using detail::require_success;

template <typename Step>
void as_write_to(const fs::path& destination, const Step& step) {
  try {
    step();
  } catch (const std::system_error& error) {
    throw IoError(fmt::format("cannot write {}: {}", destination.string(), error.code().message()));
  }
}

// Unlike fs::canonical, this also follows a link to a file that does not exist yet.
fs::path follow_links(fs::path path) {
  while (fs::is_symlink(path)) path = path.parent_path() / fs::read_symlink(path);
  return path;
}

void copy_into_device(const FileDescriptor& from, const fs::path& device) {
  const FileDescriptor to(device, O_WRONLY);
  std::string buffer(1 << 16, '\0');
  while (const auto size = require_success(::read(from.number(), buffer.data(), buffer.size()))) {
    to.write_all(std::string_view(buffer).substr(0, size));
  }
}

constexpr fs::perms owner_only = fs::perms::owner_read | fs::perms::owner_write;

// Gives `file` the owners of the file that it replaces, and returns the permissions to go with
// them.
fs::perms take_over(const FileDescriptor& file, const struct stat& old) {
  constexpr auto unchanged = static_cast<uid_t>(-1);
  const bool has_group = ::fchown(file.number(), old.st_uid, old.st_gid) == 0 ||
                         ::fchown(file.number(), unchanged, old.st_gid) == 0;
  // Another group gets no more than everyone had.
  const mode_t group = has_group ? S_IRWXG : (old.st_mode & S_IRWXO) << 3;
  return static_cast<fs::perms>(old.st_mode & (S_IRWXU | group | S_IRWXO));
}

}  // namespace

AtomicFile::AtomicFile(fs::path destination, fs::perms permissions)
    : destination_(std::move(destination)) {
  as_write_to(destination_, [&] {
    const fs::file_status status = fs::status(destination_);  // Refuses a loop of links.
    if (fs::is_directory(status)) throw std::system_error(EISDIR, std::generic_category());
    if (destination_.empty()) throw std::system_error(ENOENT, std::generic_category());
    // Renaming would replace a file that is protected from writing.
    if (fs::exists(status))
      require_success(::faccessat(AT_FDCWD, destination_.c_str(), W_OK, AT_EACCESS));
    if (!fs::is_other(status)) target_ = follow_links(fs::absolute(destination_));
    std::random_device random;
    temporary_ = (target_.empty() ? fs::temp_directory_path() : target_.parent_path()) /
                 fmt::format(".refold-{:08x}{:08x}.tmp", random(), random());
    // No one who may not read the destination may open the temporary file.
    const fs::perms wanted = fs::exists(status) ? owner_only : permissions & fs::perms::all;
    const FileDescriptor created(temporary_, O_WRONLY | O_CREAT | O_EXCL,
                                 static_cast<mode_t>(wanted | owner_only));
    permissions_ = wanted & fs::status(temporary_).permissions();
  });
}

AtomicFile::~AtomicFile() { ::unlink(temporary_.c_str()); }

void AtomicFile::write(std::string_view bytes) {
  as_write_to(destination_,
              [&] { FileDescriptor(temporary_, O_WRONLY | O_APPEND).write_all(bytes); });
}

void AtomicFile::commit() {
  as_write_to(destination_, [&] {
    const FileDescriptor file(temporary_, O_RDONLY);
    if (target_.empty()) {
      copy_into_device(file, destination_);
      return;
    }
    struct stat old{};
    const fs::perms permissions =
        ::stat(target_.c_str(), &old) == 0 ? take_over(file, old) : permissions_;
    // A file system without permissions refuses to change them.
    if (fs::status(temporary_).permissions() != permissions)
      fs::permissions(temporary_, permissions);
    require_success(::fsync(file.number()));
    fs::rename(temporary_, target_);
  });
}

void write_file_atomically(const fs::path& destination, std::string_view contents) {
  AtomicFile file(destination);
  file.write(contents);
  file.commit();
}

}  // namespace refold
