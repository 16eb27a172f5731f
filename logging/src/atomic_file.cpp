// Write to a temporary name, flush, rename.
#include "refold/logging/atomic_file.h"

#include <fmt/format.h>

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

}  // namespace

AtomicFile::AtomicFile(fs::path destination) : destination_(std::move(destination)) {
  as_write_to(destination_, [&] {
    const fs::file_status status = fs::status(destination_);  // Refuses a loop of links.
    if (fs::is_directory(status)) throw std::system_error(EISDIR, std::generic_category());
    if (destination_.empty()) throw std::system_error(ENOENT, std::generic_category());
    if (!fs::is_other(status)) target_ = follow_links(fs::absolute(destination_));
    std::random_device random;
    temporary_ = (target_.empty() ? fs::temp_directory_path() : target_.parent_path()) /
                 fmt::format(".refold-{:08x}{:08x}.tmp", random(), random());
    const FileDescriptor created(temporary_, O_WRONLY | O_CREAT | O_EXCL);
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
    if (const fs::file_status old = fs::status(target_); fs::exists(old)) {
      fs::permissions(temporary_, old.permissions());
    }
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
