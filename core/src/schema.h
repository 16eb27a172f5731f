// The parser of PyTorch's schema strings.
#pragma once

#include <forward_list>
#include <string>
#include <string_view>
#include <vector>

#include "refold/core/registry.h"

namespace refold::detail {

struct ParsedSchema {
  Schema schema;
  /// One for each parameter.
  std::vector<TypeCode> types;
  /// What the defaults point to. Moving these keeps it in place.
  std::forward_list<std::vector<Argument>> lists;
  std::forward_list<std::string> strings;
};

/// Parses what follows an operator's name: `(Tensor self, int dim=0) -> Tensor`. Throws
/// `UsageError`.
ParsedSchema parse_schema(std::string_view name, std::string_view signature);

/// `aten::add.Tensor` as `aten.add.Tensor`.
std::string dotted_name(std::string_view name);

/// `name` without `torch.ops.` before it or `.default` after it.
std::string_view short_operator_name(std::string_view name);

}  // namespace refold::detail
