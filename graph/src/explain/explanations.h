// Why copies are not shared, gathered so that one cause gives one entry.
#pragma once

#include "compare/body_table.h"
#include "refold/graph/plan.h"
#include "regions/confirm.h"

namespace refold::detail {

class Explanations {
 public:
  /// `cause` tells causes with one path apart, such as by their source line.
  void add_difference(const std::string& cause, const Difference& mismatch,
                      std::span<const std::string> left_copies,
                      std::span<const std::string> right_copies, uint64_t cost);
  void add_refusal(const NodeSequence& nodes, const KeptOut& kept, uint64_t cost, bool shrunk);

  /// Words them, orders them by cost and logs them.
  void finish(const FoldOptions& options, Plan& plan) &&;

 private:
  std::vector<NearMiss> differences_;
  std::map<std::string, size_t> difference_numbers_;
  std::map<std::pair<size_t, std::string>, size_t> variant_numbers_;
  std::vector<Refusal> refusals_;
  std::map<std::string, size_t> refusal_numbers_;
};

/// A copy's module, or else the name of its first node.
std::string copy_label(const Graph& graph, uint32_t begin, uint32_t length);

/// Explains what `chosen` leaves unshared among the runs of `nodes` that have the same operators.
void explain_families(NodeSequence& nodes, const Safety& safety, const Confirmed& chosen,
                      uint32_t min_nodes, Explanations& out);

/// The calls of each marked body, by its number in `table`, as labels.
using MarkedCalls = std::map<uint32_t, std::vector<std::string>>;
/// Explains why marked bodies that look alike are not one.
void explain_marked_bodies(BodyTable& table, const MarkedCalls& calls, Explanations& out);

}  // namespace refold::detail
