// The inside of a `FakeMode`: the route that a call takes through the cache, the rules and bodies.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "dispatch/cache_state.h"
#include "dispatch/mode_tag.h"
#include "refold/cache/fake_mode.h"

namespace refold::detail {

/// Why a call cannot be cached. For a higher-order call, it names the inner call at fault.
struct Verdict {
  BypassReason reason;
  OpId inner_op = nullptr;
  std::string inner_source;
  std::string body;
};

/// What the calls within one higher-order call have done so far.
struct BodyLog {
  /// The higher-order call's own arguments.
  std::span<const Argument> arguments;
  /// The identifier of the body that is running.
  std::string_view body;
  BodyEffects effects;
  std::vector<StorageId> written;
  /// The first inner bypass that the outer call must share.
  std::optional<Verdict> verdict;
  /// The first use of a constant, which matters only if a constant crosses the boundary.
  std::optional<Verdict> constant_use;
};

class Dispatcher {
 public:
  explicit Dispatcher(FakeMode& mode);
  ~Dispatcher();

  /// See the members of `FakeMode` with these names.
  const CallResult& call(OpId op, std::span<const Argument> arguments);
  const CallResult& assume(OpId op, std::span<const Argument> arguments,
                           std::span<const Argument> recorded, BypassReason reason);
  const CallResult& note_observed(const Operator& op, const CallResult& seen);

  const Settings& settings() const { return settings_; }
  SettingsId settings_id() const { return settings_id_; }
  void set_settings(SettingsId id) {
    if (id == settings_id_) return;
    settings_ = mode_.context().settings(id);
    settings_id_ = id;
  }

  StorageId new_storage() const { return storages_.fresh(); }
  ConstantStore& constants() { return constants_; }

 private:
  // The buffers of one call. Each depth of nested bodies has its own.
  struct Scratch {
    DispatchKey key;
    Outcome outcome;
    Recipe recipe;
    std::vector<Argument> arguments;
  };
  enum class BypassStage : uint8_t { key, result, remembered };

  [[gnu::always_inline]] EntryTable& table_for(const KeyView& key) {
    return key.is_local ? local_table_ : cache_.shared();
  }
  void drop_stale_entries();
  const CallResult& replay_one_tensor(Entry& entry, const KeyView& key);
  void replay(Entry& entry, const KeyView& key);

  const CallResult& dispatch(OpId op, std::span<const Argument> arguments);
  void call_uncached(const Operator& op, std::span<const Argument> arguments, Scratch& scratch);
  void call_keyed(const Operator& op, std::span<const Argument> arguments, Scratch& scratch);
  void crosscheck(const Operator& op, const Recipe& stored, size_t guards_before,
                  const std::optional<Verdict>& verdict, Scratch& scratch);
  std::optional<Verdict> compute(const Operator& op, std::span<const Argument> arguments,
                                 Outcome& outcome);
  std::optional<Verdict> run_bodies(const Operator& op, std::span<const Argument> arguments,
                                    Outcome& outcome);
  void assume_outcome(const Operator& op, std::span<const Argument> arguments,
                      std::span<const Argument> recorded, Outcome& outcome);

  bool check_ownership(const Operator& op, std::span<const Argument> arguments) const;
  void note_bypass(const Operator& op, const Verdict& verdict, BypassStage stage);
  void note_in_body(const Operator& op, const Verdict& verdict);
  void log_call(const Operator& op, std::span<const Argument> arguments) const;
  void set_result(std::span<const Argument> values, std::span<const StorageId> written,
                  Effects effects, bool changed_metadata) {
    result_.values.view(values);
    result_.written.view(written);
    result_.effects = effects;
    result_.changed_metadata = changed_metadata;
  }
  void publish(const Outcome& outcome);
  const CallResult& publish_bypass(const Operator& op, const Outcome& outcome, BypassReason reason);
  void add_result_to_body_log();
  Scratch& current_scratch();

  FakeMode& mode_;
  CacheState& cache_;
  ModeTag tag_;
  StorageSource storages_;
  ConstantStore constants_;
  Settings settings_;
  SettingsId settings_id_{};

  // Entries that rely on this mode's symbols and guards, as they stood in `local_epoch_`.
  EntryTable local_table_;
  uint64_t local_epoch_ = 0;

  Scratch outermost_;
  std::deque<Scratch> nested_;
  size_t depth_ = 0;
  BodyLog* body_log_ = nullptr;
  // Above zero while a hit is recomputed, when the calls in its bodies must not use the cache.
  int rechecking_ = 0;

  // `result_` views the start of these two, which only grow.
  std::vector<Argument> values_;
  std::vector<StorageId> written_;
  CallResult result_;
  // The result of the usual hit, of which only the value changes.
  Argument one_value_;
  CallResult one_result_{{&one_value_, 1}};
};

}  // namespace refold::detail
