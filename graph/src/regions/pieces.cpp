#include "regions/pieces.h"

namespace refold::detail {
namespace {

// Compiling gains nothing for arithmetic on sizes, or for one operator between two calls. The
// driver enters no scope, so there the node must be compiled all the same.
bool runs_in_driver(const NodeSequence& nodes, const Run& run) {
  uint32_t weight = 0;
  for (uint32_t at = run.begin; at < run.end; ++at) {
    const Node& node = nodes.graph.nodes()[at];
    const NodeFacts& facts = nodes.facts.nodes[at];
    if (has(facts.effects, Effects::opens_scope | Effects::closes_scope)) continue;
    const bool gives_size = node.result_count == 1 &&
                            nodes.facts.value(node.result()).kind() == ArgumentKind::sym_int &&
                            !depends_on_data(nodes, node.result());
    if (gives_size) continue;
    if (has(facts.effects, Effects::unknown) || (!nodes.scope.empty() && nodes.scope[at] != 0))
      return false;
    weight += nodes.weights.of(at, 1);
  }
  // A scope that is never closed lasts beyond the graph, which only a compiled function can do.
  if (!nodes.scope.empty() && run.end == nodes.size() && nodes.scope.back() != 0) return false;
  const bool is_between_calls = run.begin > 0 && run.end < nodes.size();
  const bool is_all = run.begin == 0 && run.end == nodes.size();
  return !is_all && weight <= (is_between_calls ? 1 : 0);
}

}  // namespace

std::vector<Piece> plan_pieces(const NodeSequence& nodes, const Safety& safety,
                               const PlannedGraph& root) {
  std::vector<Piece> pieces;
  const auto add = [&](uint32_t begin, uint32_t end) {
    if (begin == end) return;
    const Run run{begin, end, nodes.operands(begin, end), nodes.outputs({end - begin, {begin}})};
    Piece& piece = pieces.emplace_back(Piece{{root.source, run}, runs_in_driver(nodes, run)});
    safety.protect_gradients({&run, 1}, piece.graph);
    piece.runs_in_driver = piece.runs_in_driver && piece.graph.written_back.empty();
  };
  uint32_t done = 0;
  for (const PlannedCall& call : root.calls) add(std::exchange(done, call.end), call.begin);
  add(done, nodes.size());
  return pieces;
}

}  // namespace refold::detail
