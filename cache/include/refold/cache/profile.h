// Profiles: which sizes of which functions turned out to vary, kept from one run to the next.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>

namespace refold {

/// What one job has learnt. It only grows, so merging in any order gives the same result.
struct Profile {
  /// The version of the stored form.
  static constexpr int version = 1;

  /// For each function's key, the sizes that are dynamic, such as `x.size(0)`.
  std::map<std::string, std::set<std::string>> dynamic_sizes;

  /// Adds all that `other` holds.
  void merge(const Profile& other);

  /// The stored form, which is JSON.
  std::string serialize() const;
  /// Reads the stored form. Throws `FormatError`.
  static Profile parse(std::string_view text);

  friend bool operator==(const Profile&, const Profile&) = default;
};

/// Where profiles are kept. A store that functions on several threads share is called from all of
/// them. Its exceptions become warnings, and never fail a compile.
class ProfileStore {
 public:
  virtual ~ProfileStore() = default;

  /// The job's profile; empty if it has none. Called before each compile.
  virtual Profile load(const std::string& job_id) = 0;
  /// Merges `additions` into the job's profile, losing nothing that another caller adds meanwhile.
  virtual void merge(const std::string& job_id, const Profile& additions) = 0;
};

/// A store with one file for each job in `directory`, which is created at the first merge. Any
/// number of threads and processes can share it. A damaged file gets a warning and is set aside.
/// The default is `REFOLD_PROFILE_DIR`, or else `refold/profiles` in the user's cache directory.
std::shared_ptr<ProfileStore> directory_profile_store(const std::string& directory = {});

}  // namespace refold
