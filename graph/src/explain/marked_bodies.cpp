// Each marked body is compared with the closest of those that are called more often or earlier.
#include <fmt/format.h>

#include "explain/explanations.h"

namespace refold::detail {
namespace {

// A module names a call unless it calls several bodies.
std::map<uint32_t, std::vector<std::string>> labels_by_body(const MarkedCalls& calls) {
  std::map<std::string_view, std::set<uint32_t>> called;
  for (const auto& [number, sides] : calls) {
    for (const MismatchSide& side : sides) called[side.module].insert(number);
  }
  std::map<uint32_t, std::vector<std::string>> labels;
  for (const auto& [number, sides] : calls) {
    for (const MismatchSide& side : sides) {
      const bool is_named = !side.module.empty() && called[side.module].size() == 1;
      labels[number].push_back(is_named ? side.module : side.node);
    }
  }
  return labels;
}

}  // namespace

void explain_marked_bodies(BodyTable& table, const MarkedCalls& calls, Explanations& out) {
  out.enter_graph(false);
  const auto labels = labels_by_body(calls);
  std::vector<uint32_t> order;
  order.reserve(calls.size());
  for (const auto& [number, sides] : calls) order.push_back(number);
  std::ranges::stable_sort(order, std::greater(),
                           [&](uint32_t number) { return calls.at(number).size(); });
  std::map<std::string, Design> stages;
  for (size_t at = 1; at < order.size(); ++at) {
    const auto [closest, share] = table.closest(order[at], std::span(order).first(at));
    const BodyTable::Body& body = table.bodies()[order[at]];
    const bool has_one_line =
        body.function != "region" && body.function == table.bodies()[closest].function;
    const std::optional<Difference> mismatch =
        share >= 0.5 || has_one_line ? table.mismatch(closest, order[at]) : std::nullopt;
    if (!mismatch) continue;
    const std::vector<std::string>& odd = labels.at(order[at]);
    const size_t cost = table.program().graph(body.id).nodes().size();
    if (mismatch->property == Property::size && odd.size() > 1) {
      Design& design = stages[body.function];
      design.copies.insert(design.copies.end(), odd.begin(), odd.end());
      design.cost += cost;
    } else {
      out.add_difference(fmt::format("{} {}", mismatch->path, mismatch->left.source), *mismatch,
                         labels.at(closest), odd, cost);
    }
  }
  for (auto& [function, design] : stages) {
    design.summary = fmt::format("{}: {} have other sizes", function, subject_of(design.copies));
    out.add_design(std::move(design));
  }
}

}  // namespace refold::detail
