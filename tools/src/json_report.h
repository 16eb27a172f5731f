// The JSON of the other commands. Each is one document on one line.
#pragma once

#include <optional>

#include "refold/tools/report.h"

namespace refold::tools {

struct Propagation {
  const Program& program;
  GraphFacts facts;
  CacheStats cache;
  double load_seconds = 0;
  double first_seconds = 0;
  /// The median of the later passes, if there were any.
  std::optional<double> warm_seconds;
};

/// A named value of the root, as both forms of the `propagate` report list it.
struct NamedValue {
  std::string_view name;
  /// With replaced symbols substituted.
  Argument value;
  /// The earliest other value with the same storage.
  std::string_view alias;
  const Failure* failure = nullptr;
};

std::vector<NamedValue> named_values(const Propagation& run);

std::string to_json(const Propagation& run);
std::string difference_json(const std::optional<Mismatch>& mismatch);
std::string operators_json(std::span<const OpId> operators);
/// An object with these text and number fields.
std::string object_json(std::initializer_list<std::pair<const char*, std::string>> texts,
                        std::initializer_list<std::pair<const char*, uint64_t>> numbers = {});

}  // namespace refold::tools
