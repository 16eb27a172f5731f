// The operators whose schemas do not say all that they do.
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
/// The entries of one operator.
std::span<const HiddenEffect> hidden_effects(std::string_view op);

struct CallEffects {
  Effects effects = Effects::none;
  /// The positions of the parameters that are written although the schema does not mark them.
  std::vector<size_t> written;
};

/// What one call does, by the operator's own effects and its `entries` in the table.
CallEffects effects_of_call(const Operator& op, std::span<const HiddenEffect> entries,
                            std::span<const Argument> arguments);

}  // namespace refold::detail
