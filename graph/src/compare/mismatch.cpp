// Mismatches, refusals and lists of labels in words.
#include "refold/graph/mismatch.h"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <map>
#include <set>

#include "refold/graph/labels.h"

namespace refold {
namespace {

std::string describe_side(const MismatchSide& side) {
  std::string place = side.node;
  if (!side.module.empty()) place += " in " + side.module;
  if (!side.source.empty()) place += " at " + side.source;
  return place.empty() ? side.value : fmt::format("{} ({})", side.value, place);
}

/// Labels that differ only in one number.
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

// A number counts if it ends a component, as in `3`, `layers.3.fc1` or `mul_3`.
std::vector<std::pair<size_t, size_t>> numbers_in(const std::string& label) {
  std::vector<std::pair<size_t, size_t>> found;
  for (size_t at = 0; at < label.size(); ++at) {
    if (at > 0 && label[at - 1] != '.' && label[at - 1] != '_') continue;
    const size_t stop = std::min(label.find_first_not_of("0123456789", at), label.size());
    const bool is_whole =
        stop > at && stop - at < 18 && (stop == label.size() || label[stop] == '.');
    if (is_whole && (label[at] != '0' || stop == at + 1)) found.emplace_back(at, stop);
  }
  return found;
}

// With runs of the number that has `skipped` others after it, or else of the first.
std::string joined(const std::vector<std::string>& labels, size_t skipped) {
  std::vector<NumberedLabels> groups;
  std::map<std::pair<std::string, std::string>, size_t> positions;
  for (const std::string& label : labels) {
    if (label.empty()) continue;
    const auto numbers = numbers_in(label);
    const auto [begin, end] = numbers.empty()
                                  ? std::pair(label.size(), label.size())
                                  : numbers[numbers.size() - std::min(skipped + 1, numbers.size())];
    const auto [entry, is_new] = positions.try_emplace(
        {label.substr(0, begin), begin == end ? "\n" : label.substr(end)}, groups.size());
    if (is_new) groups.push_back({label.substr(0, begin), label.substr(end)});
    uint64_t number = 0;
    std::from_chars(label.data() + begin, label.data() + end, number);
    if (begin != end) groups[entry->second].numbers.insert(number);
  }
  std::string text;
  for (const NumberedLabels& group : groups)
    text += (text.empty() ? "" : ", ") + describe_runs(group);
  return text;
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
  constexpr size_t most_numbers_tried = 3;
  std::string shortest = joined(labels, 0);
  for (size_t skipped = 1; skipped < most_numbers_tried; ++skipped) {
    if (shortest.find(',') == std::string::npos) break;
    std::string other = joined(labels, skipped);
    if (other.size() < shortest.size()) shortest = std::move(other);
  }
  return shortest;
}

void detail::remove_repeats(std::vector<std::string>& labels) {
  std::set<std::string> seen;
  std::erase_if(labels, [&](const std::string& label) { return !seen.insert(label).second; });
}

std::string detail::brief_labels(std::vector<std::string> labels, size_t width) {
  remove_repeats(labels);
  const size_t count = labels.size();
  std::string text = summarize_labels(labels);
  while (text.size() > width && labels.size() > 1) {
    labels.resize(labels.size() * 3 / 4);
    text = summarize_labels(labels);
  }
  return labels.size() == count ? text : fmt::format("{} and {} more", text, count - labels.size());
}

}  // namespace refold
