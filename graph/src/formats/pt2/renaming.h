// What the names in a file's JSON stand for in a program that has been rewritten.
#pragma once

#include <map>

#include "formats/pt2/source.h"

namespace refold::pt2 {

using Renaming = std::map<std::string_view, Operand>;

/// For the values that `source` names. `node`, which is in `graph`, is what it has become.
Renaming renaming_for(const Program& program, const Graph& graph, const Node& node,
                      const SourceNode& source);

/// Likewise by parameter, for each constant that has been lifted.
Renaming replaced_constants(const Program& program, const Graph& graph, const Node& node,
                            const SourceNode& source);

/// The signature names the outputs of the `original` graph, and inlining may have made one of them
/// another value.
Renaming renamed_outputs(JsonObject original, const Graph& root);

}  // namespace refold::pt2
