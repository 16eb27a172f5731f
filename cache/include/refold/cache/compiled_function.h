// The compile cache: a function is compiled once, and again only when its guards fail.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "refold/cache/call_inputs.h"
#include "refold/cache/fake_mode.h"
#include "refold/cache/profile.h"
#include "refold/logging/compile_scope.h"

namespace refold {

/// What happens to a call that would compile while a full-graph artifact runs on its thread.
enum class NestedCompile : uint8_t {
  error,  ///< A `UsageError` that names both functions.
  skip,   ///< The function runs uncompiled.
};

/// The policy of one `CompiledFunction`.
struct CompileOptions {
  /// The most entries. Past it, a call that fits none runs uncompiled, with one warning.
  size_t recompile_limit = 8;
  /// The artifact is the whole function: the recompile limit is a `LimitError`, and while the
  /// artifact runs, other compiles are subject to `nested_compile`.
  bool full_graph = false;
  NestedCompile nested_compile = NestedCompile::error;

  /// Whether a size that changed, or that the profile lists, is symbolic in the next compile.
  bool automatic_dynamic = true;
  /// Sizes that are symbolic from the first compile, such as `x.size(0)`.
  std::set<std::string> dynamic_sizes{};

  /// Turns profiles on. The default is `REFOLD_JOB_ID`; an empty id turns them off.
  std::optional<std::string> job_id{};
  /// The function's key in the profile. The default is `<file>:<name>`.
  std::string profile_key{};
  /// The default is `directory_profile_store()`.
  std::shared_ptr<ProfileStore> profile_store{};

  /// Gives the frames that led to the call, outermost first. Called only to trace a compile.
  std::function<std::vector<StackFrame>()> callers{};
};

/// A front end's own guard. It is asked only about a call that has passed all the others.
using GuardPredicate = std::function<bool(const CallInputs&)>;
/// Says what differs, for a call of which its predicate is false. `entry` is filled in for it.
using GuardExplainer = std::function<RecompileReason(const CallInputs&)>;

/// For a front end that finds a call's inputs by tracing it, so that each entry has its own.
struct InputFinder {
  /// The entry's inputs in this call, or null if it does not fit. They must last until the next
  /// one.
  std::function<const CallInputs*(const CallInputs&)> find;
  /// For a call of which `find` gives null: what differs, and how far off it is, from 0 to 1.
  std::function<std::pair<RecompileReason, double>(const CallInputs&)> explain;
};

/// What finishing a draft takes.
enum class DraftCost : uint8_t {
  compile,  ///< It has a compile id and a record, and counts towards the recompile limit.
  reuse,    ///< The callback only hands back code that was compiled before.
};

namespace detail {
struct CompileEntry;
class CompileCache;
}  // namespace detail

/// What a compile callback works from, during one attempt.
class CompileRequest {
 public:
  /// A fresh mode with the call's settings, which lives as long as the artifact. Each shape guard
  /// that is made in it, even after the compile, becomes a guard of the artifact. Do not create a
  /// symbol with a hint in it, as no call could give it a value; pass a `CallInput::size`.
  FakeMode& mode() const;
  /// The call's inputs in that mode, aliased as the real ones are, with dynamic sizes as symbols.
  std::span<const Argument> inputs() const;
  /// The id of this attempt. Keep it for `CompileScope::backward`.
  const CompileId& id() const;

  /// The artifact is used only for calls of which `holds` is true.
  void guard(std::string name, GuardPredicate holds);
  /// The same, for what decides which inputs there are, such as a model's structure. To explain a
  /// miss, `holds` is asked first and about any call, and `explain` gives the reason.
  void guard(std::string name, GuardPredicate holds, GuardExplainer explain);
  /// Abandons this attempt with all its guards, and calls the callback again. It throws something
  /// that is not a `std::exception`, which the callback must let pass.
  [[noreturn]] void restart(std::string reason) const;

  // For a draft: see `CompiledFunction::draft`.
  /// Adds an input, and returns it as `inputs` would. Equal dynamic sizes of inputs whose names
  /// differ only in their digits, as those of a model's layers do, are one symbol.
  Argument add_input(const CallInput& input);
  void find_inputs_with(InputFinder finder);
  /// Whether the number of this name has had another value, or has been marked.
  bool varies(const std::string& name, int64_t bits);
  /// Makes a number, or a size such as `x.size(0)`, dynamic in later drafts. False if that changes
  /// nothing.
  bool make_dynamic(const std::string& name);
  /// Why no entry fitted the call. Empty if there was none.
  const std::optional<RecompileReason>& miss() const;

 private:
  friend class detail::CompileCache;
  explicit CompileRequest(std::shared_ptr<detail::CompileEntry> entry) : entry_(std::move(entry)) {}

  std::shared_ptr<detail::CompileEntry> entry_;
};

namespace detail {

struct FullGraphPolicy {
  Function function;
  NestedCompile nested_compile;
};

/// Marks this thread as running a full-graph artifact.
class FullGraphScope {
 public:
  explicit FullGraphScope(const FullGraphPolicy& policy);
  ~FullGraphScope();
  FullGraphScope(const FullGraphScope&) = delete;
  FullGraphScope& operator=(const FullGraphScope&) = delete;

 private:
  const FullGraphPolicy* outer_;
};

/// `CompiledFunction` without the artifact's type.
class CompileCache {
 public:
  using Artifact = std::shared_ptr<const void>;
  /// The policy is null unless the artifact is a full graph.
  using Compiler = std::function<Artifact(CompileRequest&, const FullGraphPolicy*)>;

  CompileCache(Context& context, Function function, Compiler compile, CompileOptions options);
  CompileCache(CompileCache&&) noexcept;
  CompileCache& operator=(CompileCache&&) noexcept;
  ~CompileCache();

  Artifact lookup(const CallInputs& call);
  /// Null if the function is to run uncompiled.
  Artifact lookup_or_compile(const CallInputs& call);
  std::optional<RecompileReason> explain_miss(const CallInputs& call);
  CompileRequest draft(const CallInputs& call);
  Artifact finish(CompileRequest& draft, const CallInputs& found, DraftCost cost);
  size_t size() const;
  void clear();

 private:
  using Explanation = std::function<std::optional<RecompileReason>()>;
  bool may_compile(const Explanation& why);
  Artifact compile(const CallInputs& call, const std::optional<RecompileReason>& reason,
                   CompileRequest* draft);

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace detail

template <class Signature>
class CompiledFunction;

/// A function wrapped with a compile callback. Like its `Context`, which must outlive it, it
/// belongs to one thread at a time. Wrappers of one `Function` share its compile ids and no more.
template <class Result, class... Args>
class CompiledFunction<Result(Args...)> {
 public:
  /// Something that runs the function.
  using Artifact = std::function<Result(Args...)>;
  /// Makes an artifact. If it throws, the caller gets the exception and no entry is left.
  using Compiler = std::function<Artifact(CompileRequest&)>;

  /// `uncompiled` runs past the recompile limit, for a nested compile that is skipped, and for a
  /// call that the function's own compile makes. If it is empty, those are a `UsageError`.
  CompiledFunction(Context& context, Function function, Artifact uncompiled, Compiler compile,
                   CompileOptions options = {})
      : uncompiled_(std::move(uncompiled)),
        cache_(context, std::move(function), without_type(std::move(compile)), std::move(options)) {
  }

  /// Runs the artifact whose guards hold for `inputs`, compiling one first if there is none.
  Result call(const CallInputs& inputs, Args... arguments) {
    const detail::CompileCache::Artifact found = cache_.lookup_or_compile(inputs);
    const Artifact& run = found ? *static_cast<const Artifact*>(found.get()) : uncompiled_;
    if (!run) throw UsageError("a function must run uncompiled, but has no uncompiled form");
    return run(std::forward<Args>(arguments)...);
  }

  /// The oldest artifact whose guards hold, or null; of drafts, the one that was used last comes
  /// first. It compiles nothing and allocates nothing.
  std::shared_ptr<const Artifact> lookup(const CallInputs& inputs) {
    return std::static_pointer_cast<const Artifact>(cache_.lookup(inputs));
  }

  /// The artifact that `call` would run, or null for the uncompiled form. Threads can hold a lock
  /// for this, and run the artifact outside it.
  std::shared_ptr<const Artifact> lookup_or_compile(const CallInputs& inputs) {
    return std::static_pointer_cast<const Artifact>(cache_.lookup_or_compile(inputs));
  }

  /// Why `lookup` finds nothing. Empty if it finds something, or if there are no entries.
  std::optional<RecompileReason> explain_miss(const CallInputs& inputs) {
    return cache_.explain_miss(inputs);
  }

  /// Starts an entry for a call that `lookup` has missed. The front end traces the call, adds each
  /// input when it meets it, and may drop the draft at any time. It must not outlive this object.
  CompileRequest draft(const CallInputs& call) { return cache_.draft(call); }

  /// Calls the compile callback on the draft, whose inputs are `found`. Null is as for
  /// `lookup_or_compile`.
  std::shared_ptr<const Artifact> finish(CompileRequest& draft, const CallInputs& found,
                                         DraftCost cost) {
    return std::static_pointer_cast<const Artifact>(cache_.finish(draft, found, cost));
  }

  /// The number of entries.
  size_t size() const { return cache_.size(); }
  /// Drops every entry. What has become dynamic stays so, and a running artifact may finish.
  void clear() { cache_.clear(); }

 private:
  static detail::CompileCache::Compiler without_type(Compiler compile) {
    if (!compile) throw UsageError("a compiled function needs a compile callback");
    return [compile = std::move(compile)](CompileRequest& request,
                                          const detail::FullGraphPolicy* policy) {
      Artifact artifact = compile(request);
      if (!artifact) throw UsageError("the compile callback returned an empty artifact");
      if (policy == nullptr) return std::make_shared<const Artifact>(std::move(artifact));
      // The policy goes with the artifact, so that it also holds for one that `lookup` gave.
      return std::make_shared<const Artifact>(
          [inner = std::move(artifact), policy = *policy](Args... arguments) -> Result {
            const detail::FullGraphScope running(policy);
            return inner(std::forward<Args>(arguments)...);
          });
    };
  }

  Artifact uncompiled_;
  detail::CompileCache cache_;
};

}  // namespace refold
