// Each marked body is compared with the closest of those that are called more often or earlier.
#include <fmt/format.h>

#include "explain/explanations.h"

namespace refold::detail {

void explain_marked_bodies(BodyTable& table, const MarkedCalls& calls, Explanations& out) {
  std::vector<uint32_t> order;
  order.reserve(calls.size());
  for (const auto& [number, labels] : calls) order.push_back(number);
  std::ranges::stable_sort(order, std::greater(),
                           [&](uint32_t number) { return calls.at(number).size(); });
  for (size_t at = 1; at < order.size(); ++at) {
    const auto [closest, share] = table.closest(order[at], std::span(order).first(at));
    const BodyTable::Body& body = table.bodies()[order[at]];
    const bool has_one_line =
        body.function != "region" && body.function == table.bodies()[closest].function;
    const std::optional<Difference> mismatch =
        share >= 0.5 || has_one_line ? table.mismatch(closest, order[at]) : std::nullopt;
    if (!mismatch) continue;
    out.add_difference(fmt::format("{} {}", mismatch->path, mismatch->left.source), *mismatch,
                       calls.at(closest), calls.at(order[at]),
                       table.program().graph(body.id).nodes().size());
  }
}

}  // namespace refold::detail
