// Lines for a terminal, and the parts of the report that other commands print too.
#pragma once

#include <span>

#include "refold/tools/report.h"

namespace refold::tools {

/// Builds text in which only this class's own colours are control characters.
class TextPage {
 public:
  enum class Tone : uint8_t { plain, strong, faint, good, warning };

  explicit TextPage(TextStyle style) : style_(style) {}

  TextPage& add(std::string_view text, Tone tone = Tone::plain);
  void line(std::string_view text = {}, Tone tone = Tone::plain);
  /// A blank line and then the title.
  void section(std::string_view title);

  /// Calls `show` for the first items, and says how many are left out.
  template <class Items, class Show>
  void list(const Items& items, size_t most, const Show& show) {
    const size_t shown = style_.lists_all ? items.size() : std::min(items.size(), most);
    for (size_t at = 0; at < shown; ++at) show(items[at]);
    if (shown < items.size())
      line("  ... and " + std::to_string(items.size() - shown) + " more; --all lists them",
           Tone::faint);
  }
  /// Each cuts its text short, unless all is to be listed.
  std::string shortened(const std::string& text) const;
  std::string labels(const std::vector<std::string>& all) const;

  std::string text() && { return std::move(text_); }

 private:
  TextStyle style_;
  std::string text_;
};

void add_failures(TextPage& page, std::span<const FailedNode> failures);
void add_cache_summary(TextPage& page, const CacheStats& stats);

}  // namespace refold::tools
