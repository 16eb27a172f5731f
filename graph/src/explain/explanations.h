// Why copies are not shared, gathered so that one cause gives one entry.
#pragma once

#include <set>

#include "compare/body_table.h"
#include "explain/layers.h"
#include "refold/graph/plan.h"
#include "regions/confirm.h"

namespace refold::detail {

class Explanations {
 public:
  /// What follows is about another graph.
  void enter_graph(bool is_root);
  /// Empty unless the current graph is the root.
  std::optional<uint32_t> in_root(uint32_t position) const;

  /// Differences of one graph with the same `cause` are one entry, which lasts until the next call.
  NearMiss& add_difference(const std::string& cause, const Difference& mismatch,
                           std::span<const std::string> left_copies,
                           std::span<const std::string> right_copies, uint64_t cost);
  /// The number of the entry for this cause. Its copies and cost are the caller's to add.
  size_t add_refusal(const NodeSequence& nodes, const Target& target, RefusalReason reason,
                     NodeId node);
  Refusal& refusal(size_t number) { return refusals_[number]; }
  void add_design(Design design) { designs_.push_back(std::move(design)); }

  /// Words them, orders them by cost and logs them.
  void finish(const FoldOptions& options, Plan& plan) &&;

 private:
  bool is_in_root_ = false;
  std::vector<NearMiss> differences_;
  std::map<std::string, size_t> difference_numbers_;
  std::map<std::pair<size_t, std::string>, size_t> variant_numbers_;
  std::vector<Refusal> refusals_;
  std::map<std::string, size_t> refusal_numbers_;
  std::vector<Design> designs_;
};

/// A copy's module, or else the name of its first node.
std::string copy_label(const Graph& graph, uint32_t begin, uint32_t length);
/// The same for each. Copies in one module are told apart by their first nodes.
std::vector<std::string> copy_labels(const Graph& graph, const Copies& copies);
/// The labels as the subject of a sentence.
std::string subject_of(const std::vector<std::string>& labels);

/// Explains what `chosen` leaves unshared among the blocks of `nodes`, and returns its layers.
std::vector<Layer> explain_graph(NodeSequence& nodes, const Safety& safety, const Confirmed& chosen,
                                 uint32_t min_nodes, Explanations& out);

/// The calls of each marked body, by its number in `table`, as their modules and names.
using MarkedCalls = std::map<uint32_t, std::vector<MismatchSide>>;
/// Explains why marked bodies that look alike are not one.
void explain_marked_bodies(BodyTable& table, const MarkedCalls& calls, Explanations& out);

}  // namespace refold::detail
