// The records that this folder writes to the trace. Each call does nothing when there is no trace.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "refold/logging/compile_scope.h"
#include "refold/logging/metrics.h"

namespace refold::detail {

/// The field for the time that writing the trace took.
inline constexpr std::string_view trace_overhead_field = "structured_logging_overhead_s";

/// The letters are those of Chromium's trace event format.
enum class TimelineMark : char { begin = 'B', end = 'E', instant = 'i' };

void trace_timeline(std::string_view name, TimelineMark mark, const MetricFields& fields = {});
void trace_compile_start(std::span<const StackFrame> callers, const StackFrame& function);
void trace_metrics(const MetricsRecord& record);

/// Writes a record whose metadata names source files by number. `metadata` gets the number of each
/// of `files`, after those that are new to the trace file have been declared in it.
void trace_record_with_files(
    std::string_view kind, std::span<const std::string> files,
    const std::function<std::string(std::span<const std::size_t>)>& metadata);

/// `text` as a JSON string, in ASCII.
std::string json_string(std::string_view text);

}  // namespace refold::detail
