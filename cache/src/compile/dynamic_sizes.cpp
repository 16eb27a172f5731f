// An extent is dynamic once two compiles have seen two values of it, in this run or an earlier one.
#include "compile/dynamic_sizes.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "compile/extents.h"
#include "refold/logging/channel.h"

namespace refold::detail {
namespace {

void apply_marks(const CallInputs& call, std::set<std::string>& dynamic) {
  for (size_t index = 0; index < call.inputs.size(); ++index) {
    const CallInput& input = call.inputs[index];
    if (input.dynamic_dimensions == 0 && (!input.is_static || dynamic.empty())) continue;
    const std::vector<Extent> extents = extents_of(input, index);
    const size_t sizes = input.kind == CallInput::Kind::size ? 1 : input.meta.sizes.size();
    for (size_t at = 0; at < extents.size(); ++at) {
      if (at < std::min<size_t>(sizes, 64) && (input.dynamic_dimensions >> at & 1) != 0) {
        dynamic.insert(extents[at].source);
      } else if (input.is_static) {
        dynamic.erase(extents[at].source);
      }
    }
  }
}

}  // namespace

DynamicSizes::DynamicSizes(const StackFrame& function, const CompileOptions& options)
    : automatic_(options.automatic_dynamic),
      marked_(options.dynamic_sizes),
      key_(printable(options.profile_key.empty() ? function.file + ':' + function.name
                                                 : options.profile_key)) {
  const char* variable = std::getenv("REFOLD_JOB_ID");
  job_id_ = options.job_id.value_or(variable != nullptr ? variable : "");
  if (automatic_ && !job_id_.empty()) {
    store_ = options.profile_store ? options.profile_store : directory_profile_store();
  }
}

std::set<std::string> DynamicSizes::choose(const CallInputs& call) {
  std::set<std::string> dynamic;
  if (automatic_) {
    use_store([&] { stored_ = store_->load(job_id_).dynamic_sizes[key_]; });
    dynamic = changed_in(call);
    for (const auto* more : {&learnt_, &stored_}) dynamic.insert(more->begin(), more->end());
  }
  apply_marks(call, dynamic);
  dynamic.insert(marked_.begin(), marked_.end());
  return dynamic;
}

void DynamicSizes::choose_more(const CallInputs& more, std::set<std::string>& dynamic) const {
  if (automatic_) dynamic.merge(changed_in(more));
  apply_marks(more, dynamic);
}

bool DynamicSizes::has_changed(const std::string& name, int64_t bits) {
  if (!automatic_ || first_numbers_.try_emplace(name, bits).first->second == bits) return false;
  learnt_.insert(printable(name));
  return true;
}

void DynamicSizes::remember(const CallInputs& call) {
  if (!automatic_) return;
  learnt_.merge(changed_in(call));
  for (size_t index = 0; index < call.inputs.size(); ++index) {
    const CallInput& input = call.inputs[index];
    if (input.is_static) continue;
    for (const Extent& extent : extents_of(input, index)) {
      first_values_.emplace(std::pair(extent.source, input.meta.sizes.size()), extent.value);
    }
  }
  if (!std::ranges::includes(stored_, learnt_)) {
    use_store([&] { store_->merge(job_id_, {.dynamic_sizes = {{key_, learnt_}}}); });
  }
}

std::set<std::string> DynamicSizes::changed_in(const CallInputs& call) const {
  std::set<std::string> changed;
  for (size_t index = 0; index < call.inputs.size(); ++index) {
    const CallInput& input = call.inputs[index];
    if (input.is_static) continue;
    for (const Extent& extent : extents_of(input, index)) {
      const auto first = first_values_.find({extent.source, input.meta.sizes.size()});
      if (first != first_values_.end() && first->second != extent.value &&
          !extent.spans_dimension) {
        changed.insert(extent.source);
      }
    }
  }
  return changed;
}

void DynamicSizes::use_store(const std::function<void()>& step) {
  if (!store_) return;
  try {
    const Phase phase("profile");
    step();
  } catch (const std::exception& error) {
    if (std::exchange(warned_, true)) return;
    warn(fmt::format("compiling {} without the profile of job '{}': {}", key_, job_id_,
                     error.what()));
  }
}

}  // namespace refold::detail
