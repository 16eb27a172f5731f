// Which values an operator such as `t_` changes.
#pragma once

#include <span>
#include <vector>

#include "refold/graph/graph.h"

namespace refold::detail {

/// The earlier values that are the very tensor which `node` takes first, and not views of it. When
/// the node changes that tensor's metadata, it changes under each of these names. `values` holds
/// what each value is just before the node.
std::vector<ValueId> names_of_first_argument(const Graph& graph, std::span<const Argument> values,
                                             const Node& node);

}  // namespace refold::detail
