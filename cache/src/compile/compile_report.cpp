// Input descriptions in the trace, and dispatch counts in the metrics.
#include "refold/cache/compile_report.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "refold/core/context.h"
#include "refold/logging/channel.h"
#include "refold/logging/metrics.h"
#include "refold/logging/trace.h"

namespace refold {
namespace {

// The bytes of its storage that a tensor reaches in the example input; 0 if that is not known.
uint64_t reached_bytes(ShapeEnv& shapes, const TensorMeta& meta) {
  const auto example = [&](SymInt value) {
    return static_cast<uint64_t>(shapes.hint(shapes.size(value)).value_or(0));
  };
  if (meta.strides.size() != meta.sizes.size()) return 0;
  uint64_t elements = example(meta.offset) + 1;
  for (size_t dim = 0; dim < meta.sizes.size(); ++dim) {
    if (example(meta.sizes[dim]) == 0) return 0;
    elements += (example(meta.sizes[dim]) - 1) * example(meta.strides[dim]);
  }
  return elements * element_bytes(meta.dtype);
}

nlohmann::json tensor_description(const ShapeEnv& shapes, const TensorMeta& meta) {
  const auto size = [&](SymInt value) {
    return value.is_symbolic() ? nlohmann::json(shapes.to_string(value))
                               : nlohmann::json(value.integer());
  };
  const auto sizes = [&](std::span<const SymInt> values) {
    nlohmann::json list = nlohmann::json::array();
    for (const SymInt value : values) list.push_back(size(value));
    return list;
  };
  return {{"ndim", meta.sizes.size()},
          {"dtype", std::string("torch.").append(to_string(meta.dtype))},
          {"device", to_string(meta.device)},
          {"layout", std::string("torch.").append(to_string(meta.layout))},
          {"size", sizes(meta.sizes)},
          {"stride", sizes(meta.strides)},
          {"storage_offset", size(meta.offset)},
          {"requires_grad", meta.requires_grad},
          {"is_inference", meta.inference},
          {"is_conj", meta.conjugate},
          {"is_neg", meta.negative}};
}

void write_input_descriptions(ShapeEnv& shapes, std::span<const NamedTensor> inputs) {
  static std::atomic<uint64_t> next_describer{0};
  const uint64_t describer = next_describer++;
  const auto write = [&](std::string_view kind, size_t id, nlohmann::json description) {
    description["id"] = id;
    description["describer_id"] = describer;
    detail::trace_record(kind,
                         description.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace));
  };

  std::map<StorageId, uint64_t> bytes;
  for (const auto& [name, tensor] : inputs) {
    uint64_t& most = bytes[tensor.storage];
    most = std::max(most, reached_bytes(shapes, shapes.context().meta(tensor.meta)));
  }
  std::map<StorageId, size_t> storages;
  std::map<std::pair<StorageId, MetaId>, size_t> tensors;
  std::set<std::pair<std::string_view, size_t>> sources;
  for (const auto& [name, tensor] : inputs) {
    const auto [storage, new_storage] = storages.emplace(tensor.storage, storages.size());
    if (new_storage) write("describe_storage", storage->second, {{"size", bytes[tensor.storage]}});
    const auto [described, new_tensor] =
        tensors.emplace(std::pair(tensor.storage, tensor.meta), tensors.size());
    if (new_tensor) {
      nlohmann::json description = tensor_description(shapes, shapes.context().meta(tensor.meta));
      description["storage"] = storage->second;
      write("describe_tensor", described->second, std::move(description));
    }
    if (sources.emplace(name, described->second).second) {
      write("describe_source", described->second, {{"source", name}});
    }
  }
}

// The counts that this thread's open `DispatchMetrics` started from, outermost first.
struct OpenCount {
  const Context* context;
  CallCounts* start;
};
thread_local std::vector<OpenCount> open_counts;

// What an inner one has counted, those around it must not count again.
void exclude_from_outer(const Context* context, const CallCounts& before, const CallCounts& now) {
  const auto since = [](uint64_t from, uint64_t to) { return to >= from ? to - from : 0; };
  CallCounts counted{since(before.hits, now.hits), since(before.misses, now.misses)};
  counted.bypasses_by_reason[0] = since(before.bypasses(), now.bypasses());
  for (const OpenCount& outer : open_counts) {
    if (outer.context == context) *outer.start += counted;
  }
}

void add_dispatch_counts(const CallCounts& before, const CallCounts& now) {
  // A count is lower than before if the statistics were reset.
  const auto add = [](std::string_view field, uint64_t from, uint64_t to) {
    metrics::increment(field, static_cast<int64_t>(to >= from ? to - from : to));
  };
  add("dispatch_cache_hits", before.hits, now.hits);
  add("dispatch_cache_misses", before.misses, now.misses);
  add("dispatch_cache_bypasses", before.bypasses(), now.bypasses());
}

}  // namespace

void trace_inputs(ShapeEnv& shapes, std::span<const NamedTensor> inputs) {
  detail::trace_safely([&] { write_input_descriptions(shapes, inputs); });
}

DispatchMetrics::DispatchMetrics(Context& context) : cache_(context) {
  if (metrics::active()) at_start_ = cache_.stats();
  open_counts.push_back({&context, &at_start_});
}

DispatchMetrics::~DispatchMetrics() {
  const auto own = std::ranges::find(open_counts, &at_start_, &OpenCount::start);
  if (own == open_counts.end()) return;
  const Context* context = own->context;
  open_counts.erase(own);
  if (!metrics::active()) return;
  try {
    const CallCounts now = cache_.stats();
    exclude_from_outer(context, at_start_, now);
    add_dispatch_counts(at_start_, now);
  } catch (const UsageError& error) {
    warn(error.what());
  }
}

}  // namespace refold
