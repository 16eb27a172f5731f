// The answer of `analyze` and `fold`, and its three forms.
#pragma once

#include <functional>
#include <span>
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

/// One step of a compile.
struct TimedPhase {
  std::string name;
  double seconds = 0;
};

/// Where the code of a part came from.
enum class PartOrigin : uint8_t { compiled, disk_cache, earlier_graph };

/// What a compiler made one function of: a body, a stretch between calls, or the whole graph.
struct CompiledPart {
  /// A body's id, or else the modules that it holds.
  std::string name;
  /// Those that the compiler was given. For a function of an earlier graph, none.
  uint64_t nodes = 0;
  double seconds = 0;
  PartOrigin origin = PartOrigin::compiled;
  /// For each call, its first node in the root and the one after its last.
  std::vector<std::pair<uint32_t, uint32_t>> runs;
};

/// What happened to a graph besides its plan.
struct History {
  /// In order.
  std::vector<TimedPhase> phases;
  std::vector<CompiledPart> parts;
  /// The reason for each time that the graph took a slower way, or that something in it was
  /// compiled again.
  std::vector<std::string> fallbacks, recompiles;
  /// False if no sharing was asked for, as in a flat export.
  bool is_folded = true;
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
  History history{};
};

namespace detail {

/// Adds the history. Where it has parts, their nodes and the calls of bodies become `nodes_left`,
/// and the causes are ranked by seconds.
void add_history(Report& report, History history);

/// For a large graph with repeated modules that shares almost nothing, the main cause. Else empty.
std::string why_little_is_shared(const Report& report);

/// The line that ends the graph on the `hierarchical_compile` channel.
std::string summary_line(const Report& report);

/// The graphs of one run as one summary, and as one page.
std::string to_text(std::span<const Report* const> reports);
std::string to_html(std::span<const Report* const> reports);

}  // namespace detail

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
