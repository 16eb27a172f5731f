// The answer of `analyze` and `fold`, and its three forms.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "refold/cache/cache_stats.h"
#include "refold/graph/analysis.h"
#include "refold/graph/constraints.h"
#include "refold/graph/propagate.h"
#include "refold/tools/job.h"

namespace refold::tools {

/// A node that has no results.
struct FailedNode {
  std::string node;
  FailureKind kind = FailureKind::invalid;
  std::string message;
};

/// The calls of one operator from one line that the dispatch cache could not answer.
struct BypassSite {
  std::string op, source;
  BypassReason reason = BypassReason::no_rule;
  uint64_t calls = 0;
};

/// All that is shown of one program. It owns its text.
struct Report {
  /// The file, or another name for the program.
  std::string name;
  /// Where the folded program was written, if it was.
  std::string output;
  Analysis analysis;
  std::vector<ConstraintViolation> constraints;
  std::vector<FailedNode> failures;
  CacheStats cache;
  double load_seconds = 0;
  double propagate_seconds = 0;
  double fold_seconds = 0;
  /// For a module that was traced. The most called first.
  std::vector<BypassSite> bypass_sites{};
};

/// Reads, propagates and folds as one traced compile, and writes `job.output` and `job.html` if
/// they are set; if one cannot be written, neither is. `on_step` is told the name of each step as
/// it begins.
Report run_fold(const Job& job, const std::function<void(std::string_view)>& on_step = {});

/// How the report for people looks.
struct TextStyle {
  bool colour = false;
  /// Otherwise long lists are cut short.
  bool lists_all = false;
};

/// For a terminal. Nothing from the program can act as a control character.
std::string to_text(const Report& report, TextStyle style = {});
/// See docs/cli.md for the fields.
std::string to_json(const Report& report);
/// One page that needs no other file and runs no script.
std::string to_html(const Report& report);

}  // namespace refold::tools
