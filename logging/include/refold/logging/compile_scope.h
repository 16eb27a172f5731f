// One compile of one function as the logs, the metrics and the trace see it.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "refold/logging/compile_id.h"
#include "refold/logging/metrics.h"
#include "refold/logging/registration.h"

namespace refold {

/// A function of the user's program, and a line in it.
struct StackFrame {
  std::string name{};  ///< Qualified, such as `Model.forward`.
  std::string file{};
  int line = 0;
};

/// A function that is compiled. Its copies share one frame id, which the first compile takes, and
/// one count of compiles. Safe from any thread.
class Function {
 public:
  explicit Function(StackFrame definition);

  /// Its name and where it is defined.
  const StackFrame& definition() const;

 private:
  friend class CompileScope;
  CompileId next_compile_id() const;

  struct Shared;
  std::shared_ptr<Shared> shared_;
};

/// While it lives, this thread is compiling: it has a compile id and a metrics context of its own.
/// Its end emits the record.
class CompileScope {
 public:
  /// Takes the function's next compile id, writes the trace's start record, and runs the user
  /// context hooks, whose exception it throws on. `callers` lead to the function, outermost first.
  explicit CompileScope(const Function& function, std::span<const StackFrame> callers = {});

  /// The compile of a backward graph, however much later, under the id of its forward's compile.
  static CompileScope backward(const CompileId& forward) { return CompileScope(forward); }

  /// The id of the current attempt.
  const CompileId& id() const { return id_; }

  /// Moves on to the next attempt, and notes why in the record.
  void restart(std::string_view reason);

  /// As `MetricsScope::run`: returns `body()`, and notes its exception in the record.
  template <class Body>
  decltype(auto) run(Body&& body) {
    return metrics_.run(std::forward<Body>(body));
  }

  /// Marks the record as failed, for an error that is not a C++ exception.
  void fail(std::string_view type, std::string_view reason) { metrics_.fail(type, reason); }

 private:
  explicit CompileScope(const CompileId& forward);
  CompileScope(const CompileId& id, MetricsScope::Kind kind);

  CompileId id_;
  std::optional<CompileIdScope> id_scope_;
  MetricsScope metrics_;
  std::optional<Phase> whole_;
};

/// `hook` runs once at the start of each compile, on the compiling thread, and not again for a
/// restart. The first 256 characters of its result join the record's set `user_context`.
Registration add_user_context_hook(std::function<std::string()> hook);

}  // namespace refold
