// The structured trace: PyTorch's `TORCH_TRACE` format, which tlparse renders. Safe from any
// thread. Each record carries the thread's compile id. A trace that cannot be written gives one
// warning and stops; nothing here throws for it.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace refold {

/// Starts a new trace in `directory`, as `REFOLD_TRACE` does; an empty name stops tracing. The
/// directory and the file are created at the first record, and no file is ever overwritten.
void set_trace_directory(const std::string& directory);

/// Names the trace file and marks each record with this rank. The default is the variable `RANK`.
/// After a change, records go to a new file.
void set_trace_rank(std::optional<std::uint32_t> rank);

/// Whether records are being written. Costs one relaxed load.
bool trace_enabled();

/// The file that is being written; empty until it has a record.
std::string trace_file();

/// How tlparse shows an artifact.
enum class ArtifactEncoding : std::uint8_t { text, json };

namespace detail {
void trace_lazy_artifact(std::string_view name, const std::function<std::string()>& contents,
                         ArtifactEncoding encoding);
}  // namespace detail

/// Adds a file to the current compile's page, such as a graph. `contents` is called only when a
/// trace is on, and its time counts as the trace's own. If it throws, that is a warning.
template <std::invocable Contents>
void trace_artifact(std::string_view name, Contents&& contents,
                    ArtifactEncoding encoding = ArtifactEncoding::text) {
  if (trace_enabled()) detail::trace_lazy_artifact(name, std::ref(contents), encoding);
}

namespace detail {
/// If a trace is on, runs `write` as the trace's own time, with a warning in place of an exception.
void trace_safely(const std::function<void()>& write);
/// Writes the record `{kind: metadata}`. `metadata` is one line of JSON.
void trace_record(std::string_view kind, std::string_view metadata,
                  std::optional<std::string_view> payload = std::nullopt);
/// Writes the guards page of the current compile.
void trace_guards(std::span<const std::string> guards);
}  // namespace detail

}  // namespace refold
