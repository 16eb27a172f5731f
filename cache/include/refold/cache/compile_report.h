// What a compile reports that `logging` cannot know: its input tensors and its dispatch counts.
// A `CompiledFunction` reports both. Other code uses them inside a `CompileScope` of its own.
#pragma once

#include <span>
#include <string_view>

#include "refold/cache/dispatch_cache.h"
#include "refold/core/shape_env.h"

namespace refold {

/// An input of a compile, under the name that the user's program has for it.
struct NamedTensor {
  std::string_view name;
  FakeTensor tensor;
};

/// Describes each storage, tensor and name once in the trace, if there is one.
void trace_inputs(ShapeEnv& shapes, std::span<const NamedTensor> inputs);

/// When it ends, adds what the dispatch cache did during its life to the metrics
/// `dispatch_cache_hits`, `dispatch_cache_misses` and `dispatch_cache_bypasses`.
class DispatchMetrics {
 public:
  /// The context must outlive it.
  explicit DispatchMetrics(Context& context);
  ~DispatchMetrics();
  DispatchMetrics(const DispatchMetrics&) = delete;
  DispatchMetrics& operator=(const DispatchMetrics&) = delete;

 private:
  DispatchCache cache_;
  CallCounts at_start_;
};

}  // namespace refold
