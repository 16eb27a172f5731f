// Named log channels, off by default and switched at any time from any thread. Everything here
// keeps working during static destruction and in `atexit` handlers.
#pragma once

#include <fmt/core.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "refold/logging/printable.h"

namespace refold {

namespace detail {
class ChannelRegistry;
}  // namespace detail

/// How much a channel shows; each level includes those before it. A channel that no spec names
/// is at `warning`.
enum class Level : std::uint8_t { error, warning, info, detail };

/// One subject to log about. Use a built-in from `channels`, or `register_channel`.
class Channel {
 public:
  /// The strings must outlive the channel. `level_when_on` is what its bare name in a spec selects.
  constexpr Channel(std::string_view name, std::string_view description, Level level_when_on)
      : name_(name), description_(description), level_when_on_(level_when_on) {}

  /// Whether a message at `level` would be shown. Costs one relaxed load.
  bool enabled(Level level = Level::info) const {
    return level <= level_.load(std::memory_order_relaxed);
  }

  /// Writes `printable(message)` as one line, if `level` is enabled.
  void write(Level level, std::string_view message) const;

  /// The name that a spec uses.
  std::string_view name() const { return name_; }

 private:
  friend class detail::ChannelRegistry;

  std::string_view name_;
  std::string_view description_;
  Level level_when_on_;
  std::atomic<Level> level_{Level::warning};
};

namespace channels {
/// Bodies installed and reused, why a body is new, and calls that bypassed the dispatch cache.
extern constinit Channel hierarchical_compile;
/// The dispatch cache's statistics.
extern constinit Channel cache;
/// Shape guards as they are made, and the guards of each compile.
extern constinit Channel guards;
/// Each operator call.
extern constinit Channel ops;
/// Why a function was compiled again.
extern constinit Channel recompiles;
}  // namespace channels

/// Adds a front end's channel, which lives until the process ends. The current spec applies to it
/// at once. Throws `UsageError` if the name is taken, or is not letters, digits, `_` and `.`.
Channel& register_channel(std::string_view name, std::string_view description,
                          Level level_when_on = Level::info);

/// Adds one name for several channels or aliases, which must exist already.
void register_log_alias(std::string_view name, std::string_view description,
                        const std::vector<std::string>& members);

/// Replaces the current spec with a comma-separated list: `name` turns a channel on, `+name` adds
/// its most detailed level, `-name` leaves only its errors, and `help` logs `log_help()`.
/// An unknown name throws a `UsageError` that lists the valid ones.
void set_logs(std::string_view spec);

/// Every channel and alias with its description, one to a line.
std::string log_help();

/// Throws `UsageError` now if `REFOLD_LOGS` is in force and has an unknown name. Without this call
/// it is a warning, held until the first compile, `set_logs` or exit so that a front end has time
/// to register its channels.
void check_logs_environment();

/// Writes `printable(message)` as one warning line, whatever the spec.
void warn(std::string_view message);

namespace detail {
void write_formatted(const Channel& channel, Level level, fmt::string_view format,
                     fmt::format_args args);

template <typename... Args>
[[gnu::cold, gnu::noinline]] void log(const Channel& channel, Level level,
                                      fmt::format_string<const Args&...> format,
                                      const Args&... args) {
  write_formatted(channel, level, format, fmt::make_format_args(args...));
}
}  // namespace detail

}  // namespace refold

/// Logs one line, in fmt's syntax. The arguments are not evaluated unless `level` is enabled.
#define REFOLD_LOG_AT(channel, level, ...)                      \
  (__builtin_expect((channel).enabled(level), 0)                \
       ? ::refold::detail::log((channel), (level), __VA_ARGS__) \
       : void())

/// Logs a line that `name` in a spec shows.
#define REFOLD_LOG(channel, ...) REFOLD_LOG_AT(channel, ::refold::Level::info, __VA_ARGS__)

/// Logs a line that `+name` in a spec shows.
#define REFOLD_LOG_DETAIL(channel, ...) REFOLD_LOG_AT(channel, ::refold::Level::detail, __VA_ARGS__)
