// The members of a zip archive, or of a folder that one was unzipped to.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

struct zip;

namespace refold::pt2 {

/// For a large buffer that is about to be filled: faults on small pages would cost more than
/// parsing.
void prefer_huge_pages(void* buffer, size_t bytes);

/// Bytes with room after them for the JSON parser, which reads ahead.
class PaddedText {
 public:
  /// Throws `LimitError` past `limits::max_graph_bytes`.
  explicit PaddedText(uint64_t size);
  explicit PaddedText(std::string_view text);
  /// Throws `IoError`. It also takes a pipe.
  static PaddedText read_file(const std::filesystem::path& path);

  char* data() { return start_; }
  std::string_view view() const { return {start_, size_}; }

 private:
  std::unique_ptr<char[]> bytes_;
  char* start_;
  size_t size_;
};

/// A member of an archive that is to be written.
struct NewMember {
  std::string name;
  /// The member to copy, unless there are `contents`.
  size_t member = 0;
  std::optional<std::string_view> contents;
};

class Archive {
 public:
  /// Throws `FormatError`, `IoError` or `LimitError`.
  explicit Archive(const std::filesystem::path& path);

  /// The files, with `/` between folders and no `./` in front.
  const std::vector<std::string>& members() const { return names_; }
  bool is_folder() const { return zip_ == nullptr; }
  PaddedText read(size_t member) const;
  uint64_t size(size_t member) const;
  /// Whether `path` is this member of a folder, under any name.
  bool is_at(size_t member, const std::filesystem::path& path) const;

  /// Streams `members` to a zip file at `path` as PyTorch stores them: not compressed, and each at
  /// a multiple of 64 bytes. JSON that was compressed here is deflated, and comes last. Throws
  /// `IoError` with the bare cause.
  void write(const std::filesystem::path& path, std::span<const NewMember> members) const;

 private:
  struct Discard {
    void operator()(zip* archive) const;
  };
  using Zip = std::unique_ptr<zip, Discard>;

  bool is_compressed(size_t member) const;
  void list_folder();
  void list_zip();
  void add_member(std::string name, uint64_t zip_index);

  std::filesystem::path path_;
  // Null for a folder.
  Zip zip_;
  std::vector<std::string> names_;
  std::vector<uint64_t> zip_indices_;
};

}  // namespace refold::pt2
