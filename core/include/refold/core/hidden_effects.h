// The operators whose schemas do not say all that they do. Internal.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "refold/core/operator.h"

namespace refold::detail {

/// What an operator does beyond its schema. An operator may have several entries.
struct HiddenEffect {
  /// As in `Schema::name`.
  std::string_view op;
  /// The parameters that it writes to.
  std::vector<std::string_view> written;
  /// `random` if it draws, and `ordered` if it checks its data and may raise.
  Effects effects = Effects::none;
  /// The entry does not apply while one of these parameters is false or zero. None is neither.
  std::vector<std::string_view> switches;
};

/// For an operator that is listed with `random`, its entries say all about when it draws.
std::span<const HiddenEffect> hidden_effects();

}  // namespace refold::detail
