// Cutting the nodes and records of the root graph out of an export's JSON, without parsing them.
//
// They are nearly all of the text. Parsed at once, they would take more memory than the text again.
// Parsed one at a time, they share a small buffer that stays in the processor's cache.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/pt2/source.h"

namespace refold::pt2 {

/// The JSON is well formed if `rest` and each of the pieces are.
struct Skeleton {
  struct Record {
    std::string_view name;
    std::string_view text;
  };

  /// The whole text, in which the list of nodes and the tables are empty.
  std::string rest;
  std::vector<std::string_view> nodes;
  /// By `ValueKind`.
  std::array<std::vector<Record>, table_keys.size()> tables;
};

/// `text` must end a `PaddedText`. Empty if it is malformed on the way to the pieces, or has an
/// escape in a key there; it must then be parsed whole.
std::optional<Skeleton> skeleton_of(std::string_view text);

}  // namespace refold::pt2
