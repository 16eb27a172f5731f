// Joins the examples of one graph to what rules work out for it.
//
// There is one record of aliasing, the storage ids in the graph's facts. Each example's storage is
// mapped to one of those when it is first met, so two values alias if a rule or the examples say
// so.
#pragma once

#include <tsl/robin_map.h>

#include "refold/graph/observation.h"
#include "refold/graph/propagate.h"

namespace refold::detail {

/// Each result lasts until the next call.
class Examples {
 public:
  /// `facts` has the graph's inputs, and gains each node's results before the next is asked about.
  Examples(FakeMode& mode, const Graph& graph, const GraphFacts& facts);

  /// Whether a rule's results are those that PyTorch gave. They are not under an ambient setting
  /// that the source could not tell of, such as an autocast around the whole trace.
  bool agree_with(const Node& node, const CallResult& by_rule) const;
  /// A rule's results, with the aliasing that only the examples show.
  const CallResult& with_aliasing(const Node& node, const CallResult& by_rule);
  const CallResult& as_observed(const Node& node);

 private:
  bool have_one_layout(const TensorMeta& a, const TensorMeta& b) const;
  bool takes_storage(const Node& node, StorageId storage) const;
  bool takes_gradient(const Node& node) const;

  FakeMode& mode_;
  const Graph& graph_;
  const GraphFacts& facts_;
  tsl::robin_map<StorageId, StorageId> storages_;
  std::vector<Argument> values_;
  std::vector<StorageId> written_;
  CallResult result_;
};

}  // namespace refold::detail
