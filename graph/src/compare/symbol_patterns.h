// A value's metadata apart from which symbols it has.
#pragma once

#include <map>
#include <vector>

#include "refold/core/shape_env.h"

namespace refold::detail {

/// Values whose texts are equal differ at most in their symbols.
struct SymbolPattern {
  /// Bytes that the context owns.
  Argument text;
  /// For each blank in the text, the symbol's number in its `ShapeEnv`.
  std::vector<uint32_t> symbols;
};

class SymbolPatterns {
 public:
  explicit SymbolPatterns(ShapeEnv& shapes) : shapes_(shapes) {}

  /// Null if the value has no symbol. The pattern lasts as long as this object.
  const SymbolPattern* find(const Argument& value);

 private:
  std::string printed(const Argument& value) const;
  SymbolPattern blanked(std::string_view text) const;

  ShapeEnv& shapes_;
  std::map<std::pair<ArgumentKind, uint32_t>, SymbolPattern> patterns_;
};

}  // namespace refold::detail
