// The command line's syntax.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "refold/tools/job.h"

namespace refold::tools {

/// `reply` is for `--help` and its kin, which only print `Invocation::reply`.
enum class Command { reply, analyze, propagate, fold, inline_calls, diff, print, ops };

struct Invocation {
  Command command = Command::reply;
  std::string reply;
  Job job;
  /// The second file of `diff`.
  std::string other_file;
  std::optional<std::string> logs;
  size_t repeat = 1;
  bool json = false;
  bool all = false;
  bool no_locations = false;
  bool stacks = false;
};

/// Throws `UsageError`.
Invocation parse_arguments(int argc, const char* const* argv);

}  // namespace refold::tools
