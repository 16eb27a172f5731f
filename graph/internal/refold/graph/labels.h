// Lists of labels that must fit a line.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace refold::detail {

/// As `summarize_labels`, but beyond `width` characters it ends with `and 12 more`. No label is
/// cut.
std::string brief_labels(std::vector<std::string> labels, size_t width = 80);

/// Keeps the first of each.
void remove_repeats(std::vector<std::string>& labels);

}  // namespace refold::detail
