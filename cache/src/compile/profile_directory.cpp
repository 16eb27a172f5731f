// The default profile store: one file for each job. A file is only ever replaced whole, so readers
// need no lock. Whoever replaces it or sets it aside holds a lock on the file beside it.
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>
#include <xxhash.h>

#include <cctype>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <optional>

#include "compile/profile_format.h"
#include "refold/cache/profile.h"
#include "refold/logging/atomic_file.h"
#include "refold/logging/channel.h"

namespace refold {
namespace {

constexpr uintmax_t largest_profile_bytes = uintmax_t{64} << 20;

// One path component, whatever the id holds, and another for each id.
std::string job_file_stem(std::string_view job_id) {
  constexpr size_t longest = 160;
  std::string stem;
  for (const char c : job_id) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = byte < 0x80 && (std::isalnum(byte) != 0 || c == '-' || c == '_');
    stem += plain ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  if (stem.size() <= longest) return stem;
  return fmt::format("{:.{}}~{:016x}", stem, longest, XXH64(job_id.data(), job_id.size(), 0));
}

std::filesystem::path default_profile_directory() {
  for (const auto& [variable, below] : {std::pair("REFOLD_PROFILE_DIR", ""),
                                        {"XDG_CACHE_HOME", "refold/profiles"},
                                        {"HOME", ".cache/refold/profiles"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return std::filesystem::path(value) / below;
  }
  return {};
}

// flock belongs to the open file, so it excludes other threads as well as other processes.
class ProfileLock {
 public:
  explicit ProfileLock(std::filesystem::path profile)
      : file_(
            ::open(profile.replace_extension("lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
    while (file_ < 0 || ::flock(file_, LOCK_EX) < 0) {
      const std::error_code error(errno, std::generic_category());
      if (file_ >= 0 && error == std::errc::interrupted) continue;
      if (file_ >= 0) ::close(file_);
      throw IoError(fmt::format("cannot lock {}: {}", profile.string(), error.message()));
    }
  }
  // Closing alone would leave the lock with a child that was forked meanwhile.
  ~ProfileLock() {
    ::flock(file_, LOCK_UN);
    ::close(file_);
  }
  ProfileLock(const ProfileLock&) = delete;
  ProfileLock& operator=(const ProfileLock&) = delete;

 private:
  int file_;
};

// Empty if the file is damaged, and then `fault` says how.
std::optional<Profile> read_profile_file(const std::filesystem::path& path, std::string& fault) {
  if (!std::filesystem::exists(path)) return Profile{};
  if (std::filesystem::file_size(path) > largest_profile_bytes) {
    throw LimitError(fmt::format("{} is larger than the limit for a profile, {} MiB", path.string(),
                                 largest_profile_bytes >> 20));
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    throw IoError(
        fmt::format("cannot read {}: {}", path.string(), std::generic_category().message(errno)));
  }
  try {
    return Profile::parse(std::string(std::istreambuf_iterator<char>(file), {}));
  } catch (const detail::NewerProfileError& error) {
    throw FormatError(fmt::format("{}: {}", path.string(), error.what()));
  } catch (const FormatError& error) {
    fault = error.what();
    return std::nullopt;
  }
}

Profile read_or_set_aside(const std::filesystem::path& path, const ProfileLock& /*held*/) {
  std::string fault;
  if (std::optional<Profile> profile = read_profile_file(path, fault)) return *std::move(profile);
  std::string aside = path.string() + ".damaged";
  for (int number = 2; std::filesystem::exists(aside); ++number) {
    aside = fmt::format("{}.damaged{}", path.string(), number);
  }
  std::filesystem::rename(path, aside);
  warn(fmt::format("{} is {}; it was moved to {}", path.string(), fault, aside));
  return {};
}

class ProfileDirectory : public ProfileStore {
 public:
  explicit ProfileDirectory(std::filesystem::path directory) : directory_(std::move(directory)) {}

  Profile load(const std::string& job_id) override {
    return with_file(job_id, [](const std::filesystem::path& path) {
      std::string fault;
      std::optional<Profile> profile = read_profile_file(path, fault);
      return profile ? *std::move(profile) : read_or_set_aside(path, ProfileLock(path));
    });
  }

  void merge(const std::string& job_id, const Profile& additions) override {
    with_file(job_id, [&](const std::filesystem::path& path) {
      std::filesystem::create_directories(directory_);
      const ProfileLock lock(path);
      Profile profile = read_or_set_aside(path, lock);
      profile.merge(additions);
      write_file_atomically(path, profile.serialize());
      return profile;
    });
  }

 private:
  template <class Step>
  Profile with_file(const std::string& job_id, const Step& step) const {
    if (job_id.empty()) throw UsageError("a profile needs a job id that is not empty");
    if (directory_.empty()) throw IoError("there is no home directory; set REFOLD_PROFILE_DIR");
    const std::filesystem::path path = directory_ / (job_file_stem(job_id) + ".json");
    try {
      return step(path);
    } catch (const std::system_error& error) {
      throw IoError(fmt::format("cannot use {}: {}", path.string(), error.code().message()));
    }
  }

  std::filesystem::path directory_;
};

}  // namespace

std::shared_ptr<ProfileStore> directory_profile_store(const std::string& directory) {
  return std::make_shared<ProfileDirectory>(directory.empty() ? default_profile_directory()
                                                              : std::filesystem::path(directory));
}

}  // namespace refold
