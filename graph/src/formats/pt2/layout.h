// Where an export lies among the members of an archive, and which members PyTorch can load.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/pt2/archive.h"
#include "refold/graph/program.h"

namespace refold::pt2 {

/// One model of an archive.
struct ModelPlace {
  /// The folder that has the export's members, with its last slash. It may be empty.
  std::string root;
  std::string name;
  size_t graph_member = 0;
  /// The layout up to PyTorch 2.7, which has no folder.
  bool is_flat = false;
};

/// `wanted` may be empty if there is only one. Throws `FormatError` or `UsageError`.
ModelPlace find_model(const Archive& archive, std::string_view wanted);

/// The members of a source's archive as PyTorch would have saved them, with `graph` as the model's
/// graph. It warns of what it leaves out, or throws `UsageError` if that would be lost with the
/// source. It throws `FormatError` if a member that PyTorch needs is missing.
std::vector<NewMember> loadable_members(const detail::ProgramSource& source, std::string_view graph,
                                        bool replaces_source);

}  // namespace refold::pt2
