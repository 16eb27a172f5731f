// What the graphs of a higher-order node are entered with.
#pragma once

#include "refold/graph/graph_writer.h"

namespace refold::detail {

std::vector<Argument> inner_inputs(const Context& context, const KnownGraph& known, NodeId id);
SettingsId inner_settings(Context& context, const KnownGraph& known, NodeId id);

/// Whether propagation reached the node's graphs. A call that failed inside its body counts.
bool has_known_inner_inputs(const KnownGraph& known, NodeId id);

}  // namespace refold::detail
