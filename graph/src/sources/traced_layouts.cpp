// Which traced tensors have strides that rest on a guess at a kernel. The doubt passes from
// arguments to results, until an operator's layout is the same whatever it is given.
#include <algorithm>

#include "sources/trace.h"

namespace refold::detail {

bool Trace::has_known_layout(const Value& value) const {
  return doubted_.empty() || !doubted_.contains(identity(value));
}

void Trace::doubt_layout(const Value& value) {
  if (current(value).is_tensor()) doubted_.insert(identity(value));
}

bool Trace::has_known_layout(const TracedArgument& argument) const {
  return has_known_layout(argument.value_) &&
         std::ranges::all_of(argument.items_,
                             [&](const TracedArgument& item) { return has_known_layout(item); });
}

void Trace::pass_doubt(OpId op, const Tracer::Arguments& arguments, std::span<const Argument> fakes,
                       std::span<const Value> results) {
  const auto [entry, is_new] = layout_sources_.try_emplace(op);
  if (is_new) entry->second = layout_source(*op);
  if (entry->second == LayoutSource::fixed) return;
  const auto is_known = [&](const TracedArgument& argument) { return has_known_layout(argument); };
  if ((doubted_.empty() || std::ranges::all_of(arguments, is_known)) &&
      !depends_on_kernel(entry->second, fakes, mode_.shapes())) {
    return;
  }
  const Schema& schema = op->schema;
  for (size_t at = 0; at < results.size(); ++at) {
    // A result that is written in place keeps the layout that it had.
    const int alias = at < schema.returns.size() ? schema.returns[at].alias_of : -1;
    if (alias >= 0 && schema.parameters[alias].written && is_known(arguments[alias])) continue;
    doubt_layout(results[at]);
  }
}

std::vector<bool> Trace::doubts_about(std::span<const Value> values) const {
  std::vector<bool> doubts;
  doubts.reserve(values.size());
  for (const Value& value : values) doubts.push_back(!has_known_layout(value));
  return doubts;
}

std::vector<Value> Trace::with_doubts(std::vector<Value> values, const std::vector<bool>& doubts) {
  for (size_t at = 0; at < std::min(values.size(), doubts.size()); ++at) {
    if (doubts[at]) doubt_layout(values[at]);
  }
  return values;
}

}  // namespace refold::detail
