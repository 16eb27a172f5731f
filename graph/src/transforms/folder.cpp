// Folds a program from the root down. In each graph, marked calls are first pointed at one body for
// each set of equal ones. Then repeats are planned and rewritten until no more are found, so that a
// second fold finds what the last round found: nothing. Each new body is folded in turn.
#include "transforms/folder.h"

#include <fmt/core.h>

#include "explain/explanations.h"
#include "ir/main_module.h"
#include "refold/graph/text_form.h"
#include "refold/logging/metrics.h"
#include "refold/logging/trace.h"
#include "regions/families.h"
#include "transforms/graph_copy.h"

namespace refold {
namespace detail {
namespace {

/// Where a graph lies in the program.
struct Place {
  SettingsId settings{};
  /// How many calls lead to it.
  uint32_t depth = 0;
  /// Zero for the root, and otherwise a number of its own.
  uint64_t identity = 0;
  /// False in a branch or a loop, where regions are merged but not looked for.
  bool is_searched = true;
  bool is_explained = true;
};

bool is_call(const Node& node) { return node.op->higher_order == HigherOrder::invoke_subgraph; }

bool has_bodies(const Graph& graph) {
  return std::ranges::any_of(
      graph.nodes(), [](const Node& node) { return node.op->higher_order != HigherOrder::no; });
}

class Folder {
 public:
  Folder(const Program& program, const FoldOptions& options, bool facts_are_given)
      : program_(program), options_(options), facts_are_given_(facts_are_given), table_(program) {
    for (const GraphId id : program.graphs()) taken_names_.insert(program.graph(id).name());
  }

  FoldedWithIds run(const GraphFacts& facts) && {
    Program folded = program_;
    if (std::optional<OwnedGraph> root = fold_graph(
            {program_.root(), facts}, {program_.settings(), 0, 0, !options_.marked_only})) {
      root->graph.set_name(program_.root().name());
      folded.set_root(folded.add_graph(std::move(root->graph)));
    }
    explain_marked_bodies();
    FoldedWithIds result{{folded, {}}, {}};
    result.bodies = survey(program_, folded, marked_, result.folded.analysis);
    std::move(explanations_).finish(options_, result.folded.analysis);
    return result;
  }

 private:
  void report_progress(std::string_view step, double done, const Place& place) const {
    if (options_.progress && place.identity == 0) options_.progress(step, done);
  }

  // An export cannot share a body between two parents, so there each parent keeps its own.
  uint64_t group_of(const Place& parent) const { return program_.source() ? parent.identity : 0; }

  // Empty if the graph stays as it is.
  std::optional<OwnedGraph> fold_graph(const KnownGraph& original, const Place& place) {
    report_progress("merging marked regions", 0, place);
    return search(original, merge_bodies(original, place), place);
  }

  // `current` is what has become of `original` so far, if anything.
  std::optional<OwnedGraph> search(const KnownGraph& original, std::optional<OwnedGraph> current,
                                   const Place& place) {
    if (!place.is_searched || place.depth >= options_.max_depth) return current;
    const PlanOptions plan_options{
        options_,
        [&](GraphId body) { return place.depth + 1 + height(body) <= options_.max_depth; },
        place.depth + 1 < options_.max_depth};
    for (bool is_first = true;; is_first = false) {
      const KnownGraph known = current ? current->known() : original;
      if (known.graph.nodes().size() / 2 < options_.min_nodes) return current;
      report_progress("finding repeats", is_first ? 0.1 : 0.9, place);
      NodeSequence nodes(table_.shapes(), program_, known);
      Confirmed plan = plan_regions(nodes, plan_options);
      if (place.depth > 0 && leaves_only_calls(known.graph, plan)) plan.families.clear();
      report_progress("explaining", is_first ? 0.6 : 0.9, place);
      if (is_first && place.is_explained)
        explain_plan(nodes, plan, options_.min_nodes, explanations_);
      if (plan.families.empty()) return current;
      OwnedGraph rewritten = rewrite(nodes, plan.families, place);
      current = std::move(rewritten);
    }
  }

  static bool leaves_only_calls(const Graph& graph, const Confirmed& plan) {
    auto others =
        static_cast<int64_t>(graph.nodes().size()) - std::ranges::count_if(graph.nodes(), is_call);
    for (const Copies& family : plan.families) {
      const auto own = graph.nodes().subspan(family.starts[0], family.length);
      others -= (family.length - std::ranges::count_if(own, is_call)) * std::ssize(family.starts);
    }
    return others == 0;
  }

  // How many calls deep a call of the body goes.
  uint32_t height(GraphId body, bool is_called = true) {
    const auto [entry, is_new] = heights_.try_emplace(body, 0);
    const Graph& graph = program_.graph(body);
    for (const Node& node : is_new ? graph.nodes() : std::span<const Node>()) {
      for (const Operand operand : graph.operands(node)) {
        if (operand.kind() == Operand::Kind::graph)
          entry->second = std::max(entry->second, height(operand.graph(), is_call(node)));
      }
    }
    return entry->second + (is_called ? 1 : 0);
  }

  // The arguments that a higher-order node's bodies are entered with.
  std::vector<Argument> body_inputs(const KnownGraph& known, const Node& node) const {
    const std::span<const Operand> operands = known.graph.operands(node);
    const auto last_body =
        std::ranges::find(operands.rbegin(), operands.rend(), Operand::Kind::graph, &Operand::kind);
    const bool takes_lists = node.op->higher_order == HigherOrder::cond ||
                             node.op->higher_order == HigherOrder::while_loop;
    std::vector<Argument> inputs;
    for (const Operand operand : std::span(last_body.base(), operands.end())) {
      if (operand.is_value()) inputs.push_back(known.facts.value(operand.value()));
      if (operand.kind() != Operand::Kind::constant) continue;
      const Argument constant = program_.context().constant(operand.constant());
      const std::span<const Argument> items =
          takes_lists && constant.is_list() ? constant.items() : std::span(&constant, 1);
      inputs.insert(inputs.end(), items.begin(), items.end());
    }
    return inputs;
  }

  SettingsId body_settings(const KnownGraph& known, NodeId id) const {
    const Node& node = known.graph.node(id);
    Context& context = program_.context();
    std::vector<Argument> leading;
    for (const Operand operand : known.graph.operands(node)) {
      if (operand.kind() == Operand::Kind::graph) break;
      leading.push_back(operand.kind() == Operand::Kind::constant
                            ? context.constant(operand.constant())
                        : operand.is_value() ? known.facts.value(operand.value())
                                             : Argument());
    }
    return context.intern(
        settings_in_body(*node.op, leading, context.settings(known.facts.node(id).settings)));
  }

  // Propagates through a body that the program came with, and folds it.
  GraphId fold_given_body(GraphId id, std::span<const Argument> inputs, const Place& place) {
    const Graph& graph = program_.graph(id);
    const bool may_hold_repeats = place.is_searched && place.depth < options_.max_depth &&
                                  graph.nodes().size() / 2 >= options_.min_nodes;
    if (!may_hold_repeats && !has_bodies(graph)) return id;
    const SettingsScope settings(program_.mode(), place.settings);
    const ShapeEnv::Checkpoint before = program_.mode().shapes().checkpoint();
    const GraphFacts facts = propagate(program_, id, inputs);
    std::optional<OwnedGraph> folded = fold_graph({graph, facts}, place);
    if (program_.mode().shapes().checkpoint() != before)
      program_.mode().shapes().forget_asserts_since(before);
    if (!folded) return id;
    folded->graph.set_name(graph.name());
    return table_.program().add_graph(std::move(folded->graph));
  }

  GraphId install_marked(const KnownGraph& known, NodeId call, const Place& parent) {
    const Node& node = known.graph.node(call);
    const GraphId given = known.graph.operands(node).front().graph();
    const std::vector<Argument> inputs = body_inputs(known, node);
    const SettingsId settings = known.facts.node(call).settings;
    const bool has_line = node.location != nullptr && !node.location->source.empty();
    const std::string function =
        has_line ? fmt::format("region at {}", node.location->source) : "region";
    const uint32_t number = table_.install(
        function, program_.graph(given), {inputs, settings, group_of(parent)}, [&](uint32_t) {
          return distinctly_named(fold_given_body(
              given, inputs, {settings, parent.depth + 1, ++places_, parent.is_searched, false}));
        });
    const GraphId body = table_.bodies()[number].id;
    marked_.insert(body);
    const bool has_module = node.location != nullptr && !node.location->module.empty();
    marked_calls_[number].emplace_back(has_module ? node.location->module
                                                  : known.graph.display_name(call));
    return body;
  }

  // One graph can be called with different inputs, and two graphs can come with one name.
  GraphId distinctly_named(GraphId id) {
    const Graph& graph = program_.graph(id);
    if (!graph.name().empty() && body_names_.insert(graph.name()).second) return id;
    Graph renamed = graph;
    renamed.set_name(new_name());
    return table_.program().add_graph(std::move(renamed));
  }

  std::string_view new_name() {
    std::string_view name = table_.next_name();
    while (taken_names_.contains(name)) name = table_.next_name();
    return name;
  }

  std::optional<OwnedGraph> merge_bodies(const KnownGraph& known, const Place& place) {
    std::map<uint32_t, std::vector<GraphId>> replaced;
    for (uint32_t at = 0; at < known.graph.nodes().size(); ++at) {
      const NodeId id{at};
      const Node& node = known.graph.node(id);
      if (node.op->higher_order == HigherOrder::no || !runs_its_bodies(known, id)) continue;
      std::vector<GraphId> bodies;
      bool has_changed = false;
      for (const Operand operand : known.graph.operands(node)) {
        if (operand.kind() != Operand::Kind::graph) continue;
        const bool is_scope = node.op->higher_order == HigherOrder::set_grad_enabled ||
                              node.op->higher_order == HigherOrder::autocast;
        bodies.push_back(
            is_call(node) ? install_marked(known, id, place)
                          : fold_given_body(operand.graph(), body_inputs(known, node),
                                            {body_settings(known, id), place.depth, ++places_,
                                             place.is_searched && is_scope, place.is_explained}));
        has_changed = has_changed || bodies.back() != operand.graph();
      }
      if (has_changed) replaced[at] = std::move(bodies);
    }
    if (replaced.empty()) return std::nullopt;
    std::vector<ValueId> renumbered(known.graph.value_count());
    GraphCopy copy(known, renumbered);
    for (const ValueId input : known.graph.inputs()) copy.add_input(input, true);
    for (uint32_t at = 0; at < known.graph.nodes().size(); ++at) {
      const auto found = replaced.find(at);
      copy.add_node(NodeId{at},
                    found == replaced.end() ? std::span<const GraphId>() : found->second);
    }
    return std::move(copy).finish(known.graph.outputs());
  }

  // A call that failed is still merged with an equal one, as long as its operands are known.
  static bool runs_its_bodies(const KnownGraph& known, NodeId id) {
    const Node& node = known.graph.node(id);
    if (!is_call(node)) return !known.facts.node(id).failed && !known.facts.node(id).results_given;
    return std::ranges::none_of(known.graph.operands(node), [&](Operand operand) {
      const NodeId producer = operand.is_value() ? known.graph.producer(operand.value()) : no_node;
      return producer != no_node && known.facts.node(producer).failed;
    });
  }

  GraphId install_found(NodeSequence& nodes, const Copies& family, std::span<const ValueId> outputs,
                        std::vector<ValueId>& renumbered, const Place& parent) {
    const uint32_t begin = family.starts[0];
    Encoding encoding;
    nodes.encoder.interval(begin, begin + family.length, encoding);
    GraphCopy copy({nodes.graph, nodes.facts}, renumbered);
    std::vector<Argument> inputs;
    for (const ValueId input : encoding.inputs) {
      copy.add_input(input, false);
      inputs.push_back(nodes.facts.value(input));
    }
    for (uint32_t at = begin; at < begin + family.length; ++at) copy.add_node(NodeId{at});
    OwnedGraph body = std::move(copy).finish(std::vector<Operand>(outputs.begin(), outputs.end()));

    const std::string function = "repeat from " + copy_label(nodes.graph, begin, family.length);
    const BodyEntry entry{inputs, parent.settings, group_of(parent),
                          facts_are_given_ ? &body.facts : nullptr};
    const uint32_t number = table_.install(function, body.graph, entry, [&](uint32_t) {
      const std::string_view name = new_name();
      std::optional<OwnedGraph> folded = search(
          body.known(), std::nullopt, {parent.settings, parent.depth + 1, ++places_, true, false});
      Graph& graph = folded ? folded->graph : body.graph;
      graph.set_name(name);
      return table_.program().add_graph(std::move(graph));
    });
    for (size_t call = 1; call < family.starts.size(); ++call)
      table_.note_use(function, number, false);
    return table_.bodies()[number].id;
  }

  OwnedGraph rewrite(NodeSequence& nodes, const std::vector<Copies>& families, const Place& place) {
    std::vector<ValueId> renumbered(nodes.graph.value_count());
    std::vector<GraphId> bodies;
    std::vector<std::vector<ValueId>> outputs;
    std::vector<std::pair<uint32_t, size_t>> calls;
    for (const Copies& family : families) {
      for (const uint32_t start : family.starts) calls.emplace_back(start, bodies.size());
      bodies.push_back(install_found(nodes, family, outputs.emplace_back(nodes.outputs(family)),
                                     renumbered, place));
    }
    std::ranges::sort(calls);

    GraphCopy copy({nodes.graph, nodes.facts}, renumbered);
    for (const ValueId input : nodes.graph.inputs()) copy.add_input(input, true);
    Encoding encoding;
    uint32_t next = 0;
    for (const auto& [start, number] : calls) {
      while (next < start) copy.add_node(NodeId{next++});
      next = start + families[number].length;
      nodes.encoder.interval(start, next, encoding);
      std::vector<ValueId> results = outputs[number];
      for (ValueId& result : results)
        result = nodes.counterpart(result, families[number].starts[0], start);
      Location location = nodes.graph.nodes()[start].location != nullptr
                              ? *nodes.graph.nodes()[start].location
                              : Location();
      location.module = main_module(nodes.graph, start, next);
      Program& store = table_.program();
      const Graph::NewNode labelled{.label = {store.keep(fmt::format("call_{}", calls_made_++))},
                                    .location = store.keep(location),
                                    .settings = place.settings};
      copy.add_call(bodies[number], encoding.inputs, results, labelled, start, next);
    }
    while (next < nodes.size()) copy.add_node(NodeId{next++});
    return std::move(copy).finish(nodes.graph.outputs());
  }

  // Each marked body is compared with the closest of those that are called more often or earlier.
  void explain_marked_bodies() {
    std::vector<uint32_t> order;
    order.reserve(marked_calls_.size());
    for (const auto& [number, calls] : marked_calls_) order.push_back(number);
    std::ranges::stable_sort(order, std::greater(),
                             [&](uint32_t number) { return marked_calls_[number].size(); });
    for (size_t at = 1; at < order.size(); ++at) {
      const auto [closest, share] = table_.closest(order[at], std::span(order).first(at));
      const BodyTable::Body& body = table_.bodies()[order[at]];
      const bool has_one_line =
          body.function != "region" && body.function == table_.bodies()[closest].function;
      const std::optional<Mismatch> mismatch =
          share >= 0.5 || has_one_line ? table_.mismatch(closest, order[at]) : std::nullopt;
      if (!mismatch) continue;
      explanations_.add_difference(fmt::format("{} {}", mismatch->path, mismatch->left.source),
                                   *mismatch, marked_calls_[closest], marked_calls_[order[at]],
                                   program_.graph(body.id).nodes().size());
    }
  }

  const Program& program_;
  const FoldOptions& options_;
  bool facts_are_given_;
  BodyTable table_;
  Explanations explanations_;
  std::set<GraphId> marked_;
  // By the body's number in the table, a label for each call.
  std::map<uint32_t, std::vector<std::string>> marked_calls_;
  std::map<GraphId, uint32_t> heights_;
  std::set<std::string_view> taken_names_;
  std::set<std::string_view> body_names_;
  uint64_t places_ = 0;
  uint64_t calls_made_ = 0;
};

}  // namespace

FoldedWithIds fold_program(const Program& program, const GraphFacts& facts,
                           const FoldOptions& options, bool facts_are_given) {
  if (options.min_nodes == 0 || options.max_depth == 0)
    throw UsageError("min_nodes and max_depth must be at least 1");
  if (facts.nodes.size() != program.root().nodes().size() ||
      facts.values.size() != program.root().value_count()) {
    throw UsageError("the facts are not those of this program's root");
  }
  const auto trace_graph = [&](std::string_view name, const Program& shown) {
    trace_artifact(name, [&] { return print_program(shown, {.stacks = false}); });
  };
  trace_graph("graph_before_folding", program);
  const Phase phase("fold");
  FoldedWithIds result = Folder(program, options, facts_are_given).run(facts);
  trace_graph("graph_after_folding", result.folded.program);
  metrics::set("graph_op_count", static_cast<int64_t>(result.folded.analysis.nodes_left));
  return result;
}

}  // namespace detail

Folded fold(const Program& program, const GraphFacts& facts, const FoldOptions& options) {
  return detail::fold_program(program, facts, options, false).folded;
}

Folded fold(const Program& program, const FoldOptions& options) {
  return fold(program, propagate(program), options);
}

Analysis analyze(const Program& program, const FoldOptions& options) {
  return fold(program, options).analysis;
}

}  // namespace refold
