// The source line and module of a node, from the metadata that PyTorch gives it.
#pragma once

#include "formats/pt2/json.h"
#include "refold/graph/program.h"

namespace refold::pt2 {

/// Where refold's own calls keep their module, in the metadata's `custom` object.
inline constexpr const char* call_module_key = "refold_module";

/// Null if the metadata says nothing of either.
const Location* read_location(JsonObject metadata, Program& program);

}  // namespace refold::pt2
