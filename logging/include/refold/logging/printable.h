// Makes text from outside safe to show on one line.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace refold {

/// `text` with control characters (C0, DEL, C1), line separators, direction overrides and invalid
/// UTF-8 written as escapes such as `\n`, `\x1b` and `\u009b`. Applying it twice changes nothing.
std::string printable(std::string_view text);

namespace detail {
/// The first `count` code points of `text`. An invalid byte counts as one.
std::string_view first_characters(std::string_view text, std::size_t count);
}  // namespace detail

}  // namespace refold
