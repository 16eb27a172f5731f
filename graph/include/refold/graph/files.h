// Loading and saving programs: `.pt2` archives, their bare JSON, and the text form.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "refold/graph/program.h"

namespace refold {

/// The forms that a program is stored in.
enum class FileFormat : uint8_t {
  /// See text_form.h.
  text,
  /// The graph member of an archive, alone.
  json,
  /// An archive from `torch.export.save`. One that was unzipped to a folder can be read too.
  pt2,
};

/// How to read a file.
struct LoadOptions {
  /// Which model of an archive to read. If it is empty and there are several, the error lists them.
  std::string model{};
};

/// Reads and verifies the program at `path`, whose content decides its format, and creates its
/// symbols and inputs in `mode`. It never loads weights or unpickles anything. Throws `IoError`,
/// `FormatError`, `LimitError` or `UsageError`, with a message that starts with the path.
///
/// Programs whose symbols have the same names need a mode each.
Program load_program(const std::filesystem::path& path, FakeMode& mode,
                     const LoadOptions& options = {});

/// As `load_program`, for JSON or the text form in memory. `origin` names it in messages.
Program read_program(std::string_view contents, FakeMode& mode,
                     std::string_view origin = "<memory>");

/// How to write a file.
struct SaveOptions {
  /// By default the extension decides: `.pt2`, `.json`, and `.txt` or `.refold` for the text form.
  /// With any other, it is the format that the program was read from.
  std::optional<FileFormat> format{};
  /// Called once the file is complete under a temporary name. If it throws, nothing is written.
  std::function<void()> before_commit = nullptr;
};

/// The format that `save_program` would write. Throws `UsageError` if the program cannot be
/// written in it: an archive is made only from an archive, and JSON from an archive or JSON. It
/// also refuses a `path` that is the source, or a member of it, if part of that would be lost.
FileFormat output_format(const Program& program, const std::filesystem::path& path,
                         const SaveOptions& options = {});

/// Writes a program as it was loaded, folded or inlined. An archive keeps the schema version and
/// other members of its source, which must still exist and may be `path` itself. If PyTorch could
/// not load it for want of a member, this throws `FormatError`. If this fails or is interrupted,
/// whatever was at `path` is still whole. A new file gets `program.permissions()`, less the umask.
void save_program(const Program& program, const std::filesystem::path& path,
                  const SaveOptions& options = {});

namespace detail {
/// Whether `path` is, under any name, the export that `program` was read from or a member of it.
bool is_part_of_source(const Program& program, const std::filesystem::path& path);
}  // namespace detail

}  // namespace refold
