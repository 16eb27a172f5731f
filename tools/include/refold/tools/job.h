// One run of the command, as its arguments describe it.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "refold/graph/files.h"

namespace refold::tools {

/// What to read and write, and how. Each field is the flag of the same name.
struct Job {
  std::string file{};
  /// Where `fold` and `inline` write.
  std::string output{};
  std::optional<FileFormat> format{};
  std::string model{};
  std::vector<std::string> pure{};
  bool no_cache = false;
  bool crosscheck = false;
  bool marked_only = false;
  std::optional<size_t> min_nodes{};
  std::optional<size_t> depth{};
  std::string html{};
  bool lift_numbers = false;
};

}  // namespace refold::tools
