// Tells files apart by their content, and hands each to its reader or writer.
#include "refold/graph/files.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <fstream>

#include "formats/pt2/source.h"
#include "formats/reading.h"
#include "refold/graph/text_form.h"
#include "refold/logging/atomic_file.h"
#include "refold/logging/channel.h"
#include "refold/logging/printable.h"

namespace refold {
namespace {

namespace fs = std::filesystem;

using detail::refuse_foreign;

void refuse_if_binary(std::string_view start) {
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff"))
    throw FormatError("the text is UTF-16; save it as UTF-8");
  if (start.starts_with('\x80')) refuse_foreign("a pickle, such as a checkpoint from torch.save");
  if (start.starts_with("GGUF")) refuse_foreign("a GGUF file of weights");
  if (start.size() > 9 && start[7] == '\0' && start[8] == '{')
    refuse_foreign("a safetensors file of weights");
  if (start.starts_with('\x08')) refuse_foreign("an ONNX model or another protobuf");
  if (start.starts_with("version https://git-lfs"))
    throw FormatError("this is a Git LFS pointer; fetch the file with git lfs pull");
  if (start.starts_with("PK")) {
    if (start.size() > 2 && start[2] < '\t')
      throw FormatError("an archive must be a regular file, and cannot come through a pipe");
  }
  if (std::ranges::any_of(start.substr(0, 256), [](char c) { return c >= 0 && c < '\t'; })) {
    refuse_foreign("a binary file of an unknown kind");
  }
}

std::string first_bytes(const fs::path& path) {
  std::string start(256, '\0');
  std::ifstream file(path, std::ios::binary);
  file.read(start.data(), std::ssize(start));
  start.resize(file.gcount());
  return start;
}

template <class Read>
auto naming_the_file(std::string_view origin, const Read& read) {
  try {
    return read();
  } catch (const UsageError& error) {
    throw UsageError(printable(fmt::format("{}: {}", origin, error.what())));
  } catch (const Error&) {
    detail::rethrow_at(origin);
  }
}

std::shared_ptr<detail::ProgramSource> new_source(const fs::path& path) {
  auto source = std::make_shared<detail::ProgramSource>();
  if (!path.empty()) source->path = fs::absolute(path);
  return source;
}

Program read_text_or_json(pt2::PaddedText text, FakeMode& mode, std::string_view origin,
                          const fs::path& path) {
  const std::string_view contents = detail::without_byte_order_mark(text.view());
  const size_t first = contents.find_first_not_of(" \t\r\n");
  const std::optional<Program> program = naming_the_file(origin, [&]() -> std::optional<Program> {
    if (first == std::string_view::npos) throw FormatError("the file is empty");
    refuse_if_binary(contents);
    if (contents[first] != '{' && contents[first] != '[') return std::nullopt;
    return pt2::read_json(std::move(text), mode, new_source(path));
  });
  if (program) return *program;
  const detail::ParsedText parsed = detail::parse_text(contents, mode, origin);
  if (!parsed.has_return)
    warn(fmt::format("{}: there is no 'return', so the file may have been cut short", origin));
  return parsed.program;
}

bool is_same_file(const fs::path& a, const fs::path& b) {
  std::error_code missing;
  return fs::equivalent(a, b, missing);
}

// A source may be replaced by its own format, and so may the graph of an unzipped one.
bool would_lose_source(const Program& program, const fs::path& path, FileFormat format) {
  if (!detail::is_part_of_source(program, path)) return false;
  const detail::ProgramSource& source = *program.source();
  if (!source.archive || source.archive->is_at(source.model.graph_member, path))
    return format != FileFormat::json;
  return format != FileFormat::pt2 || !is_same_file(source.path, path);
}

bool has_calls(const Program& program) {
  return std::ranges::any_of(program.graphs(), [&](GraphId id) {
    return std::ranges::any_of(program.graph(id).nodes(), [](const Node& node) {
      return node.op->higher_order == HigherOrder::invoke_subgraph;
    });
  });
}

void warn_of_old_pytorch(const Program& program, const fs::path& path) {
  constexpr int first_to_run = 8;
  constexpr int first_to_train = 10;
  std::string_view version;
  std::ignore = program.source()->exported["torch_version"].get(version);
  int minor = first_to_train;
  if (version.starts_with("2."))
    std::from_chars(version.data() + 2, version.data() + version.size(), minor);
  if (minor >= first_to_train || !has_calls(program)) return;
  const bool runs = minor >= first_to_run;
  warn(fmt::format(
      "the export is from PyTorch {}, which cannot {} a folded program; load {} with 2.{} or later",
      version, runs ? "train" : "run", path.string(), runs ? first_to_train : first_to_run));
}

void write_archive(const detail::ProgramSource& source, std::string_view graph,
                   const AtomicFile& file, const fs::path& path) {
  std::vector<pt2::NewMember> members;
  try {
    members = pt2::loadable_members(source, graph, is_same_file(source.path, path));
  } catch (const UsageError& error) {
    throw UsageError(printable(fmt::format("{}: {}", path.string(), error.what())));
  } catch (const Error&) {
    detail::rethrow_at(fmt::format("cannot write {}, since PyTorch could not load it: {}",
                                   path.string(), source.path.string()));
  }
  try {
    source.archive->write(file.temporary_path(), members);
  } catch (const Error&) {
    detail::rethrow_at("cannot write " + path.string());
  }
}

Program read_path(const fs::path& path, FakeMode& mode, const LoadOptions& options) {
  std::error_code unreadable;
  const fs::file_status status = fs::status(path, unreadable);
  const std::string start = fs::is_regular_file(status) ? first_bytes(path) : "";
  if (fs::is_directory(status) || start.starts_with("PK\3\4") || start.starts_with("PK\5\6")) {
    return naming_the_file(path.string(), [&] {
      const auto source = new_source(path);
      source->model = pt2::find_model(source->archive.emplace(path), options.model);
      return pt2::read_json(source->archive->read(source->model.graph_member), mode, source);
    });
  }
  return read_text_or_json(naming_the_file(path.string(),
                                           [&] {
                                             refuse_if_binary(start);
                                             return pt2::PaddedText::read_file(path);
                                           }),
                           mode, path.string(), path);
}

// An unzipped export is as private as the most private of its files and folders.
fs::perms permissions_of(const fs::path& path, const Program& program) {
  std::error_code unreadable;
  const fs::file_status status = fs::status(path, unreadable);
  if (fs::is_regular_file(status)) return status.permissions();
  fs::perms common = AtomicFile::default_permissions;
  if (!fs::is_directory(status)) return common;
  common &= status.permissions();
  for (const std::string& member : program.source()->archive->members()) {
    if (!member.starts_with(program.source()->model.root)) continue;
    for (fs::path part = member; part.has_relative_path(); part = part.parent_path())
      common &= fs::status(path / part, unreadable).permissions();
  }
  return common;
}

}  // namespace

Program load_program(const fs::path& path, FakeMode& mode, const LoadOptions& options) {
  Program program = read_path(path, mode, options);
  program.set_permissions(permissions_of(path, program));
  return program;
}

Program read_program(std::string_view contents, FakeMode& mode, std::string_view origin) {
  return read_text_or_json(pt2::PaddedText(contents), mode, origin, {});
}

FileFormat output_format(const Program& program, const fs::path& path, const SaveOptions& options) {
  const auto& source = program.source();
  const FileFormat richest = !source           ? FileFormat::text
                             : source->archive ? FileFormat::pt2
                                               : FileFormat::json;
  const fs::path extension = path.extension();
  const FileFormat format =
      options.format.value_or(extension == ".pt2"                             ? FileFormat::pt2
                              : extension == ".json"                          ? FileFormat::json
                              : extension == ".txt" || extension == ".refold" ? FileFormat::text
                                                                              : richest);
  if (would_lose_source(program, path, format)) {
    throw UsageError(printable(fmt::format(
        "cannot write {}: that would destroy {} that it is made from; choose another name",
        path.string(), source->archive ? "the weights of the export" : "the export")));
  }
  if (format <= richest) return format;
  throw UsageError(printable(
      fmt::format("cannot write {}: {}; write the text form (.txt) instead", path.string(),
                  format == FileFormat::pt2
                      ? "an archive can be made only from an archive, which has the weights"
                      : "JSON can be made only from an export")));
}

void save_program(const Program& program, const fs::path& path, const SaveOptions& options) {
  const FileFormat format = output_format(program, path, options);
  const std::string contents =
      format == FileFormat::text ? print_program(program) : pt2::write_json(program);
  AtomicFile file(path, program.permissions());
  if (format == FileFormat::pt2) {
    write_archive(*program.source(), contents, file, path);
  } else {
    file.write(contents);
  }
  if (options.before_commit) options.before_commit();
  file.commit();
  if (format != FileFormat::text) warn_of_old_pytorch(program, path);
}

bool detail::is_part_of_source(const Program& program, const fs::path& path) {
  const auto& source = program.source();
  std::error_code missing;
  if (!source || !fs::is_regular_file(path, missing)) return false;
  if (is_same_file(source->path, path)) return true;
  if (!source->archive) return false;
  const std::vector<std::string>& members = source->archive->members();
  for (size_t member = 0; member < members.size(); ++member) {
    if (members[member].starts_with(source->model.root) && source->archive->is_at(member, path))
      return true;
  }
  return false;
}

}  // namespace refold
