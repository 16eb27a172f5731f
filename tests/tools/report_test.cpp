// The summary and the page of several graphs.
#include "refold/tools/report.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace refold::tools {
namespace {

/// Each is slower than the one before, and every second one has something to explain.
std::vector<Report> compiles(size_t count) {
  std::vector<Report> reports(count);
  for (size_t at = 0; at < count; ++at) {
    reports[at].name = "step [0/" + std::to_string(at) + "]";
    reports[at].analysis.nodes = 1;
    reports[at].history.phases = {{"compile", static_cast<double>(at + 1)}};
    if (at % 2 == 1) reports[at].history.recompiles = {"a size changed"};
  }
  return reports;
}

/// Where each report is first named, for those that are.
std::vector<size_t> places(const std::vector<Report>& reports,
                           std::string (*show)(std::span<const Report* const>)) {
  std::vector<const Report*> all;
  all.reserve(reports.size());
  for (const Report& report : reports) all.push_back(&report);
  const std::string shown = show(all);
  std::vector<size_t> found;
  for (const Report& report : reports) {
    if (const size_t at = shown.find(report.name); at != std::string::npos) found.push_back(at);
  }
  return found;
}

TEST(Summary, ListsCompilesInOrder) {
  const std::vector<size_t> found = places(compiles(5), detail::to_text);
  EXPECT_EQ(found.size(), 5);
  EXPECT_TRUE(std::ranges::is_sorted(found));
}

TEST(Page, ListsTheSlowestCompilesInOrder) {
  const std::vector<Report> reports = compiles(500);
  const std::vector<size_t> found = places(reports, detail::to_html);
  EXPECT_THAT(found.size(), testing::AllOf(testing::Gt(1), testing::Lt(500)));
  EXPECT_TRUE(std::ranges::is_sorted(found));
}

}  // namespace
}  // namespace refold::tools
