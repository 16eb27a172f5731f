// What folding shares, what it does not and why, as plain data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "refold/graph/mismatch.h"
#include "refold/graph/program.h"

namespace refold {

/// How to look for regions.
struct FoldOptions {
  /// Merge the `invoke_subgraph` bodies that exist, and look for no new regions.
  bool marked_only = false;
  /// The smallest region that is worth a call. Zero is a `UsageError`.
  uint32_t min_nodes = 4;
  /// How deep new calls may nest, counting the marked ones around and inside them. With 1, no new
  /// body holds or is held by another. Zero is a `UsageError`.
  uint32_t max_depth = 3;
  /// Called now and then with the name of a step and how much of it is done, from 0 to 1. An
  /// exception from it cancels the work.
  std::function<void(std::string_view step, double done)> progress{};
  /// For a builder: why the node with this tag has unknown effects, to follow its operator's name
  /// in a `Refusal`, such as `is not a function of PyTorch`.
  std::function<std::string(Tag node)> why_unknown{};
  /// Make an operand of a number that differs between copies; see docs/folding.md. `inline_calls`
  /// does not undo this. A builder ignores it.
  bool lift_numbers = false;
};

/// One `invoke_subgraph` node of the folded program.
struct BodyCall {
  /// The index in `Analysis::bodies` of the body that holds the call; empty for the root.
  std::optional<size_t> parent;
  /// Where the call's nodes start, were every call in the parent inlined. For the root of a program
  /// that had no bodies, that is the position in the original.
  uint64_t first_node = 0;
  /// The module that holds the call's nodes, and the source line of the first. Either may be empty.
  std::string module, source;
};

/// One distinct `invoke_subgraph` body of the folded program.
struct Body {
  /// Its name in the folded program, such as `subgraph_0`.
  std::string id;
  /// Its share of `Analysis::nodes_left`; a call that it makes counts as one.
  uint64_t nodes = 0;
  /// The nodes that each of its calls stands for, with nested calls inlined.
  uint64_t nodes_inlined = 0;
  uint32_t operands = 0;
  uint32_t results = 0;
  /// 1 if only the root calls it, and otherwise one more than its deepest caller.
  uint32_t depth = 1;
  /// True if the program came with it, and false if it was found.
  bool marked = false;
  /// In order. A call inside another body is listed once, however often that body is called.
  std::vector<BodyCall> calls;
};

/// A stretch of the root, in the positions of `BodyCall::first_node`: one call, or a run of nodes
/// that are not shared.
struct Segment {
  uint64_t first_node = 0;
  uint64_t node_count = 0;
  /// An index in `Analysis::bodies`; empty for nodes that are not shared.
  std::optional<size_t> body;
  /// The module that holds the nodes, which may be empty, and the name of the first one.
  std::string module, first_name;
};

/// One of a list of repeated modules, in the positions of `BodyCall::first_node`.
struct Layer {
  uint64_t first_node = 0;
  uint64_t node_count = 0;
  std::string module;
};

/// The answer. It owns its text, and outlives the program.
struct Analysis {
  /// The nodes to compile before and after: those of the root, of each distinct `invoke_subgraph`
  /// body once, and of other bodies, such as a `cond`'s, wherever they are used.
  uint64_t nodes = 0;
  uint64_t nodes_left = 0;
  /// The nodes there would be with every call inlined; the segments add up to it.
  uint64_t nodes_inlined = 0;
  /// In the order of their first calls, each before those that only it calls.
  std::vector<Body> bodies;
  /// The whole root in order, without gaps.
  std::vector<Segment> segments;
  /// Each costliest first.
  std::vector<NearMiss> mismatches;
  std::vector<Refusal> refusals;
  /// The operators without a rule that are in shared bodies, sorted: those that were declared pure,
  /// and those whose schema was supplied. Sharing is sound only if that was true.
  std::vector<std::string> declared_pure;
  std::vector<std::string> trusted_schemas;
  /// In the order of their lists.
  std::vector<Design> designs{};
  /// In order, and disjoint. Empty if the nodes have no module names.
  std::vector<Layer> layers{};
};

/// The analysis of `fold(program, options)`.
Analysis analyze(const Program& program, const FoldOptions& options = {});

}  // namespace refold
