// The source line and module of a node, from the metadata that PyTorch gives it.
#pragma once

#include "pt2/json.h"
#include "refold/graph/program.h"

namespace refold::pt2 {

/// Null if the metadata says nothing of either.
const Location* read_location(JsonObject metadata, Program& program);

}  // namespace refold::pt2
