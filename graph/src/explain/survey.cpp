#include "explain/survey.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ir/main_module.h"
#include "refold/graph/observation.h"

namespace refold::detail {
namespace {

uint64_t saturating_add(uint64_t a, uint64_t b) { return a > UINT64_MAX - b ? UINT64_MAX : a + b; }

class Survey {
 public:
  /// `own` counts a call as one node, and `inlined` as all that it stands for.
  struct NodeCount {
    uint64_t own = 0;
    uint64_t inlined = 0;
  };

  explicit Survey(const Program& program) : program_(program) {
    for (const GraphId id : program.graphs()) {
      NodeCount total;
      for (const Node& node : program.graph(id).nodes()) {
        const NodeCount count = count_of(program.graph(id), node);
        total = {saturating_add(total.own, count.own),
                 saturating_add(total.inlined, count.inlined)};
        if (const auto body = called_body(program.graph(id), node)) called_.insert(*body);
      }
      counts_[id] = total;
    }
  }

  uint64_t nodes_to_compile() const {
    uint64_t total = counts_.at(program_.root_id()).own;
    for (const GraphId body : called_) total = saturating_add(total, counts_.at(body).own);
    return total;
  }

  // A marked graph that is called with other inputs must be compiled again, folded or not.
  uint64_t nodes_compiled_again(const Plan& plan) const {
    uint64_t total = 0;
    std::set<GraphId> seen;
    for (const PlannedGraph& planned : plan.graphs) {
      if (planned.is_marked && !seen.insert(planned.source).second)
        total = saturating_add(total, counts_.at(planned.source).own);
    }
    return total;
  }

  // Those of the graph, and of the scopes that lie between them.
  void add_layers(const Plan& plan, GraphId id, uint64_t position, std::vector<Layer>& out) const {
    const auto own = plan.layers.find(id);
    if (own == plan.layers.end()) return;
    const Graph& graph = program_.graph(id);
    auto layer = own->second.begin();
    for (uint32_t at = 0; at < graph.nodes().size(); ++at) {
      const Node& node = graph.nodes()[at];
      const uint64_t count = count_of(graph, node).inlined;
      if (layer != own->second.end() && at >= layer->first_node) {
        if (at == layer->first_node) out.push_back({position, 0, layer->module});
        out.back().node_count = saturating_add(out.back().node_count, count);
        if (at + 1 == layer->first_node + layer->node_count) ++layer;
      } else if (node.op->higher_order == HigherOrder::set_grad_enabled ||
                 node.op->higher_order == HigherOrder::autocast) {
        for (const Operand operand : graph.operands(node)) {
          if (operand.kind() == Operand::Kind::graph)
            add_layers(plan, operand.graph(), position + 1, out);
        }
      }
      position = saturating_add(position, count);
    }
  }

  std::vector<GraphId> describe(const std::set<GraphId>& marked, Analysis& analysis) && {
    analysis_ = &analysis;
    marked_ = &marked;
    analysis.nodes_left = nodes_to_compile();
    analysis.nodes_inlined = counts_.at(program_.root_id()).inlined;
    visit(program_.root_id(), std::nullopt, 0);
    add_segments();
    analysis.declared_pure.assign(declared_pure_.begin(), declared_pure_.end());
    analysis.trusted_schemas.assign(trusted_.begin(), trusted_.end());
    for (size_t round = 0; round < Program::max_nesting && deepen();) ++round;
    return std::move(ids_);
  }

 private:
  static std::optional<GraphId> called_body(const Graph& graph, const Node& node) {
    if (node.op->higher_order != HigherOrder::invoke_subgraph) return std::nullopt;
    return graph.operands(node).front().graph();
  }

  NodeCount count_of(const Graph& graph, const Node& node) const {
    if (const auto body = called_body(graph, node)) return {1, counts_.at(*body).inlined};
    NodeCount count{1, 1};
    for (const Operand operand : graph.operands(node)) {
      if (operand.kind() != Operand::Kind::graph) continue;
      const NodeCount& inner = counts_.at(operand.graph());
      count = {saturating_add(count.own, inner.own), saturating_add(count.inlined, inner.inlined)};
    }
    return count;
  }

  static BodyCall call_at(const Node& node, std::optional<size_t> parent, uint64_t position) {
    const Location location = node.location != nullptr ? *node.location : Location();
    return {parent, position, std::string(location.module), std::string(location.source)};
  }

  void visit(GraphId id, std::optional<size_t> parent, uint64_t position) {
    if (!visited_.insert({id, parent}).second) return;
    const Graph& graph = program_.graph(id);
    for (const Node& node : graph.nodes()) {
      if (const auto body = called_body(graph, node)) {
        const size_t number = number_of(*body);
        analysis_->bodies[number].calls.push_back(call_at(node, parent, position));
        visit(*body, number, 0);
      } else {
        if (parent && !node.op->has_rule() && !is_observed(node)) note_assumption(*node.op);
        uint64_t inner = position + 1;
        for (const Operand operand : graph.operands(node)) {
          if (operand.kind() == Operand::Kind::graph)
            visit(operand.graph(), parent,
                  std::exchange(inner, inner + counts_.at(operand.graph()).inlined));
        }
      }
      position = saturating_add(position, count_of(graph, node).inlined);
    }
  }

  void note_assumption(const Operator& op) {
    if (op.index == 0 && !has(op.effects, Effects::unknown)) declared_pure_.emplace(op.name());
    if (op.index != 0 && !op.name().starts_with("torch.")) trusted_.emplace(op.name());
  }

  size_t number_of(GraphId id) {
    const auto [entry, is_new] = numbers_.try_emplace(id, ids_.size());
    if (!is_new) return entry->second;
    const Graph& graph = program_.graph(id);
    ids_.push_back(id);
    analysis_->bodies.push_back({.id = std::string(graph.name()),
                                 .nodes = counts_.at(id).own,
                                 .nodes_inlined = counts_.at(id).inlined,
                                 .operands = static_cast<uint32_t>(graph.inputs().size()),
                                 .results = static_cast<uint32_t>(graph.outputs().size()),
                                 .marked = marked_->contains(id)});
    return entry->second;
  }

  bool deepen() {
    bool has_changed = false;
    for (Body& body : analysis_->bodies) {
      for (const BodyCall& call : body.calls) {
        const uint32_t depth = call.parent ? analysis_->bodies[*call.parent].depth + 1 : 1;
        has_changed = has_changed || depth > body.depth;
        body.depth = std::max(body.depth, depth);
      }
    }
    return has_changed;
  }

  void add_segments() {
    std::vector<std::pair<const BodyCall*, size_t>> calls;
    for (size_t body = 0; body < analysis_->bodies.size(); ++body) {
      for (const BodyCall& call : analysis_->bodies[body].calls) {
        if (!call.parent) calls.emplace_back(&call, body);
      }
    }
    std::ranges::stable_sort(calls, {}, [](const auto& call) { return call.first->first_node; });
    const Graph& root = program_.root();
    std::vector<uint64_t> starts{0};
    starts.reserve(root.nodes().size() + 1);
    for (const Node& node : root.nodes())
      starts.push_back(saturating_add(starts.back(), count_of(root, node).inlined));
    const auto node_at = [&](uint64_t position) {
      return static_cast<uint32_t>(std::upper_bound(starts.begin(), starts.end() - 1, position) -
                                   starts.begin() - 1);
    };
    uint64_t done = 0;
    const auto add_unshared = [&](uint64_t end) {
      if (end <= done) return;
      analysis_->segments.push_back(
          {done, end - done, std::nullopt,
           std::string(main_module(root, node_at(done), node_at(end - 1) + 1)),
           std::string(root.display_name(NodeId{node_at(done)}))});
    };
    for (const auto& [call, body] : calls) {
      add_unshared(call->first_node);
      const uint64_t count = analysis_->bodies[body].nodes_inlined;
      analysis_->segments.push_back(
          {call->first_node, count, body, call->module,
           std::string(root.display_name(NodeId{node_at(call->first_node)}))});
      done = saturating_add(call->first_node, count);
    }
    add_unshared(starts.back());
  }

  const Program& program_;
  std::map<GraphId, NodeCount> counts_;
  std::set<GraphId> called_;

  Analysis* analysis_ = nullptr;
  const std::set<GraphId>* marked_ = nullptr;
  std::set<std::pair<GraphId, std::optional<size_t>>> visited_;
  std::map<GraphId, size_t> numbers_;
  std::vector<GraphId> ids_;
  std::set<std::string> declared_pure_;
  std::set<std::string> trusted_;
};

}  // namespace

std::vector<GraphId> survey(const Program& before, const Plan& plan, const Program& after,
                            const std::set<GraphId>& marked, Analysis& analysis) {
  const Survey source(before);
  analysis.nodes = saturating_add(source.nodes_to_compile(), source.nodes_compiled_again(plan));
  source.add_layers(plan, before.root_id(), 0, analysis.layers);
  return Survey(after).describe(marked, analysis);
}

}  // namespace refold::detail
