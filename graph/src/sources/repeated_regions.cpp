// Calling a traced region again without its callback.
//
// The callback could have branched on anything that it was able to see: the settings, and each
// input's metadata, value, aliasing and contents. So all of those must be as they were. The results
// then come from one `invoke_subgraph` call on the mode, which is a hit from the second repeat on.
#include <fmt/format.h>

#include <algorithm>

#include "refold/core/run_rule.h"
#include "sources/trace.h"

namespace refold::detail {
namespace {

bool is_same_to_a_callback(const Argument& a, const Argument& b) {
  if (a.kind() != b.kind()) return false;
  if (a.is_tensor()) return a.tensor().meta == b.tensor().meta;
  return a.is_symbolic_scalar() ? a.expr() == b.expr() : a == b;
}

std::string with_layout(const Argument& value, const ShapeEnv& shapes) {
  if (!value.is_tensor()) return to_string(value, shapes);
  const TensorMeta& meta = shapes.context().meta(value.tensor().meta);
  const std::vector<Argument> strides(meta.strides.begin(), meta.strides.end());
  return fmt::format("{} on {} with strides {} and offset {}{}{}{}{}", to_string(value, shapes),
                     to_string(meta.device), to_string(Argument::list(strides), shapes),
                     to_string(Argument(meta.offset), shapes),
                     meta.requires_grad ? ", requires_grad" : "",
                     meta.conjugate ? ", conjugate" : "", meta.negative ? ", negative" : "",
                     meta.inference ? ", inference" : "");
}

// For each input, the first one with its storage.
std::vector<size_t> storage_owners(std::span<const Argument> inputs) {
  std::map<StorageId, size_t> first;
  std::vector<size_t> owners;
  for (const Argument& input : inputs) {
    const size_t own = owners.size();
    owners.push_back(
        input.is_tensor() ? first.try_emplace(input.tensor().storage, own).first->second : own);
  }
  return owners;
}

}  // namespace

bool Trace::is_constant(const Argument& value) {
  return value.is_tensor() && began_as_constant(value.tensor().storage);
}

TracedRegion Trace::last_region() const {
  require_unfinished();
  if (last_region_ == 0) throw UsageError("no region has been traced yet");
  return TracedRegion(last_region_);
}

std::vector<Value> Trace::EndedRegion::inputs_with(std::span<const Value> operands) const {
  std::vector<Value> inputs(operands.begin(), operands.end());
  inputs.insert(inputs.end(), captured.begin(), captured.end());
  return inputs;
}

std::string Trace::why_not_repeat(const TracedRegion& region,
                                  std::span<const Value> operands) const {
  require_unfinished();
  const auto found = regions_.find(region.serial_);
  if (found == regions_.end()) throw UsageError("the region comes from another tracer");
  const EndedRegion& first = found->second;
  const size_t count = first.examples.size() - first.captured.size();
  if (operands.size() != count)
    return fmt::format("it took {} operands, and now has {}", count, operands.size());
  if (mode_.settings_id() != first.settings)
    return "the settings, such as grad mode or autocast, are not those that it was traced under";
  for (const Value& value : first.captured) {
    if (value.graph_ != 0 && std::ranges::count(open_, value.graph_, &OpenGraph::serial) == 0)
      return "it captured a value of a region that has ended since";
  }

  ShapeEnv& shapes = mode_.shapes();
  const std::vector<Value> inputs = first.inputs_with(operands);
  const std::vector<Argument> fakes = currents(inputs);
  const std::vector<size_t> owners = storage_owners(fakes);
  const std::vector<size_t> first_owners = storage_owners(first.examples);
  const auto name = [&](size_t at) {
    return at < count ? fmt::format("operand {}", at)
                      : fmt::format("the captured {}", name_of(inputs[at]));
  };
  for (size_t at = 0; at < inputs.size(); ++at) {
    const Argument before = shapes.canonical(first.examples[at]);
    const Argument now = shapes.canonical(fakes[at]);
    if (!is_same_to_a_callback(before, now)) {
      return fmt::format("{} was {}, and is now {}", name(at), with_layout(before, shapes),
                         with_layout(now, shapes));
    }
    if (owners[at] != first_owners[at]) {
      return owners[at] != at
                 ? fmt::format("{} now shares storage with {}", name(at), name(owners[at]))
                 : fmt::format("{} no longer shares storage with {}", name(at),
                               name(first_owners[at]));
    }
    if (!has_known_layout(inputs[at]) && !first.doubted_inputs[at])
      return fmt::format("the strides of {} were known, and now depend on a kernel", name(at));
    if (first.reads_constants && is_constant(before))
      return fmt::format("it may have read the contents of {}, which was a constant", name(at));
  }
  return {};
}

std::vector<Value> Trace::repeat(const TracedRegion& region, std::span<const Value> operands) {
  const std::string objection = why_not_repeat(region, operands);
  const EndedRegion& first = regions_.at(region.serial_);
  if (!objection.empty())
    throw UsageError(
        fmt::format("the region {} cannot be repeated: {}", first.function, objection));
  const std::vector<Value> inputs = first.inputs_with(operands);
  std::vector<Argument> arguments{program_.subgraph(first.body)};
  for (const Value& input : inputs) arguments.push_back(current(input));
  const CallResult& result = mode_.call(invoke_subgraph(), arguments);
  constants_read_ += first.reads_constants ? 1 : 0;
  std::vector<Value> results = add_call(first.body, inputs, result);
  bodies_.note_reuse(first.function, first.body);
  return with_doubts(std::move(results), first.doubted_results);
}

}  // namespace refold::detail
