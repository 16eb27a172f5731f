#include "formats/pt2/archive.h"

#include <fmt/format.h>
#include <simdjson.h>
#include <sys/mman.h>
#include <zip.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <utility>

#include "formats/reading.h"
#include "refold/graph/limits.h"

namespace refold::pt2 {
namespace {

namespace fs = std::filesystem;

constexpr size_t parser_padding = 64;
constexpr size_t huge_page = size_t{2} << 20;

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

// The member's contents, expanded and with their checksum compared.
zip_source_t* member_source(zip_t* archive, zip_t* original, uint64_t member) {
#if LIBZIP_VERSION_MAJOR > 1 || LIBZIP_VERSION_MINOR >= 10
  return zip_source_zip_file(archive, original, member, 0, 0, -1, nullptr);
#else
  return zip_source_zip(archive, original, member, ZIP_FL_RECOMPRESS, 0, -1);
#endif
}

// The new member's index, which is negative if libzip fails.
zip_int64_t add_file(zip_t* archive, const std::string& name, zip_source_t* source, bool deflates) {
  // A fixed date makes equal programs equal files.
  constexpr zip_uint16_t first_day_of_1980 = 1 << 5 | 1;
  // That of zlib by default. libzip would take the slowest.
  constexpr zip_uint32_t deflate_level = 6;

  const zip_flags_t encoding = simdjson::validate_utf8(name) ? ZIP_FL_ENC_UTF_8 : ZIP_FL_ENC_CP437;
  const zip_int64_t added =
      source != nullptr ? zip_file_add(archive, name.c_str(), source, encoding) : -1;
  if (added < 0) zip_source_free(source);
  const bool is_set =
      added >= 0 &&
      zip_set_file_compression(archive, added, deflates ? ZIP_CM_DEFLATE : ZIP_CM_STORE,
                               deflates ? deflate_level : 0) == 0 &&
      zip_file_set_dostime(archive, added, 0, first_day_of_1980, 0) == 0;
  return is_set ? added : -1;
}

// Pads the header of a stored member that starts at `offset`, and moves that past its contents. As
// in PyTorch, an extra field is the padding. False if libzip fails.
bool align(zip_t* archive, zip_uint64_t member, std::string_view name, uint64_t size,
           uint64_t& offset) {
  constexpr uint64_t alignment = 64;
  constexpr uint64_t header_bytes = 30;
  constexpr uint64_t field_header_bytes = 4;
  constexpr uint64_t zip64_field_bytes = 20;
  constexpr zip_uint16_t padding_field = 'F' | 'B' << 8;

  offset +=
      header_bytes + name.size() + field_header_bytes + (size > UINT32_MAX ? zip64_field_bytes : 0);
  const std::vector<zip_uint8_t> padding((alignment - offset % alignment) % alignment, 'Z');
  offset += padding.size() + size;
  return zip_file_extra_field_set(archive, member, padding_field, ZIP_EXTRA_FIELD_NEW,
                                  padding.data(), static_cast<zip_uint16_t>(padding.size()),
                                  ZIP_FL_LOCAL) == 0;
}

}  // namespace

void prefer_huge_pages(void* buffer, size_t bytes) {
  if (std::align(huge_page, huge_page, buffer, bytes) != nullptr)
    madvise(buffer, bytes, MADV_HUGEPAGE);
}

PaddedText::PaddedText(uint64_t size) : size_(size) {
  if (size > limits::max_graph_bytes) {
    detail::throw_past_limit(fmt::format("a graph of {} bytes", size), limits::max_graph_bytes,
                             "max_graph_bytes");
  }
  // With room to spare, both ends of a large text lie in whole huge pages too.
  const size_t spare = size < huge_page ? 0 : huge_page;
  bytes_ = std::make_unique_for_overwrite<char[]>(size + parser_padding + 2 * spare);
  start_ = bytes_.get();
  if (spare != 0) {
    start_ += -std::bit_cast<uintptr_t>(start_) % huge_page;
    prefer_huge_pages(start_, size + spare);
  }
  std::memset(start_ + size, 0, parser_padding);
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
  while (name.starts_with("./") || name.starts_with('/')) name.erase(0, name.find('/') + 1);
  if (name.empty() || name.ends_with('/')) return;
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
  const auto name_at = [&](uint64_t at) {
    const char* name = zip_get_name(zip_.get(), at, ZIP_FL_ENC_RAW);
    return std::string(name != nullptr ? name : "");
  };
  // Some programs on Windows separate folders as it does.
  bool has_slash = false;
  for (uint64_t at = 0; at < count && !has_slash; ++at)
    has_slash = name_at(at).find('/') != std::string::npos;
  for (uint64_t at = 0; at < count; ++at) {
    std::string name = name_at(at);
    if (!has_slash) std::ranges::replace(name, '\\', '/');
    add_member(std::move(name), at);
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

uint64_t Archive::size(size_t member) const {
  if (zip_) {
    zip_stat_t stat{};
    zip_stat_index(zip_.get(), zip_indices_[member], 0, &stat);
    return stat.size;
  }
  std::error_code error;
  const uint64_t bytes = fs::file_size(path_ / names_[member], error);
  if (!error) return bytes;
  throw IoError(fmt::format("cannot read {}: {}", detail::shown(names_[member]), error.message()));
}

bool Archive::is_compressed(size_t member) const {
  zip_stat_t stat{};
  return zip_ && zip_stat_index(zip_.get(), zip_indices_[member], 0, &stat) == 0 &&
         stat.comp_method != ZIP_CM_STORE;
}

bool Archive::is_at(size_t member, const fs::path& path) const {
  std::error_code missing;
  return !zip_ && fs::equivalent(path_ / names_[member], path, missing);
}

void Archive::write(const fs::path& path, std::span<const NewMember> members) const {
  int code = 0;
  Zip copy(zip_open(path.c_str(), ZIP_CREATE | ZIP_TRUNCATE, &code));
  if (!copy) throw IoError(zip_error_text(code));
  uint64_t offset = 0;
  // The size of a deflated member is not known beforehand, so no aligned one can follow it.
  for (const bool deflates : {false, true}) {
    for (const auto& [name, member, contents] : members) {
      if (deflates != (name.ends_with(".json") && is_compressed(member))) continue;
      const uint64_t bytes = contents ? contents->size() : size(member);
      zip_source_t* source =
          contents ? zip_source_buffer(copy.get(), contents->data(), bytes, 0)
          : zip_   ? member_source(copy.get(), zip_.get(), zip_indices_[member])
                   : zip_source_file(copy.get(), (path_ / names_[member]).c_str(), 0, 0);
      const zip_int64_t added = add_file(copy.get(), name, source, deflates);
      if (added < 0 || (!deflates && !align(copy.get(), added, name, bytes, offset)))
        throw IoError(fmt::format("{}: {}", detail::shown(name), zip_strerror(copy.get())));
    }
  }
  if (zip_close(copy.get()) != 0) {
    const int cause = zip_error_code_zip(zip_get_error(copy.get()));
    const bool is_damaged =
        cause == ZIP_ER_CRC || cause == ZIP_ER_ZLIB || cause == ZIP_ER_COMPRESSED_DATA;
    throw IoError(fmt::format("{}{}", is_damaged ? "a member of the input is damaged: " : "",
                              zip_strerror(copy.get())));
  }
  std::ignore = copy.release();
}

}  // namespace refold::pt2
