// Replacing repeated regions with calls of one body, and the inverse. See docs/folding.md.
#pragma once

#include "refold/graph/analysis.h"
#include "refold/graph/propagate.h"

namespace refold {

/// A folded program, and how it came about.
struct Folded {
  Program program;
  Analysis analysis;
};

/// Merges equal marked bodies and folds the repeats that are safe to fold. The result is
/// deterministic, and folding it again changes nothing. `program` stays as it was.
///
/// A body has the labels and tags of its first copy. Values that stay in the caller keep theirs,
/// and so do those that become a call's results. A new call node has `no_tag`.
Folded fold(const Program& program, const FoldOptions& options = {});

/// The same, for a caller that has `propagate(program)` already.
Folded fold(const Program& program, const GraphFacts& facts, const FoldOptions& options = {});

/// Replaces every `invoke_subgraph` call with its body's nodes, inside other bodies too. The nodes
/// keep their tags, and get new names where theirs are taken. Throws `LimitError` if the result
/// would be too large for a graph.
Program inline_calls(const Program& program);

}  // namespace refold
