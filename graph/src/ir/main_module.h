// Labelling a run of nodes by module.
#pragma once

#include "refold/graph/graph.h"

namespace refold::detail {

/// The deepest module that holds most of the nodes from `begin` up to `end`; it may be empty.
std::string_view main_module(const Graph& graph, uint32_t begin, uint32_t end);

}  // namespace refold::detail
