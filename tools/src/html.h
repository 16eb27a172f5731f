// The pieces that the page is written in. Everything from the program passes through `escaped`.
#pragma once

#include <algorithm>
#include <string>

#include "refold/tools/report.h"

namespace refold::tools::html {

inline constexpr size_t most_rows = 200;

std::string escaped(std::string_view text);
std::string code(std::string_view text);
const char* body_colour(size_t body);
inline constexpr const char* unshared_colour = "#d92d20";
std::string swatch(const char* colour);

template <class Items, class Show>
std::string each(const Items& items, const Show& show, size_t most = most_rows) {
  std::string html;
  for (size_t at = 0; at < std::min(items.size(), most); ++at) html += show(items[at]);
  return html;
}

/// The model as a strip of tiles. A layer that differs links to `anchor` and its mismatch's number.
std::string strip(const Analysis& analysis, std::string_view anchor);

}  // namespace refold::tools::html
