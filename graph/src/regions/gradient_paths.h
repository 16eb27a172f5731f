// Where gradients would flow if every floating input needed one.
#pragma once

#include <span>
#include <vector>

#include "refold/core/context.h"
#include "refold/graph/graph_writer.h"

namespace refold::detail {

/// A stored program may be trained later, whatever needed a gradient when it was made. Unlike
/// `Gradients`, this takes a value for unreached unless it finds a path.
class GradientPaths {
 public:
  /// `settings` are those of the graph's entry. No gradient comes to the `unreached_outputs`.
  GradientPaths(const Context& context, const KnownGraph& known, SettingsId settings,
                std::span<const uint32_t> unreached_outputs);

  /// It would need a gradient, and get none.
  bool is_dead_end(ValueId value) const { return carries_[index(value)] && !is_reached(value); }
  bool is_reached(ValueId value) const { return reached_[index(value)]; }

 private:
  bool stops_gradients(NodeId id) const;
  void trace_forward();
  void trace_back(std::span<const uint32_t> unreached_outputs);

  const Context& context_;
  KnownGraph known_;
  bool is_grad_enabled_;
  // By value.
  std::vector<bool> carries_;
  std::vector<bool> reached_;
};

}  // namespace refold::detail
