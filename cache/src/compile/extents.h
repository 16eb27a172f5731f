// The integers of an input that can become symbolic: sizes, strides and the storage offset.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "refold/cache/call_inputs.h"

namespace refold::detail {

struct Extent {
  /// Such as `size(0)`.
  std::string field;
  /// The name in profiles and options, such as `x.size(0)`.
  std::string source;
  int64_t value = 0;
  /// A smaller value stays static: broadcasting and contiguity treat 0 and 1 specially.
  int64_t least_symbolic = 2;
  /// For a stride that is another dimension's stride times its size, that dimension. Following
  /// these links never leads back.
  std::optional<size_t> spans_dimension;
};

/// The name under which input `index` is shown.
std::string input_label(std::string_view name, size_t index);

/// A tensor's sizes, strides and offset in that order, a size's one value, or none for a constant.
std::vector<Extent> extents_of(const CallInput& input, size_t index);

/// Throws `UsageError` unless every input is a real value, as `CallInput` requires.
void require_real_inputs(const CallInputs& call);

}  // namespace refold::detail
