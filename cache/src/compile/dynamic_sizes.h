// Decides which extents of a function's inputs are symbolic, and keeps its profile up to date.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "refold/cache/compiled_function.h"

namespace refold::detail {

class DynamicSizes {
 public:
  DynamicSizes(const StackFrame& function, const CompileOptions& options);

  /// The sources to make symbolic in a compile of `call`.
  std::set<std::string> choose(const CallInputs& call);
  /// Adds those of further inputs.
  void choose_more(const CallInputs& more, std::set<std::string>& dynamic) const;
  /// Whether this number has had other bits. If so, it stays dynamic.
  bool has_changed(const std::string& name, int64_t bits);
  /// False if it was known, or if nothing turns dynamic by itself.
  bool learn(const std::string& source) { return automatic_ && learnt_.insert(source).second; }
  /// Notes that `call` was compiled, and saves what it made dynamic.
  void remember(const CallInputs& call);

 private:
  std::set<std::string> changed_in(const CallInputs& call) const;
  void use_store(const std::function<void()>& step);

  bool automatic_;
  std::set<std::string> marked_;
  std::set<std::string> learnt_;
  // By source and rank: dimension 0 of a matrix says nothing about dimension 0 of a vector.
  std::map<std::pair<std::string, size_t>, int64_t> first_values_;
  std::map<std::string, int64_t> first_numbers_;

  std::string job_id_;
  std::string key_;
  std::shared_ptr<ProfileStore> store_;  // Null without a job id.
  std::set<std::string> stored_;
  bool warned_ = false;
};

}  // namespace refold::detail
