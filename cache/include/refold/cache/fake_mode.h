// Calling operators on tensors that have no data.
#pragma once

#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "refold/cache/dispatch_cache.h"
#include "refold/cache/kept_span.h"
#include "refold/cache/subgraph.h"
#include "refold/core/context.h"
#include "refold/core/location.h"
#include "refold/core/shape_env.h"

namespace refold {

namespace detail {
class Dispatcher;
}  // namespace detail

/// What a call returned and did. A mode hands out a reference to its own, which its next call
/// overwrites. A copy owns its lists, and keeps them.
struct CallResult {
  /// Tensors and scalars, with returned lists flattened. A view has its argument's storage.
  detail::KeptSpan<Argument> values{};
  /// The storages of the arguments that were written.
  detail::KeptSpan<StorageId> written{};
  Effects effects = Effects::none;
  /// An argument's own metadata changed, as in `t_`: it is now that of the result with its storage.
  bool changed_metadata = false;

  /// The result at `index`. Throws `UsageError` if there is no tensor there.
  FakeTensor tensor(size_t index = 0) const {
    if (index >= values.size() || !values[index].is_tensor()) throw_not_a_tensor(index);
    return values[index].tensor();
  }

 private:
  [[noreturn]] static void throw_not_a_tensor(size_t index);
};

/// One compile's tensors, symbols and ambient settings. Its `Context` must outlive it.
class FakeMode {
 public:
  explicit FakeMode(Context& context);
  ~FakeMode();
  FakeMode(const FakeMode&) = delete;
  FakeMode& operator=(const FakeMode&) = delete;

  Context& context() const { return shapes_.context(); }
  ShapeEnv& shapes() { return shapes_; }
  const ShapeEnv& shapes() const { return shapes_; }
  /// The cache that this mode shares with the others of its `Context`.
  DispatchCache cache() const { return DispatchCache(context()); }

  /// A tensor with a storage of its own.
  FakeTensor tensor(const TensorMeta& meta);
  FakeTensor tensor(MetaId meta);
  /// A contiguous tensor on the default device.
  FakeTensor tensor(std::span<const SymInt> sizes, DType dtype, bool requires_grad = false);
  FakeTensor tensor(std::initializer_list<SymInt> sizes, DType dtype, bool requires_grad = false) {
    return tensor(std::span(sizes.begin(), sizes.size()), dtype, requires_grad);
  }
  /// A contiguous tensor with these scalars as its contents. They are tracked if they are few.
  FakeTensor constant(std::span<const SymInt> sizes, DType dtype,
                      std::span<const Argument> contents);

  /// The metadata, with replaced symbols substituted.
  const TensorMeta& meta(FakeTensor tensor) {
    return context().meta(shapes_.canonical(tensor.meta));
  }

  /// Works out the results of `op`. Trailing arguments that have defaults may be left out.
  /// Throws `ShapeError` or `NoRuleError`, and then changes nothing.
  const CallResult& call(OpId op, std::span<const Argument> arguments);
  const CallResult& call(OpId op, std::initializer_list<Argument> arguments) {
    return call(op, std::span(arguments.begin(), arguments.size()));
  }
  /// Looks the operator up and resolves keywords on each call, so it is slower.
  const CallResult& call(std::string_view op, std::initializer_list<Argument> positional,
                         std::initializer_list<Keyword> keywords = {});

  /// Stands in for a rule with results that were recorded elsewhere, and counts a bypass. Aliasing
  /// and writes come from the schema, and sizes that depend on data become fresh symbols.
  const CallResult& assume(OpId op, std::span<const Argument> arguments,
                           std::span<const Argument> recorded,
                           BypassReason reason = BypassReason::no_rule);

  /// Internal. Notes a call that the front end has watched running elsewhere, and counts a bypass.
  const CallResult& note_observed(OpId op, const CallResult& seen);

  const Settings& settings() const;
  SettingsId settings_id() const;
  void set_settings(const Settings& settings) { set_settings(context().intern(settings)); }
  void set_settings(SettingsId settings);

  /// What diagnostics attribute calls to. Set it with a `LocationScope`.
  const Location& location() const { return *location_; }

  /// Internal. Expires when the mode is destroyed.
  std::weak_ptr<const void> lifetime() const { return lifetime_; }

 private:
  friend class LocationScope;

  ShapeEnv shapes_;
  const Location* location_;
  std::unique_ptr<detail::Dispatcher> dispatcher_;
  std::shared_ptr<const void> lifetime_;
};

/// Sets a mode's settings until the end of the scope.
class SettingsScope {
 public:
  [[nodiscard]] SettingsScope(FakeMode& mode, SettingsId settings)
      : mode_(mode), outer_(mode.settings_id()) {
    mode.set_settings(settings);
  }
  [[nodiscard]] SettingsScope(FakeMode& mode, const Settings& settings)
      : SettingsScope(mode, mode.context().intern(settings)) {}
  ~SettingsScope() { mode_.set_settings(outer_); }
  SettingsScope(const SettingsScope&) = delete;
  SettingsScope& operator=(const SettingsScope&) = delete;

 private:
  FakeMode& mode_;
  SettingsId outer_;
};

/// Labels a mode's calls until the end of the scope. It copies the text.
///
///     LocationScope line(mode, {.source = "model.py:41"});
class LocationScope {
 public:
  /// A field that is empty keeps the value of the enclosing scope.
  [[nodiscard]] LocationScope(FakeMode& mode, const Location& location);
  ~LocationScope() { mode_.location_ = outer_; }
  LocationScope(const LocationScope&) = delete;
  LocationScope& operator=(const LocationScope&) = delete;

  /// Moves on to `location`, which is not copied and must last. Null goes back to the scope's own.
  void point_to(const Location* location) { mode_.location_ = location ? location : &own_; }

 private:
  FakeMode& mode_;
  const Location* outer_;
  // What the fields of `own_` that were given point to.
  std::string text_;
  Location own_;
};

}  // namespace refold
