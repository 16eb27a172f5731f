// What folding will do to a program, as a value. Planning rewrites nothing, and applying decides
// nothing.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "refold/graph/fold.h"
#include "refold/graph/target.h"

namespace refold::detail {

/// The nodes from `begin` up to `end`, and how they are joined to the rest of their graph.
struct Run {
  uint32_t begin = 0;
  uint32_t end = 0;
  /// The values from outside that they use, in the order of first use.
  std::vector<ValueId> operands;
  std::vector<ValueId> results;
};

/// A run that becomes a call. Position k means the same in each call of one body.
struct PlannedCall : Run {
  /// In `Plan::graphs`.
  uint32_t body = 0;
  /// One for each of the body's `lifted`, passed after the operands.
  std::vector<Argument> numbers;
};

/// One operand of a node, counted as in `Graph::operands`.
struct OperandPlace {
  uint32_t node = 0;
  uint32_t operand = 0;
};

/// A graph of the folded program. All its nodes and values are named as they are in `source`.
struct PlannedGraph {
  GraphId source{};
  /// For a new body, its first copy. Empty for a graph that the program came with.
  std::optional<Run> run;
  std::string name;
  /// An `invoke_subgraph` body that the program came with.
  bool is_marked = false;
  /// In order, and disjoint.
  std::vector<PlannedCall> calls;
  /// The graph operands that now stand for one of `Plan::graphs`, in order.
  std::vector<std::pair<OperandPlace, uint32_t>> replaced;
  /// The numbers that become operands, in order. An index stays an integer, and any other becomes a
  /// float64 tensor of rank 0 on the CPU.
  std::vector<OperandPlace> lifted;
  /// The positions of the operands that each call must pass as copies, since its backward pass may
  /// keep them and the caller overwrites them.
  std::vector<uint32_t> copied_operands;
  /// Those that the body must not write to in place. It writes to a copy of its own, and returns
  /// that after its results. The caller writes it back to an input, and otherwise goes on with the
  /// copy.
  std::vector<uint32_t> written_back;
  /// The positions of the results that no gradient reaches, which the body detaches.
  std::vector<uint32_t> detached_results;
  /// The positions of the results that must have memory of their own, since the caller writes to
  /// them or to an operand later. A compiler may return `x` itself for `x * 1`.
  std::vector<uint32_t> separate_results;
};

/// A stretch of the root between calls, for a target that compiles those too.
struct Piece {
  /// Its `run` is set, it has no calls, and its name says which modules it holds.
  PlannedGraph graph;
  /// It is not worth compiling, so the driver runs its nodes itself.
  bool runs_in_driver = false;
};

struct Plan {
  /// Each before those that call it, so the root is last.
  std::vector<PlannedGraph> graphs;
  /// In order. With the root's calls they cover the root.
  std::vector<Piece> pieces;
  /// Why the program must be left whole; empty if it need not.
  std::string obstacle;
  std::vector<NearMiss> mismatches;
  std::vector<Refusal> refusals;
  std::vector<Design> designs;
  /// Of the source's graphs, in the positions of their own nodes.
  std::map<GraphId, std::vector<Layer>> layers;

  const PlannedGraph& root() const { return graphs.back(); }
};

/// `facts` are those of the root.
Plan plan_folding(const Program& program, const GraphFacts& facts, const Target& target,
                  const FoldOptions& options = {});

/// The folded program, and its analysis.
struct Applied : Folded {
  /// For each of `analysis.bodies`, its number in `Plan::graphs`.
  std::vector<uint32_t> bodies;
  /// For each of `Plan::graphs`, what it has become, unless nothing calls it.
  std::vector<std::optional<GraphId>> graphs;
};

/// `plan` must have been made for `program`, which stays as it was.
Applied apply(const Program& program, const Plan& plan);

/// As `apply`, but each piece that is compiled becomes a body too, in `plan` and in the program. So
/// the root is the driver. The analysis counts only the bodies that repeat.
Applied apply_with_pieces(const Program& program, Plan& plan);

/// Equal for bodies, of any programs of this process, that do the same to equal operands.
std::string body_key(const Program& program, GraphId body);

/// The analysis of a graph that was not planned, from the module of each of its nodes.
Analysis unplanned(std::span<const std::string_view> modules);

/// The line that ends a graph on the `hierarchical_compile` channel.
std::string summary_line(const Analysis& analysis);

}  // namespace refold::detail
