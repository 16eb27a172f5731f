// Mismatches, refusals and lists of labels in words.
#include "refold/graph/mismatch.h"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <map>
#include <set>

namespace refold {
namespace {

std::string describe_side(const MismatchSide& side) {
  std::string place = side.node;
  if (!side.module.empty()) place += " in " + side.module;
  if (!side.source.empty()) place += " at " + side.source;
  return place.empty() ? side.value : fmt::format("{} ({})", side.value, place);
}

/// Labels that differ only in their last number.
struct NumberedLabels {
  std::string before;
  std::string after;
  std::set<uint64_t> numbers;
};

std::string describe_runs(const NumberedLabels& labels) {
  std::string runs;
  for (auto first = labels.numbers.begin(); first != labels.numbers.end();) {
    uint64_t last = *first;
    auto next = std::next(first);
    for (; next != labels.numbers.end() && *next == last + 1; ++next) ++last;
    runs += fmt::format("{}{}{}", runs.empty() ? "" : ", ", *first,
                        last == *first ? "" : fmt::format("-{}", last));
    first = next;
  }
  const bool needs_braces = !labels.after.empty() && labels.numbers.size() > 1;
  return labels.before + (needs_braces ? '{' + runs + '}' : runs) + labels.after;
}

}  // namespace

std::string_view to_string(MismatchKind kind) {
  constexpr std::array names = {"operator", "constant", "wiring", "metadata",
                                "aliasing", "settings", "effects"};
  return names.at(static_cast<size_t>(kind));
}

std::string_view to_string(RefusalReason reason) {
  constexpr std::array names = {"writes_input",     "result_aliases_input", "results_alias",
                                "splits_scope",     "unknown_operator",     "failed_node",
                                "data_dependent",   "changes_metadata",     "unsupported_value",
                                "no_results",       "repeated_effect",      "effect_token",
                                "partial_gradient", "storage_offset",       "order_of_draws",
                                "inner_graph",      "later_write"};
  return names.at(static_cast<size_t>(reason));
}

std::string to_string(const Mismatch& mismatch) {
  return fmt::format("{}: {}: {} against {}", to_string(mismatch.kind), mismatch.path,
                     describe_side(mismatch.left), describe_side(mismatch.right));
}

std::string summarize_labels(const std::vector<std::string>& labels) {
  constexpr std::string_view digits = "0123456789";
  std::vector<NumberedLabels> groups;
  std::map<std::pair<std::string, std::string>, size_t> positions;
  for (const std::string& label : labels) {
    if (label.empty()) continue;
    // A number counts if it is a whole component, as in `layers.3.fc1` or `mul_3`.
    size_t begin = label.size();
    size_t end = label.size();
    uint64_t number = 0;
    for (size_t at = label.find_first_of("._"); at != std::string::npos;
         at = label.find_first_of("._", at + 1)) {
      const size_t stop = std::min(label.find_first_not_of(digits, at + 1), label.size());
      const bool is_whole =
          stop > at + 1 && stop - at < 19 && (stop == label.size() || label[stop] == '.');
      if (!is_whole || (label[at + 1] == '0' && stop > at + 2)) continue;
      begin = at + 1;
      end = stop;
      std::from_chars(label.data() + begin, label.data() + end, number);
    }
    const auto [entry, is_new] = positions.try_emplace(
        {label.substr(0, begin), begin == end ? "\n" : label.substr(end)}, groups.size());
    if (is_new) groups.push_back({label.substr(0, begin), label.substr(end)});
    if (begin != end) groups[entry->second].numbers.insert(number);
  }
  std::string text;
  for (const NumberedLabels& group : groups)
    text += (text.empty() ? "" : ", ") + describe_runs(group);
  return text;
}

}  // namespace refold
