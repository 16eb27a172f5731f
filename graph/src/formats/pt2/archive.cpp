#include "formats/pt2/archive.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <zip.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <utility>

#include "formats/reading.h"
#include "refold/graph/limits.h"
#include "refold/logging/atomic_file.h"

namespace refold::pt2 {
namespace {

namespace fs = std::filesystem;

constexpr size_t parser_padding = 64;

[[noreturn]] void throw_unreadable() {
  throw IoError("cannot read it: " + std::generic_category().message(errno));
}

std::string zip_error_text(int code) {
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  std::string text = zip_error_strerror(&error);
  zip_error_fini(&error);
  return text;
}

bool is_added_by_macos(std::string_view name) {
  const std::string_view file = name.substr(name.rfind('/') + 1);
  return name.starts_with("__MACOSX/") || file.starts_with("._") || file == ".DS_Store";
}

}  // namespace

void prefer_huge_pages(void* buffer, size_t bytes) {
  constexpr size_t huge_page = size_t{2} << 20;
  if (std::align(huge_page, huge_page, buffer, bytes) != nullptr)
    madvise(buffer, bytes, MADV_HUGEPAGE);
}

PaddedText::PaddedText(uint64_t size) : size_(size) {
  if (size > limits::max_graph_bytes) {
    detail::throw_past_limit(fmt::format("a graph of {} bytes", size), limits::max_graph_bytes,
                             "max_graph_bytes");
  }
  bytes_ = std::make_unique_for_overwrite<char[]>(size + parser_padding);
  prefer_huge_pages(bytes_.get(), size);
  std::memset(bytes_.get() + size, 0, parser_padding);
}

PaddedText::PaddedText(std::string_view text) : PaddedText(text.size()) {
  std::ranges::copy(text, data());
}

PaddedText PaddedText::read_file(const fs::path& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) throw_unreadable();
  std::error_code not_regular;
  const uintmax_t size = fs::file_size(path, not_regular);
  if (!not_regular) {
    PaddedText text(size);
    if (std::fread(text.data(), 1, size, file.get()) != size) throw_unreadable();
    return text;
  }
  std::string streamed;
  std::string block(size_t{1} << 16, '\0');
  while (streamed.size() <= limits::max_graph_bytes) {
    const size_t count = std::fread(block.data(), 1, block.size(), file.get());
    streamed.append(block, 0, count);
    // No text holds a zero byte, so an endless device is not read to the limit.
    if (count == 0 || block.find('\0') < count) break;
  }
  if (std::ferror(file.get()) != 0) throw_unreadable();
  return PaddedText(streamed);
}

void Archive::Discard::operator()(zip* archive) const { zip_discard(archive); }

Archive::Archive(const fs::path& path) : path_(fs::absolute(path)) {
  if (fs::is_directory(path)) {
    list_folder();
  } else {
    list_zip();
  }
}

void Archive::add_member(std::string name, uint64_t zip_index) {
  if (name.ends_with('/') || is_added_by_macos(name)) return;
  if (names_.size() == limits::max_members) {
    detail::throw_past_limit("the number of members", limits::max_members, "max_members");
  }
  names_.push_back(std::move(name));
  zip_indices_.push_back(zip_index);
}

void Archive::list_folder() {
  try {
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path_)) {
      if (entry.is_regular_file())
        add_member(entry.path().lexically_relative(path_).generic_string(), 0);
    }
  } catch (const fs::filesystem_error& error) {
    throw IoError("cannot list the folder: " + error.code().message());
  }
  std::ranges::sort(names_);
}

void Archive::list_zip() {
  int code = 0;
  zip_.reset(zip_open(path_.c_str(), ZIP_RDONLY, &code));
  if (code == ZIP_ER_OPEN || code == ZIP_ER_READ) throw_unreadable();
  if (!zip_) {
    throw FormatError(
        fmt::format("the archive is truncated or damaged ({})", zip_error_text(code)));
  }
  const auto count = static_cast<uint64_t>(zip_get_num_entries(zip_.get(), 0));
  for (uint64_t at = 0; at < count; ++at) {
    if (const char* name = zip_get_name(zip_.get(), at, ZIP_FL_ENC_RAW)) add_member(name, at);
  }
}

PaddedText Archive::read(size_t member) const {
  if (!zip_) return PaddedText::read_file(path_ / names_[member]);
  const auto refuse = [&](const char* cause) {
    throw FormatError(
        fmt::format("cannot read the member {}: {}", detail::shown(names_[member]), cause));
  };
  zip_stat_t stat;
  if (zip_stat_index(zip_.get(), zip_indices_[member], 0, &stat) != 0)
    refuse(zip_strerror(zip_.get()));
  PaddedText text(stat.size);
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(
      zip_fopen_index(zip_.get(), zip_indices_[member], 0), zip_fclose);
  if (!file) refuse(zip_strerror(zip_.get()));
  // Reading past the end makes libzip compare the checksum.
  const zip_int64_t count = zip_fread(file.get(), text.data(), stat.size);
  char extra = 0;
  const zip_int64_t beyond = count < 0 ? count : zip_fread(file.get(), &extra, 1);
  if (beyond < 0) refuse(zip_file_strerror(file.get()));
  if (beyond > 0 || std::cmp_not_equal(count, stat.size))
    refuse("its size is not the declared one");
  return text;
}

void Archive::write_copy(const fs::path& path, size_t replaced, std::string_view contents,
                         std::string_view root) const {
  AtomicFile file(path);
  const auto refuse = [&](const std::string& cause) {
    throw IoError(fmt::format("cannot write {}: {}", path.string(), cause));
  };
  int code = 0;
  Zip copy(zip_open(file.temporary_path().c_str(), ZIP_CREATE | ZIP_TRUNCATE, &code));
  if (!copy) refuse(zip_error_text(code));
  for (size_t member = 0; member < names_.size(); ++member) {
    const bool is_copied_raw = member != replaced && zip_;
    zip_source_t* source =
        member == replaced ? zip_source_buffer(copy.get(), contents.data(), contents.size(), 0)
        : zip_             ? zip_source_zip(copy.get(), zip_.get(), zip_indices_[member], 0, 0, -1)
                           : zip_source_file(copy.get(), (path_ / names_[member]).c_str(), 0, 0);
    const std::string name = std::string(root) + names_[member];
    const zip_int64_t added = source ? zip_file_add(copy.get(), name.c_str(), source, 0) : -1;
    if (added < 0) {
      zip_source_free(source);
      refuse(zip_strerror(copy.get()));
    }
    // Unless told otherwise, libzip compresses what was stored.
    zip_stat_t stat{};
    if (is_copied_raw) zip_stat_index(zip_.get(), zip_indices_[member], 0, &stat);
    if (stat.comp_method == ZIP_CM_STORE)
      zip_set_file_compression(copy.get(), added, ZIP_CM_STORE, 0);
    // A fixed date makes equal programs equal files.
    constexpr zip_uint16_t first_day_of_1980 = 1 << 5 | 1;
    zip_file_set_dostime(copy.get(), added, 0, first_day_of_1980, 0);
  }
  if (zip_close(copy.get()) != 0) refuse(zip_strerror(copy.get()));
  std::ignore = copy.release();
  file.commit();
}

}  // namespace refold::pt2
