// Numbers a function's compiles, and opens the id, the record and the trace of each.
#include "refold/logging/compile_scope.h"

#include <chrono>
#include <mutex>
#include <utility>

#include "callback_list.h"
#include "emit.h"
#include "refold/logging/printable.h"
#include "trace_records.h"

namespace refold {
namespace {

using UserContextHooks = detail::CallbackList<std::string()>;

// Every hook runs, even after one has thrown; the caller gets the first exception.
void run_user_context_hooks() {
  constexpr std::size_t longest_result = 256;
  std::exception_ptr first_error;
  for (const auto& hook : UserContextHooks::instance().snapshot()) {
    try {
      metrics::add_to_set("user_context", detail::first_characters((*hook)(), longest_result));
    } catch (...) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace

struct Function::Shared {
  StackFrame definition;
  std::mutex mutex;
  std::optional<std::uint32_t> frame_id;
  std::uint32_t compiles = 0;
};

Function::Function(StackFrame definition) : shared_(std::make_shared<Shared>()) {
  shared_->definition = std::move(definition);
}

const StackFrame& Function::definition() const { return shared_->definition; }

CompileId Function::next_compile_id() const {
  const std::lock_guard lock(shared_->mutex);
  if (!shared_->frame_id) shared_->frame_id = new_frame_id();
  return {current_compile_id().compiled_autograd_id, shared_->frame_id, shared_->compiles++, 0};
}

CompileScope::CompileScope(const CompileId& id, MetricsScope::Kind kind)
    : id_(id), id_scope_(id), metrics_(kind) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  metrics::update({{"start_time", now.count()}, {"bodies_installed", 0}, {"bodies_reused", 0}});
}

CompileScope::CompileScope(const CompileId& forward)
    : CompileScope(forward, MetricsScope::Kind::backward) {
  whole_.emplace("backward_compile");
}

CompileScope::CompileScope(const Function& function, std::span<const StackFrame> callers)
    : CompileScope(function.next_compile_id(), MetricsScope::Kind::separate) {
  detail::settle_logs_environment();
  const StackFrame& definition = function.definition();
  metrics::update({{"co_name", definition.name},
                   {"co_filename", definition.file},
                   {"co_firstlineno", definition.line},
                   {"restart_reasons", std::set<std::string>()},
                   {"user_context", std::set<std::string>()}});
  detail::trace_compile_start(callers, definition);
  whole_.emplace("entire_frame_compile");
  run(run_user_context_hooks);
}

void CompileScope::restart(std::string_view reason) {
  metrics::add_to_set("restart_reasons", reason);
  id_.attempt = id_.attempt.value_or(0) + 1;
  id_scope_.emplace(id_);
}

Registration add_user_context_hook(std::function<std::string()> hook) {
  return UserContextHooks::instance().add(std::move(hook));
}

}  // namespace refold
