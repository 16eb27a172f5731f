// The members of a zip archive, or of a folder that one was unzipped to.
#pragma once

#include <filesystem>
#include <memory>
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

  char* data() { return bytes_.get(); }
  std::string_view view() const { return {bytes_.get(), size_}; }

 private:
  std::unique_ptr<char[]> bytes_;
  size_t size_;
};

class Archive {
 public:
  /// Throws `FormatError`, `IoError` or `LimitError`.
  explicit Archive(const std::filesystem::path& path);

  /// The files, without folders and without what macOS adds.
  const std::vector<std::string>& members() const { return names_; }
  PaddedText read(size_t member) const;

  /// Streams every member to a new archive, with `contents` in place of the member `replaced`, and
  /// `root` before each name.
  void write_copy(const std::filesystem::path& path, size_t replaced, std::string_view contents,
                  std::string_view root) const;

 private:
  struct Discard {
    void operator()(zip* archive) const;
  };
  using Zip = std::unique_ptr<zip, Discard>;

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
