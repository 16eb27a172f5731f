// The per-thread metrics context, the timers that add to it, and the sinks that get its record.
#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <variant>

#include "refold/logging/compile_id.h"
#include "refold/logging/registration.h"

namespace refold {

namespace detail {
struct MetricsContext;
}  // namespace detail

/// The value of one field. Times are `double` seconds, in fields whose names end in `_s`.
using MetricValue = std::variant<bool, std::int64_t, double, std::string, std::set<std::string>>;

/// Fields by name.
using MetricFields = std::map<std::string, MetricValue, std::less<>>;

/// What one outermost `MetricsScope` gathered. A failure has `fail_type` and `fail_reason`.
struct MetricsRecord {
  CompileId compile_id;      ///< The thread's id when the scope ended.
  bool is_backward = false;  ///< Whether it is the record of a backward graph.
  MetricFields fields;
};

/// Opens this thread's metrics context, or joins the one that is open. The scope that opened a
/// context emits its one record on ending, to the sinks and the trace. Scopes end in reverse order.
class MetricsScope {
 public:
  /// How a scope relates to a context that is open already.
  enum class Kind : std::uint8_t {
    joining,   ///< Adds to it.
    separate,  ///< Sets it aside and gathers a record of its own.
    backward,  ///< As `separate`, for the record of a backward graph.
  };

  explicit MetricsScope(Kind kind = Kind::joining);
  ~MetricsScope();
  MetricsScope(const MetricsScope&) = delete;
  MetricsScope& operator=(const MetricsScope&) = delete;

  /// Returns `body()`. An exception is noted in the record and thrown on. One that ends the scope
  /// without passing through here marks the record as failed, but C++ cannot tell its message.
  template <class Body>
  decltype(auto) run(Body&& body) {
    try {
      return std::forward<Body>(body)();
    } catch (...) {
      fail(std::current_exception());
      throw;
    }
  }

  /// Marks the record as failed. In a scope that joined another, this counts only if an exception
  /// also ends the outermost one.
  void fail(std::string_view type, std::string_view reason);
  /// The same, with the type and message of `error`.
  void fail(const std::exception_ptr& error);

 private:
  std::shared_ptr<detail::MetricsContext> context_;
  std::shared_ptr<detail::MetricsContext> set_aside_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  bool is_outermost_;
  bool failed_ = false;
};

/// Changes to this thread's context. Outside one, each does nothing and allocates nothing.
namespace metrics {
/// Whether a context is open.
bool active();
/// Gives `field` a value, in place of any that it had.
void set(std::string_view field, MetricValue value);
/// Sets each of `fields`.
void update(const MetricFields& fields);
/// Adds to a count, which starts at 0. Throws `UsageError` if the field holds something else.
void increment(std::string_view field, std::int64_t amount = 1);
/// Adds to a set, which starts empty. Throws `UsageError` if the field holds something else.
void add_to_set(std::string_view field, std::string_view item);
}  // namespace metrics

/// Adds the seconds that it lived to a field. One inside another on the same field adds nothing.
class ScopedTimer {
 public:
  /// Throws `UsageError` outside a metrics context, or if the field holds anything but a time.
  explicit ScopedTimer(std::string_view field);
  ~ScopedTimer();
  ScopedTimer(const ScopedTimer&) = delete;
  ScopedTimer& operator=(const ScopedTimer&) = delete;

 private:
  std::shared_ptr<detail::MetricsContext> context_;  // Null inside another timer of this field.
  std::string field_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// One step of a compile: a span on the trace's timeline, and a timer on `<name>_time_s`. Each half
/// is skipped when there is no trace or no context, so a library can use it anywhere.
class Phase {
 public:
  explicit Phase(std::string_view name);
  ~Phase();
  Phase(const Phase&) = delete;
  Phase& operator=(const Phase&) = delete;

 private:
  std::optional<ScopedTimer> timer_;
  std::optional<std::string> traced_name_;
};

/// Something that happened, in a front end's own terms.
struct Event {
  std::string name;
  CompileId compile_id;
  MetricFields fields;
};

/// Hands an event with this thread's compile id to the event sinks, and marks it on the timeline.
void emit_event(std::string_view name, MetricFields fields = {});

/// `sink` gets each record, on the thread that gathered it. If it throws, that is a warning.
Registration add_metrics_sink(std::function<void(const MetricsRecord&)> sink);

/// `sink` gets each event, on the thread that emitted it. If it throws, that is a warning.
Registration add_event_sink(std::function<void(const Event&)> sink);

}  // namespace refold
