// What the declarations and guards of one environment have established. Every entry is true of all
// the inputs that pass the guards.
#pragma once

#include <tsl/robin_map.h>

#include <optional>
#include <vector>

#include "refold/logging/error.h"
#include "symbolic/expr_table.h"
#include "symbolic/range.h"

namespace refold::detail {

struct SymbolFacts {
  Range declared;
  bool depends_on_data = false;
  Range range = declared;
  /// It holds no symbol that is itself replaced.
  std::optional<ExprId> replacement;
};

struct Facts {
  /// For a number that comes from a caller's expression.
  const SymbolFacts& symbol(size_t number) const {
    if (number < symbols.size()) return symbols[number];
    throw UsageError(
        "a size has a symbol that this FakeMode does not; a symbolic value means something only "
        "in the mode that made it");
  }

  std::vector<SymbolFacts> symbols;
  /// The ranges of bodies (see `Scaled`) other than symbols.
  tsl::robin_map<ExprId, Range> ranges;
  /// The keys of `ranges` that are sums, in the order in which they were learnt.
  std::vector<ExprId> related;
  /// Floor divisions that leave no remainder.
  std::vector<ExprId> exact;
  /// The conditions that a range cannot express. None is a negation.
  tsl::robin_map<ExprId, bool> truths;
};

}  // namespace refold::detail
