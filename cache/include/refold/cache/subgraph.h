// What the dispatch cache knows of a body that a higher-order operator calls.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "refold/core/operator.h"
#include "refold/core/settings.h"

namespace refold {

class FakeMode;

/// Calls of a body are cached under its id, so what `run` does must never change.
class Subgraph {
 public:
  Subgraph();
  virtual ~Subgraph() = default;
  Subgraph(const Subgraph&) = delete;
  Subgraph& operator=(const Subgraph&) = delete;

  /// No other body in the process has or will have this id.
  uint64_t id() const { return id_; }

  /// A label for diagnostics.
  virtual std::string_view identifier() const = 0;

  /// Makes the body's calls on `mode`, which notes their effects, and returns its results.
  virtual std::vector<Argument> run(FakeMode& mode, std::span<const Argument> inputs) const = 0;

 private:
  uint64_t id_;
};

namespace detail {
/// The settings that the bodies of a higher-order call run under, given the arguments before them.
Settings settings_in_body(const Operator& op, std::span<const Argument> leading, Settings outer);

/// Adds the effects of a body's calls up to those of one call of the body.
class BodyEffects {
 public:
  void add(Effects effects) {
    if (has(effects, Effects::opens_scope)) ++open_scopes_;
    if (has(effects, Effects::closes_scope) && --open_scopes_ < 0) effects_ |= Effects::unknown;
    for (const Effects lasting : {Effects::random, Effects::ordered, Effects::unknown}) {
      if (has(effects, lasting)) effects_ |= lasting;
    }
  }
  /// A scope that the body holds whole is no effect of its call, and half of one may do anything.
  Effects total() const { return open_scopes_ == 0 ? effects_ : effects_ | Effects::unknown; }

 private:
  Effects effects_ = Effects::none;
  int open_scopes_ = 0;
};
}  // namespace detail

}  // namespace refold
