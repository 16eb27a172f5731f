// Tells files apart by their content, and hands each to its reader or writer.
#include "refold/graph/files.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>

#include "formats/pt2/source.h"
#include "formats/reading.h"
#include "refold/graph/text_form.h"
#include "refold/logging/atomic_file.h"
#include "refold/logging/printable.h"

namespace refold {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view legacy_graph_member = "serialized_exported_program.json";

[[noreturn]] void refuse_foreign(std::string_view what) {
  throw FormatError(
      fmt::format("this is {}, not an exported program; make one with "
                  "torch.export.save(torch.export.export(model, example_inputs), \"model.pt2\")",
                  what));
}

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

// The name of the model whose graph is this member; empty for any other member.
std::string_view model_name(std::string_view member) {
  const size_t slash = member.rfind('/');
  const std::string_view file = member.substr(slash + 1);
  if (file == legacy_graph_member) return "model";
  const std::string_view folder = member.substr(0, slash + 1);
  const bool is_model =
      file.ends_with(".json") && (folder == "models/" || folder.ends_with("/models/"));
  return is_model ? file.substr(0, file.size() - 5) : std::string_view();
}

[[noreturn]] void refuse_archive(const std::vector<std::string>& members) {
  const auto holds = [&](std::string_view part) {
    return std::ranges::any_of(
        members, [&](const std::string& name) { return name.find(part) != std::string::npos; });
  };
  if (holds("aotinductor/")) refuse_foreign("an archive with only compiled code from AOTInductor");
  if (holds("constants.pkl") && holds("code/")) refuse_foreign("a TorchScript archive");
  if (holds("data.pkl")) refuse_foreign("a checkpoint from torch.save");
  refuse_foreign("an archive or folder without a graph");
}

size_t choose_model(const std::vector<std::string>& members, std::string_view wanted) {
  std::vector<size_t> matches;
  std::string names;
  for (size_t member = 0; member < members.size(); ++member) {
    const std::string_view name = model_name(members[member]);
    if (name.empty()) continue;
    names += (names.empty() ? "" : ", ") + detail::shown(name);
    if (wanted.empty() || wanted == name) matches.push_back(member);
  }
  if (matches.size() == 1) return matches[0];
  if (names.empty()) refuse_archive(members);
  if (matches.empty())
    throw UsageError(
        fmt::format("there is no model {}; it holds {}", detail::shown(wanted), names));
  throw UsageError(fmt::format("it holds several models; choose one of {} with --model", names));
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

Program read_text_or_json(const pt2::PaddedText& text, FakeMode& mode, std::string_view origin) {
  const std::string_view contents = detail::without_byte_order_mark(text.view());
  const size_t first = contents.find_first_not_of(" \t\r\n");
  const std::optional<Program> program = naming_the_file(origin, [&]() -> std::optional<Program> {
    if (first == std::string_view::npos) throw FormatError("the file is empty");
    refuse_if_binary(contents);
    if (contents[first] != '{' && contents[first] != '[') return std::nullopt;
    return pt2::read_json(text, mode, std::make_shared<detail::ProgramSource>());
  });
  return program ? *program : parse_program(contents, mode, origin);
}

}  // namespace

Program load_program(const fs::path& path, FakeMode& mode, const LoadOptions& options) {
  std::error_code unreadable;
  const fs::file_status status = fs::status(path, unreadable);
  const std::string start = fs::is_regular_file(status) ? first_bytes(path) : "";
  if (fs::is_directory(status) || start.starts_with("PK\3\4") || start.starts_with("PK\5\6")) {
    return naming_the_file(path.string(), [&] {
      auto source = std::make_shared<detail::ProgramSource>();
      source->graph_member = choose_model(source->archive.emplace(path).members(), options.model);
      return pt2::read_json(source->archive->read(source->graph_member), mode, source);
    });
  }
  return read_text_or_json(naming_the_file(path.string(),
                                           [&] {
                                             refuse_if_binary(start);
                                             return pt2::PaddedText::read_file(path);
                                           }),
                           mode, path.string());
}

Program read_program(std::string_view contents, FakeMode& mode, std::string_view origin) {
  return read_text_or_json(pt2::PaddedText(contents), mode, origin);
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
  if (format != FileFormat::pt2) return write_file_atomically(path, contents);
  const detail::ProgramSource& source = *program.source();
  // PyTorch needs every member under one root, which an unzipped folder may have lost.
  const bool lacks_root = source.archive->members()[source.graph_member].starts_with("models/");
  source.archive->write_copy(path, source.graph_member, contents, lacks_root ? "archive/" : "");
}

}  // namespace refold
