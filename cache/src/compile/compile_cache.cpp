// The entries of one wrapper, and the course of a call that none of them fits.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "compile/dynamic_sizes.h"
#include "compile/guard_set.h"
#include "refold/cache/compile_report.h"
#include "refold/cache/compiled_function.h"
#include "refold/logging/channel.h"
#include "refold/logging/trace.h"

namespace refold {
namespace detail {

struct CompileEntry {
  CompileEntry(Context& context, const CallInputs& call, const std::set<std::string>& dynamic)
      : mode(context), guards(mode, call, dynamic) {}

  struct Predicate {
    std::string name;
    GuardPredicate holds;
    GuardExplainer explain;
  };

  const Predicate* failed_predicate(const CallInputs& call) const {
    for (const Predicate& predicate : predicates) {
      if (!predicate.holds(call)) return &predicate;
    }
    return nullptr;
  }

  // Empty if the entry fits the call.
  std::optional<GuardMiss> explain(const CallInputs& call) {
    std::optional<GuardMiss> miss = guards.explain(call);
    for (const Predicate& predicate : predicates) {
      if (!predicate.explain || predicate.holds(call)) continue;
      return GuardMiss{1 + (miss ? miss->distance : 0), predicate.explain(call)};
    }
    const Predicate* const failed = miss ? nullptr : failed_predicate(call);
    if (failed == nullptr) return miss;
    return GuardMiss{1, {"predicate", printable(failed->name), "True", "False"}};
  }

  CompileId id = current_compile_id();
  FakeMode mode;
  GuardSet guards;
  std::vector<Predicate> predicates;
  CompileCache::Artifact artifact;  // Last, as it may refer to the mode.
};

namespace {

constexpr uint32_t most_restarts = 100;

constinit thread_local const FullGraphPolicy* running_full_graph = nullptr;

struct RestartRequest {
  const CompileEntry* attempt;
  std::string reason;
};

std::string function_label(const Function& function) {
  const auto& [name, file, line] = function.definition();
  return printable(file.empty() ? name : fmt::format("{} ({}:{})", name, file, line));
}

// The artifact, keeping its whole entry alive.
CompileCache::Artifact artifact_of(std::shared_ptr<CompileEntry> entry) {
  const void* artifact = entry->artifact.get();
  return {std::move(entry), artifact};
}

void report_inputs(CompileEntry& entry, const CallInputs& call) {
  trace_safely([&] {
    std::vector<std::string> labels(call.inputs.size());
    std::vector<NamedTensor> tensors;
    for (size_t index = 0; index < call.inputs.size(); ++index) {
      const Argument& input = entry.guards.fake_inputs()[index];
      labels[index] = input_label(call.inputs[index].name, index);
      if (input.is_tensor()) tensors.push_back({labels[index], input.tensor()});
    }
    trace_inputs(entry.mode.shapes(), tensors);
  });
}

void report_reason(const Function& function, const RecompileReason& reason) {
  const std::string text = to_string(reason);
  REFOLD_LOG(channels::recompiles, "recompiling {}: {}", function_label(function), text);
  metrics::set("recompile_reason", text);
  trace_artifact("recompile_reasons", [&] { return std::string(text); });
}

void report_guards(const CompileEntry& entry) {
  std::vector<std::string> lines = entry.guards.describe();
  for (const auto& predicate : entry.predicates) lines.push_back("predicate " + predicate.name);
  for (const std::string& line : lines) REFOLD_LOG(channels::guards, "{}", line);
  trace_guards(lines);
  metrics::update({{"guard_count", std::ssize(lines)},
                   {"shape_env_guard_count", std::ssize(entry.mode.shapes().guards())}});
}

class FlagScope {
 public:
  explicit FlagScope(bool& flag) : flag_(flag) { flag = true; }
  ~FlagScope() { flag_ = false; }
  FlagScope(const FlagScope&) = delete;
  FlagScope& operator=(const FlagScope&) = delete;

 private:
  bool& flag_;
};

}  // namespace

FullGraphScope::FullGraphScope(const FullGraphPolicy& policy)
    : outer_(std::exchange(running_full_graph, &policy)) {}

FullGraphScope::~FullGraphScope() { running_full_graph = outer_; }

struct CompileCache::State {
  Context& context;
  Function function;
  Compiler compiler;
  CompileOptions options;
  DynamicSizes dynamic{function.definition(), options};
  std::vector<std::shared_ptr<CompileEntry>> entries;
  bool compiling = false;
  bool warned_of_limit = false;

  // Calls the callback until an attempt ends without asking for a restart.
  std::shared_ptr<CompileEntry> make_entry(const CallInputs& call, CompileScope& scope) {
    const std::set<std::string> symbolic = dynamic.choose(call);
    const FullGraphPolicy policy{function, options.nested_compile};
    for (;;) {
      auto entry = std::make_shared<CompileEntry>(context, call, symbolic);
      if (scope.id().attempt == 0) report_inputs(*entry, call);
      try {
        const Phase phase("backend_compile");
        CompileRequest request(*entry);
        entry->artifact = compiler(request, options.full_graph ? &policy : nullptr);
        return entry;
      } catch (const RestartRequest& restart) {
        if (restart.attempt != entry.get()) throw;
        if (scope.id().attempt == most_restarts) {
          throw LimitError(fmt::format("the compile of {} restarted {} times and asks again: {}",
                                       function_label(function), most_restarts, restart.reason));
        }
        REFOLD_LOG(channels::recompiles, "restarting {}: {}", function_label(function),
                   restart.reason);
        scope.restart(restart.reason);
      }
    }
  }
};

CompileCache::CompileCache(Context& context, Function function, Compiler compile,
                           CompileOptions options)
    : state_(new State{context, std::move(function), std::move(compile), std::move(options)}) {}

CompileCache::CompileCache(CompileCache&&) noexcept = default;
CompileCache& CompileCache::operator=(CompileCache&&) noexcept = default;
CompileCache::~CompileCache() = default;

CompileCache::Artifact CompileCache::lookup(const CallInputs& call) {
  // By index, and holding the entry: a predicate may do anything, even to this cache.
  for (size_t index = 0; index < state_->entries.size(); ++index) {
    if (!state_->entries[index]->guards.hold(call)) continue;
    std::shared_ptr<CompileEntry> entry = state_->entries[index];
    if (entry->failed_predicate(call) == nullptr) return artifact_of(std::move(entry));
  }
  return nullptr;
}

CompileCache::Artifact CompileCache::lookup_or_compile(const CallInputs& call) {
  if (Artifact found = lookup(call)) return found;
  require_real_inputs(call);
  return may_compile(call) ? compile(call) : nullptr;
}

std::optional<RecompileReason> CompileCache::explain_miss(const CallInputs& call) {
  require_real_inputs(call);
  std::optional<GuardMiss> closest;
  for (const auto& entry : std::vector(state_->entries)) {
    std::optional<GuardMiss> miss = entry->explain(call);
    if (!miss) return std::nullopt;
    miss->first.entry = entry->id;
    if (!closest || miss->distance <= closest->distance) closest = std::move(miss);
  }
  return closest ? std::optional(closest->first) : std::nullopt;
}

size_t CompileCache::size() const { return state_->entries.size(); }

void CompileCache::clear() {
  state_->entries.clear();
  state_->warned_of_limit = false;
}

bool CompileCache::may_compile(const CallInputs& call) {
  State& state = *state_;
  if (state.compiling) return false;
  if (size() >= state.options.recompile_limit) {
    if (!state.options.full_graph && std::exchange(state.warned_of_limit, true)) return false;
    const std::optional<RecompileReason> reason = explain_miss(call);
    const std::string message =
        fmt::format("{} has reached its recompile limit of {}{}", function_label(state.function),
                    state.options.recompile_limit,
                    reason ? "; this call differs in " + to_string(*reason) : "");
    if (state.options.full_graph) {
      throw LimitError(message + ". A full-graph function cannot run uncompiled; raise the limit");
    }
    warn(message + ". Calls that fit no entry run uncompiled");
    return false;
  }
  if (running_full_graph == nullptr) return true;
  const std::string message =
      fmt::format("{} would be compiled while {}, which was compiled as a full graph, is running",
                  function_label(state.function), function_label(running_full_graph->function));
  if (running_full_graph->nested_compile == NestedCompile::error) throw UsageError(message);
  REFOLD_LOG(channels::recompiles, "{}; it runs uncompiled", message);
  return false;
}

CompileCache::Artifact CompileCache::compile(const CallInputs& call) {
  State& state = *state_;
  const FlagScope compiling(state.compiling);
  const std::optional<RecompileReason> reason = explain_miss(call);
  std::vector<StackFrame> callers;
  if (state.options.callers) trace_safely([&] { callers = state.options.callers(); });

  CompileScope scope(state.function, callers);
  return scope.run([&] {
    const DispatchMetrics counted(state.context);
    metrics::update({{"cache_size", std::ssize(state.entries)},
                     {"graph_input_count", std::ssize(call.inputs)}});
    if (reason) report_reason(state.function, *reason);
    std::shared_ptr<CompileEntry> entry = state.make_entry(call, scope);
    if (!entry->guards.cover_new_symbols()) {
      throw UsageError(fmt::format(
          "the compile of {} created the symbol {}, to which no call gives a value; pass it as a "
          "CallInput::size",
          function_label(state.function), entry->guards.unbound_symbol()->name));
    }
    report_guards(*entry);
    state.dynamic.remember(call);
    state.entries.push_back(entry);
    return artifact_of(std::move(entry));
  });
}

}  // namespace detail

FakeMode& CompileRequest::mode() const { return entry_.mode; }

std::span<const Argument> CompileRequest::inputs() const { return entry_.guards.fake_inputs(); }

const CompileId& CompileRequest::id() const { return entry_.id; }

void CompileRequest::guard(std::string name, GuardPredicate holds) {
  guard(std::move(name), std::move(holds), nullptr);
}

void CompileRequest::guard(std::string name, GuardPredicate holds, GuardExplainer explain) {
  if (!holds) throw UsageError(fmt::format("guard '{}' has no predicate", printable(name)));
  entry_.predicates.push_back({std::move(name), std::move(holds), std::move(explain)});
}

void CompileRequest::restart(std::string reason) const {
  throw detail::RestartRequest{&entry_, std::move(reason)};
}

}  // namespace refold
