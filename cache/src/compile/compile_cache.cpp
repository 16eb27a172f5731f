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
  CompileEntry(Context& context, const CallInputs& call, DynamicSizes& sizes,
               std::set<std::string> chosen)
      : history(sizes), dynamic(std::move(chosen)), mode(context), guards(mode, call, dynamic) {}

  const CallInputs* inputs_in(const CallInputs& call) const {
    return finder.find ? finder.find(call) : &call;
  }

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
  std::optional<GuardMiss> explain(const CallInputs& given) {
    const CallInputs* const found = inputs_in(given);
    if (found == nullptr) {
      // Further off than any difference in sizes.
      constexpr double other_structure = 1 << 20;
      auto [reason, distance] = finder.explain(given);
      return GuardMiss{static_cast<size_t>(other_structure * (1 + distance)), std::move(reason)};
    }
    const CallInputs& call = *found;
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
  DynamicSizes& history;
  std::set<std::string> dynamic;
  InputFinder finder;
  std::optional<RecompileReason> miss_before;
  bool is_reused = false;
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

  void call_compiler(CompileRequest& request) {
    const FullGraphPolicy policy{function, options.nested_compile};
    request.entry_->artifact = compiler(request, options.full_graph ? &policy : nullptr);
  }

  Artifact keep(std::shared_ptr<CompileEntry> entry, const CallInputs& call) {
    if (!entry->guards.cover_new_symbols()) {
      throw UsageError(fmt::format(
          "the compile of {} created the symbol {}, to which no call gives a value; pass it as a "
          "CallInput::size",
          function_label(function), entry->guards.unbound_symbol()->name));
    }
    if (!entry->is_reused) report_guards(*entry);
    dynamic.remember(call);
    entries.insert(entry->finder.find ? entries.begin() : entries.end(), entry);
    return artifact_of(std::move(entry));
  }

  // Calls the callback until an attempt ends without asking for a restart.
  std::shared_ptr<CompileEntry> make_entry(const CallInputs& call, CompileScope& scope) {
    const std::set<std::string> symbolic = dynamic.choose(call);
    for (;;) {
      auto entry = std::make_shared<CompileEntry>(context, call, dynamic, symbolic);
      if (scope.id().attempt == 0) report_inputs(*entry, call);
      try {
        const Phase phase("backend_compile");
        CompileRequest request(entry);
        call_compiler(request);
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
    const bool is_draft = static_cast<bool>(state_->entries[index]->finder.find);
    if (!is_draft && !state_->entries[index]->guards.hold(call)) continue;
    std::shared_ptr<CompileEntry> entry = state_->entries[index];
    const CallInputs* const inputs = entry->inputs_in(call);
    if (is_draft && (inputs == nullptr || !entry->guards.hold(*inputs))) continue;
    if (entry->failed_predicate(*inputs) != nullptr) continue;
    if (is_draft) {
      // Finding an entry's inputs takes long, even where it fails.
      const auto at = std::ranges::find(state_->entries, entry);
      if (at != state_->entries.end()) std::rotate(state_->entries.begin(), at, at + 1);
    }
    return artifact_of(std::move(entry));
  }
  return nullptr;
}

CompileCache::Artifact CompileCache::lookup_or_compile(const CallInputs& call) {
  if (Artifact found = lookup(call)) return found;
  require_real_inputs(call);
  if (!may_compile([&] { return explain_miss(call); })) return nullptr;
  return compile(call, explain_miss(call), nullptr);
}

CompileRequest CompileCache::draft(const CallInputs& call) {
  require_real_inputs(call);
  DynamicSizes& sizes = state_->dynamic;
  auto entry = std::make_shared<CompileEntry>(state_->context, call, sizes, sizes.choose(call));
  entry->miss_before = explain_miss(call);
  return CompileRequest(std::move(entry));
}

CompileCache::Artifact CompileCache::finish(CompileRequest& draft, const CallInputs& found,
                                            DraftCost cost) {
  CompileEntry& entry = *draft.entry_;
  if (cost == DraftCost::compile) {
    if (!may_compile([&] { return entry.miss_before; })) return nullptr;
    return compile(found, entry.miss_before, &draft);
  }
  if (entry.miss_before) {
    REFOLD_LOG(channels::recompiles, "traced {} again, and compiled nothing: {}",
               function_label(state_->function), to_string(*entry.miss_before));
    entry.id = entry.miss_before->entry;
  }
  entry.is_reused = true;
  state_->call_compiler(draft);
  return state_->keep(draft.entry_, found);
}

std::optional<RecompileReason> CompileCache::explain_miss(const CallInputs& call) {
  require_real_inputs(call);
  std::optional<GuardMiss> closest;
  for (const auto& entry : std::vector(state_->entries)) {
    std::optional<GuardMiss> miss = entry->explain(call);
    if (!miss) return std::nullopt;
    miss->first.entry = entry->id;
    // Of two that are as close, the later compile is named. Drafts are kept latest first.
    const bool wins_ties = !entry->finder.find;
    if (!closest || miss->distance < closest->distance + wins_ties) closest = std::move(miss);
  }
  return closest ? std::optional(closest->first) : std::nullopt;
}

size_t CompileCache::size() const { return state_->entries.size(); }

void CompileCache::clear() {
  state_->entries.clear();
  state_->warned_of_limit = false;
}

bool CompileCache::may_compile(const Explanation& why) {
  State& state = *state_;
  if (state.compiling) return false;
  const auto compiles = std::ranges::count(state.entries, false, &CompileEntry::is_reused);
  if (std::cmp_greater_equal(compiles, state.options.recompile_limit)) {
    if (!state.options.full_graph && std::exchange(state.warned_of_limit, true)) return false;
    const std::optional<RecompileReason> reason = why();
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

CompileCache::Artifact CompileCache::compile(const CallInputs& call,
                                             const std::optional<RecompileReason>& reason,
                                             CompileRequest* draft) {
  State& state = *state_;
  const FlagScope compiling(state.compiling);
  std::vector<StackFrame> callers;
  if (state.options.callers) trace_safely([&] { callers = state.options.callers(); });

  CompileScope scope(state.function, callers);
  return scope.run([&] {
    const DispatchMetrics counted(state.context);
    metrics::update({{"cache_size", std::ssize(state.entries)},
                     {"graph_input_count", std::ssize(call.inputs)}});
    if (reason) report_reason(state.function, *reason);
    if (draft == nullptr) return state.keep(state.make_entry(call, scope), call);
    draft->entry_->id = scope.id();
    report_inputs(*draft->entry_, call);
    {
      const Phase phase("backend_compile");
      state.call_compiler(*draft);
    }
    return state.keep(draft->entry_, call);
  });
}

}  // namespace detail

FakeMode& CompileRequest::mode() const { return entry_->mode; }

std::span<const Argument> CompileRequest::inputs() const { return entry_->guards.fake_inputs(); }

const CompileId& CompileRequest::id() const { return entry_->id; }

void CompileRequest::guard(std::string name, GuardPredicate holds) {
  guard(std::move(name), std::move(holds), nullptr);
}

void CompileRequest::guard(std::string name, GuardPredicate holds, GuardExplainer explain) {
  if (!holds) throw UsageError(fmt::format("guard '{}' has no predicate", printable(name)));
  entry_->predicates.push_back({std::move(name), std::move(holds), std::move(explain)});
}

Argument CompileRequest::add_input(const CallInput& input) {
  const CallInputs alone{.inputs = {&input, 1}};
  detail::require_real_inputs(alone);
  entry_->history.choose_more(alone, entry_->dynamic);
  return entry_->guards.add_found_input(input, entry_->dynamic);
}

void CompileRequest::find_inputs_with(InputFinder finder) {
  if (!finder.find || !finder.explain) throw UsageError("an input finder needs both functions");
  entry_->finder = std::move(finder);
}

bool CompileRequest::varies(const std::string& name, int64_t bits) {
  return entry_->history.has_changed(name, bits) || entry_->dynamic.contains(printable(name));
}

bool CompileRequest::make_dynamic(const std::string& name) {
  return entry_->history.learn(printable(name));
}

const std::optional<RecompileReason>& CompileRequest::miss() const { return entry_->miss_before; }

void CompileRequest::restart(std::string reason) const {
  throw detail::RestartRequest{entry_.get(), std::move(reason)};
}

}  // namespace refold
