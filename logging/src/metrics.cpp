// Each thread's open metrics context, and the delivery of records and events.
#include "refold/logging/metrics.h"

#include <fmt/format.h>

#include <utility>

#include "callback_list.h"
#include "exception_text.h"
#include "refold/logging/channel.h"
#include "refold/logging/error.h"
#include "refold/logging/trace.h"
#include "trace_records.h"

namespace refold {

struct detail::MetricsContext : std::enable_shared_from_this<MetricsContext> {
  MetricsRecord record;
  std::optional<ExceptionText> last_error;
  std::set<std::string, std::less<>> running_timers;

  // The field as a `T`, which is zero or empty if the field is new.
  template <class T>
  T& field(std::string_view name, std::string_view kind) {
    auto found = record.fields.find(name);
    if (found == record.fields.end()) found = record.fields.emplace(name, T{}).first;
    if (T* value = std::get_if<T>(&found->second)) return *value;
    throw UsageError(
        fmt::format("metric '{}' already holds something that is not {}", printable(name), kind));
  }
};

namespace {

constinit thread_local detail::MetricsContext* open_context = nullptr;

template <class Item>
void deliver_to_sinks(const Item& item) {
  for (const auto& sink : detail::CallbackList<void(const Item&)>::instance().snapshot()) {
    try {
      (*sink)(item);
    } catch (...) {
      warn("a sink threw: " + detail::exception_text(std::current_exception()).reason);
    }
  }
}

}  // namespace

MetricsScope::MetricsScope(Kind kind)
    : is_outermost_(kind != Kind::joining || open_context == nullptr) {
  if (open_context != nullptr) context_ = open_context->shared_from_this();
  if (!is_outermost_) return;
  set_aside_ = std::exchange(context_, std::make_shared<detail::MetricsContext>());
  context_->record.is_backward = kind == Kind::backward;
  context_->record.fields.emplace(detail::trace_overhead_field, 0.0);
  open_context = context_.get();
}

MetricsScope::~MetricsScope() {
  if (!is_outermost_) return;
  MetricsRecord& record = context_->record;
  record.compile_id = current_compile_id();
  if (failed_ || std::uncaught_exceptions() > exceptions_at_start_) {
    const detail::ExceptionText error =
        context_->last_error.value_or(detail::ExceptionText{"unknown", "ended by an exception"});
    record.fields["fail_type"] = error.type;
    record.fields["fail_reason"] = error.reason;
  }
  // What a sink does belongs to no record.
  open_context = nullptr;
  detail::trace_metrics(record);
  deliver_to_sinks(record);
  open_context = set_aside_.get();
}

void MetricsScope::fail(std::string_view type, std::string_view reason) {
  failed_ = true;
  context_->last_error = {std::string(type), std::string(reason)};
}

void MetricsScope::fail(const std::exception_ptr& error) {
  if (!error) return;
  const auto [type, reason] = detail::exception_text(error);
  fail(type, reason);
}

bool metrics::active() { return open_context != nullptr; }

void metrics::set(std::string_view field, MetricValue value) {
  if (active()) open_context->record.fields.insert_or_assign(std::string(field), std::move(value));
}

void metrics::update(const MetricFields& fields) {
  if (!active()) return;
  for (const auto& [field, value] : fields) set(field, value);
}

void metrics::increment(std::string_view field, std::int64_t amount) {
  if (active()) open_context->field<std::int64_t>(field, "a count") += amount;
}

void metrics::add_to_set(std::string_view field, std::string_view item) {
  if (active()) open_context->field<std::set<std::string>>(field, "a set").emplace(item);
}

ScopedTimer::ScopedTimer(std::string_view field) : field_(field) {
  if (!metrics::active()) {
    throw UsageError(fmt::format(
        "the timer for '{}' needs a metrics context; open a MetricsScope on this thread first",
        printable(field)));
  }
  open_context->field<double>(field, "a time");
  if (open_context->running_timers.insert(field_).second) {
    context_ = open_context->shared_from_this();
  }
}

ScopedTimer::~ScopedTimer() {
  if (!context_) return;
  context_->running_timers.erase(field_);
  if (double* seconds = std::get_if<double>(&context_->record.fields[field_])) {
    *seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }
}

Phase::Phase(std::string_view name) {
  if (metrics::active()) timer_.emplace(fmt::format("{}_time_s", name));
  if (trace_enabled()) {
    detail::trace_timeline(traced_name_.emplace(name), detail::TimelineMark::begin);
  }
}

Phase::~Phase() {
  if (traced_name_) detail::trace_timeline(*traced_name_, detail::TimelineMark::end);
}

void emit_event(std::string_view name, MetricFields fields) {
  const Event event{std::string(name), current_compile_id(), std::move(fields)};
  detail::trace_timeline(name, detail::TimelineMark::instant, event.fields);
  deliver_to_sinks(event);
}

Registration add_metrics_sink(std::function<void(const MetricsRecord&)> sink) {
  return detail::CallbackList<void(const MetricsRecord&)>::instance().add(std::move(sink));
}

Registration add_event_sink(std::function<void(const Event&)> sink) {
  return detail::CallbackList<void(const Event&)>::instance().add(std::move(sink));
}

}  // namespace refold
