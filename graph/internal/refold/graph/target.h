// Where a folded program will run, as what a call may do there.
#pragma once

#include <cstdint>
#include <string>

#include "refold/graph/observation.h"
#include "refold/graph/program.h"

namespace refold::detail {

/// What the compiler behind the backend has been asked to do.
struct Compiler {
  /// It makes a backward pass too.
  bool trains = false;
  /// It promises the random numbers of eager execution.
  bool follows_eager_draws = false;
  bool writes_cpp_wrapper = false;
  bool freezes_weights = false;
  bool records_cuda_graphs = false;
};

/// The planner learns all that it may and may not do from here. The defaults are those of a pure
/// call in refold's own IR.
struct Target {
  /// `invoke_subgraph` in an `ExportedProgram`, in memory or in a file.
  static Target exported();
  /// `invoke_subgraph` in a graph that goes straight to a compiler.
  static Target one_graph(const Compiler& compiler);
  /// Each body is compiled as a function of its own, and a driver calls it.
  static Target functions(const Compiler& compiler);
  /// The target of a program that is stored again in the form that it came in.
  static Target to_store(const Program& program);

  /// Why nothing can be shared here at all; empty if something can.
  std::string obstacle;

  /// A call's backward pass is made from its body as a whole.
  bool is_differentiated = false;
  /// Its user may compile each body with a backward pass, whatever needs a gradient now.
  bool may_be_trained = false;
  /// PyTorch runs it, so a node that may change unseen state ends the search.
  bool has_ambient_state = false;

  /// The plan must list the pieces between the calls, which are compiled too.
  bool needs_pieces = false;
  /// A value that lives across a cut passes from one compiled function to the next, whether a body
  /// uses it or not. What cannot be passed seals the cut, and bodies need no check of their own.
  bool passes_live_values = false;
  /// All code is compiled for new tensors that stand for its operands and do not overlap. What
  /// needs the real ones seals cuts, or is an obstacle.
  bool needs_independent_operands = false;
  /// A call may lie only in a scope that the graph also closes.
  bool needs_closed_scopes = false;

  bool writes_operands = false;
  /// A body writes to a copy of an operand that the graph has computed, when it is differentiated.
  bool writes_to_copies = false;
  /// A result may share memory with an operand or with another result.
  bool returns_views = false;
  bool returns_offsets = true;
  /// A body may detach the results that no gradient reaches. Otherwise all must get the same ones.
  bool detaches_results = false;
  /// Its compiler may remove `x * 1` from a body, and still take the result for new memory.
  bool may_lose_identities = false;
  /// Its compiler may drop a call that is unused, and merge two that have equal operands.
  bool may_lose_calls = true;

  /// Whether a body may hold an operator that checks or prints.
  bool holds_ordered_effects = true;
  bool holds_draws = true;
  bool holds_scopes = true;
  bool holds_data_dependence = false;
  bool holds_metadata_changes = false;
  /// Whether it may hold a node that has a graph and no rule, as a checkpoint does. A node then
  /// counts for all that its graphs hold.
  bool holds_inner_graphs = false;
  /// The strongest kind of scope in which a call may lie.
  ScopeKind enters = ScopeKind::settings;

  /// A body may be called from only one graph.
  bool needs_one_parent = false;
  /// Copies may differ in which symbol names a size.
  bool renames_symbols = false;
  /// Copies may differ in where their tensors start in their storages.
  bool takes_any_offset = false;
  /// Where numbers are lifted, the probability of a draw and the index of a `select` are too.
  bool lifts_probabilities_and_indices = false;
  uint32_t max_depth = UINT32_MAX;
  /// What one more distinct body costs, in nodes.
  uint32_t body_cost = 0;
  /// The nodes beyond which grouping more small steps into one body does not pay.
  uint32_t group_weight = UINT32_MAX;
};

}  // namespace refold::detail
