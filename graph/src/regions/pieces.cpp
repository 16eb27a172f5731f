#include "regions/pieces.h"

#include "explain/explanations.h"
#include "regions/lifting.h"

namespace refold::detail {
namespace {

constexpr uint32_t heaviest_small_piece = 8;
constexpr size_t most_small_compiles = 4;

// What the nodes weigh, without arithmetic on sizes. Empty if they must be compiled: the driver
// enters no scope, and makes no copies to write to.
std::optional<uint32_t> weight_in_driver(const NodeSequence& nodes, const PlannedGraph& piece) {
  const Run& run = *piece.run;
  const auto is_in_scope = [&](uint32_t cut) {
    return !nodes.scope.empty() && nodes.scope[cut] != 0;
  };
  // A scope that is never closed lasts beyond the graph.
  if (!piece.written_back.empty() || (run.end == nodes.size() && is_in_scope(run.end))) return {};
  uint32_t weight = 0;
  for (uint32_t at = run.begin; at < run.end; ++at) {
    const Node& node = nodes.graph.nodes()[at];
    const Effects effects = nodes.facts.nodes[at].effects;
    const bool gives_size = node.result_count == 1 &&
                            nodes.facts.value(node.result()).kind() == ArgumentKind::sym_int &&
                            !depends_on_data(nodes, node.result());
    if (gives_size || has(effects, Effects::opens_scope | Effects::closes_scope)) continue;
    // A trace has no nodes for its scopes, and annotates those within them.
    if (node.observation == nullptr && node.annotation != ConstantId{}) return {};
    if (has(effects, Effects::unknown) || is_in_scope(at) || nodes.weights.of(at, 1) > 1) return {};
    ++weight;
  }
  return weight;
}

// Equal for runs that one compiled function serves.
Words compiled_form(NodeSequence& nodes, const Run& run) {
  Encoding encoding;
  nodes.encoder.interval(run.begin, run.end, encoding);
  const std::vector<uint8_t>& has_number = nodes.encoder.leeway().free_numbers;
  for (uint32_t at = run.begin; at < run.end && !has_number.empty(); ++at) {
    if (has_number[at] != 0) encoding.words.push_back(number_of(nodes, at).bits());
  }
  return std::move(encoding.words);
}

// Compiling gains nothing for arithmetic on sizes, or for one operator between two calls. For a
// few operators it gains too little, if it would take a compile for every layer.
void choose_pieces_for_driver(NodeSequence& nodes, std::vector<Piece>& pieces) {
  WordTable forms;
  std::vector<Piece*> small;
  for (Piece& piece : pieces) {
    const Run& run = *piece.graph.run;
    const std::optional<uint32_t> weight = weight_in_driver(nodes, piece.graph);
    if (!weight || run.end - run.begin == nodes.size()) continue;
    const bool is_between_calls = run.begin > 0 && run.end < nodes.size();
    piece.runs_in_driver = *weight <= (is_between_calls ? 1 : 0);
    if (piece.runs_in_driver || !is_between_calls || *weight > heaviest_small_piece) continue;
    forms.intern(compiled_form(nodes, run));
    small.push_back(&piece);
  }
  for (Piece* piece : small) piece->runs_in_driver = forms.size() > most_small_compiles;
}

std::string name_of_piece(const Graph& graph, const Run& run) {
  if (run.end - run.begin == graph.nodes().size()) return "the whole graph";
  const auto place = [&](uint32_t at) {
    const Location* location = graph.nodes()[at].location;
    const bool has_module = location != nullptr && !location->module.empty();
    return subject_of(
        {std::string(has_module ? location->module : graph.display_name(NodeId{at}))});
  };
  const std::string first = place(run.begin);
  const std::string last = place(run.end - 1);
  return first == last ? "in " + first : "from " + first + " to " + last;
}

}  // namespace

std::vector<Piece> plan_pieces(NodeSequence& nodes, const Safety& safety,
                               const PlannedGraph& root) {
  std::vector<Piece> pieces;
  const auto add = [&](uint32_t begin, uint32_t end) {
    if (begin == end) return;
    const Run run{begin, end, nodes.operands(begin, end), nodes.outputs({end - begin, {begin}})};
    pieces.push_back({{root.source, run, name_of_piece(nodes.graph, run)}});
    safety.protect({&run, 1}, pieces.back().graph);
  };
  uint32_t done = 0;
  for (const PlannedCall& call : root.calls) add(std::exchange(done, call.end), call.begin);
  add(done, nodes.size());
  choose_pieces_for_driver(nodes, pieces);
  return pieces;
}

}  // namespace refold::detail
