// The owner of everything that is interned.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "refold/core/operator.h"
#include "refold/core/settings.h"

namespace refold {

/// An `Argument` interned in a `Context`. Ids are equal when type and bits are. None is id 0.
enum class ConstantId : uint32_t {};

namespace detail {
class ExprTable;

/// State that a later layer keeps on a `Context`: the dispatch cache.
struct ContextExtension {
  virtual ~ContextExtension() = default;
};
}  // namespace detail

/// A context and all that is made from it belong to one thread at a time. Interned values stay
/// where they are until it is destroyed, which is the way to release them.
class Context {
 public:
  Context();
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  /// Copies the sizes and drops their origins. Throws `ShapeError` for a negative size or stride or
  /// an element count that overflows, and `LimitError` past `max_rank`.
  MetaId intern(const TensorMeta& meta);
  const TensorMeta& meta(MetaId id) const { return *metas_[static_cast<uint32_t>(id) >> 1]; }

  /// Copies lists and text. The value must hold no tensor and no subgraph; origins are dropped.
  ConstantId intern(const Argument& constant);
  /// The reference lasts until the next `intern`; what the argument points to lasts as the context
  /// does.
  const Argument& constant(ConstantId id) const { return constants_[static_cast<uint32_t>(id)]; }

  SettingsId intern(const Settings& settings);
  Settings settings(SettingsId id) const;

  /// An operator for a name that is not registered: it has no rule, and `Effects::unknown`. Its
  /// parameters are `argument_names` (empty for one given by position), so that calls which name
  /// different arguments have different operators. With `is_pure` it is another operator, of which
  /// the caller makes the promise of `declare_pure` for its own program alone.
  OpId unknown_operator(std::string_view name, std::span<const std::string_view> argument_names,
                        bool is_pure = false);
  /// Promises, for every program of this context, that the unknown operator of that name has no
  /// effects and returns fresh tensors. It may come before or after `unknown_operator`, and does
  /// nothing to a registered operator.
  void declare_pure(std::string_view name);

  /// The bytes held by the intern tables.
  size_t interned_bytes() const;

  /// Internal.
  detail::ExprTable& expressions() const { return *expressions_; }
  std::unique_ptr<detail::ContextExtension>& extension() { return extension_; }

  static constexpr size_t max_rank = 256;

 private:
  struct Tables;
  std::unique_ptr<Tables> tables_;
  std::unique_ptr<detail::ExprTable> expressions_;
  std::vector<const TensorMeta*> metas_;
  std::vector<Argument> constants_;
  std::unique_ptr<detail::ContextExtension> extension_;
};

}  // namespace refold
