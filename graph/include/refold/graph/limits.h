// The most that the readers accept. Past a limit they throw a `LimitError` that names it.
// docs/formats.md also lists those of other layers: `Program::max_nesting`, `Context::max_rank` and
// the size of an expression.
#pragma once

#include <cstddef>
#include <cstdint>

namespace refold::limits {

/// The bytes of a graph's JSON or text, and of any archive member that is read, once expanded.
inline constexpr uint64_t max_graph_bytes = uint64_t{3} << 30;

/// The nodes of a program, over all its graphs.
inline constexpr size_t max_nodes = size_t{1} << 24;

/// The members of an archive, or the files of an unzipped one.
inline constexpr size_t max_members = size_t{1} << 21;

/// How deep lists and dictionaries nest within one argument.
inline constexpr size_t max_list_nesting = 16;

}  // namespace refold::limits
