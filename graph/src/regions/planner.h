// The state of one run of the planner. Its two jobs are in planner.cpp and given_graphs.cpp.
#pragma once

#include <set>

#include "explain/explanations.h"
#include "transforms/outline.h"

namespace refold::detail {

class Planner {
 public:
  Planner(const Program& program, const Target& target, const FoldOptions& options);

  Plan run(const GraphFacts& facts) &&;

 private:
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
    /// The outputs to which the caller sends no gradient.
    std::vector<uint32_t> unreached_outputs{};
  };

  /// A graph that is being planned, with the facts of its source.
  struct Draft {
    PlannedGraph planned;
    const GraphFacts& facts;
    Place place;
    /// The calls that have an effect, by body and operands, with the graph that each came with.
    std::map<std::pair<uint32_t, std::vector<ValueId>>, GraphId> calls_with_effects;
  };

  /// One round's view of a draft, in which the calls so far are nodes.
  struct Round;

  // planner.cpp: finding new bodies.
  void search(Draft& draft);
  bool search_once(Draft& draft, bool is_first);
  void add_calls(Draft& draft, Round& round, const Copies& family);
  uint32_t install_found(const Draft& parent, PlannedGraph body, const std::string& function,
                         bool is_in_scope);
  bool may_nest(GraphId body, const Place& place);
  uint32_t height(GraphId body);
  void report_progress(std::string_view step, double done, const Place& place) const;

  // given_graphs.cpp: the graphs that the program came with.
  void plan_inner_graphs(Draft& draft);
  PlannedGraph plan_given(GraphId id, std::span<const Argument> inputs, const Place& place);
  uint32_t install_marked(Draft& draft, NodeId call);

  /// Adds a finished graph to the plan, and returns its number there.
  uint32_t finish(PlannedGraph planned);
  Outlined preview(const PlannedGraph& planned, const GraphFacts* facts);
  Words group_under(const Place& parent) const;
  std::string new_name();

  const Program& program_;
  const Target& target_;
  const FoldOptions& options_;
  uint32_t max_depth_;
  Plan plan_;
  BodyTable table_;
  Explanations explanations_;
  MarkedCalls marked_calls_;
  /// For each of `Plan::graphs`, a preview in the program's store, and the way back.
  std::vector<GraphId> previews_;
  std::map<GraphId, uint32_t> previewed_;
  std::map<GraphId, uint32_t> heights_;
  std::set<std::string_view> taken_names_;
  std::set<std::string_view> body_names_;
  uint64_t places_ = 0;
};

}  // namespace refold::detail
