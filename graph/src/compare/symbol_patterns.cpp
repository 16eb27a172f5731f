// The pattern is the printed form with each symbol blanked out. Equal expressions may list their
// terms in another order once renamed, which can only keep copies apart.
#include "compare/symbol_patterns.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "refold/core/context.h"

namespace refold::detail {

const SymbolPattern* SymbolPatterns::find(const Argument& value) {
  const auto is_sized = [](const Argument& it) {
    return it.is_symbolic_scalar() || (it.is_tensor() && is_symbolic(it.tensor().meta));
  };
  if (!is_sized(value)) return nullptr;
  const Argument canonical = shapes_.canonical(value);
  if (!is_sized(canonical)) return nullptr;
  const auto [entry, is_new] = patterns_.try_emplace(
      {canonical.kind(), canonical.is_tensor() ? static_cast<uint32_t>(canonical.tensor().meta)
                                               : static_cast<uint32_t>(canonical.expr())});
  if (is_new) entry->second = blanked(printed(canonical));
  return &entry->second;
}

std::string SymbolPatterns::printed(const Argument& value) const {
  if (!value.is_tensor())
    return fmt::format("{}:{}", static_cast<int>(value.kind()), shapes_.to_string(value.expr()));
  TensorMeta rest = shapes_.context().meta(value.tensor().meta);
  std::string text = shapes_.to_string(rest.offset);
  for (const std::span<const SymInt> extents : {rest.sizes, rest.strides}) {
    for (const SymInt extent : extents) text += ';' + shapes_.to_string(extent);
  }
  rest.sizes = rest.strides = {};
  rest.offset = 0;
  return fmt::format("{}/{}", text, static_cast<uint32_t>(shapes_.context().intern(rest)));
}

SymbolPattern SymbolPatterns::blanked(std::string_view text) const {
  const auto is_in_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  SymbolPattern pattern;
  std::string left;
  while (!text.empty()) {
    const auto length =
        static_cast<size_t>(std::ranges::find_if_not(text, is_in_word) - text.begin());
    const std::string_view word = text.substr(0, std::max<size_t>(length, 1));
    text.remove_prefix(word.size());
    if (const Symbol* symbol = shapes_.find_symbol(word)) {
      pattern.symbols.push_back(static_cast<uint32_t>(symbol - shapes_.symbols().data()));
      left += symbol->declared.hint ? '$' : '?';
    } else {
      left += word;
    }
  }
  Context& context = shapes_.context();
  pattern.text = context.constant(context.intern(Argument::bytes(left)));
  return pattern;
}

}  // namespace refold::detail
