#include "json_report.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "phrases.h"

namespace refold::tools {
namespace {

using Json = nlohmann::ordered_json;

// All outside ASCII is escaped, so that no name can drive a terminal.
std::string dumped(const Json& value) {
  return value.dump(-1, ' ', true, Json::error_handler_t::replace);
}

template <class Items, class Convert>
Json array_of(const Items& items, const Convert& convert) {
  Json array = Json::array();
  for (const auto& item : items) array.push_back(convert(item));
  return array;
}

Json counts_json(const CallCounts& counts) {
  Json bypasses = Json::object();
  for (size_t reason = 0; reason < bypass_reason_count; ++reason) {
    const uint64_t count = counts.bypasses_by_reason[reason];
    if (count > 0) bypasses[std::string(to_string(static_cast<BypassReason>(reason)))] = count;
  }
  return {{"hits", counts.hits}, {"misses", counts.misses}, {"bypasses", bypasses}};
}

Json cache_json(const CacheStats& stats) {
  Json cache = counts_json(stats);
  cache["operators"] = array_of(stats.by_operator, [](const OperatorCounts& counts) {
    Json entry{{"op", counts.op}};
    entry.update(counts_json(counts));
    return entry;
  });
  return cache;
}

Json bypass_site_json(const BypassSite& site) {
  return {{"op", site.op},
          {"source", site.source},
          {"reason", to_string(site.reason)},
          {"calls", site.calls}};
}

Json side_json(const MismatchSide& side) {
  return {
      {"node", side.node}, {"module", side.module}, {"source", side.source}, {"value", side.value}};
}

Json mismatch_json(const Mismatch& mismatch) {
  return {{"kind", to_string(mismatch.kind)},
          {"path", mismatch.path},
          {"left", side_json(mismatch.left)},
          {"right", side_json(mismatch.right)}};
}

Json near_miss_json(const NearMiss& miss) {
  Json entry = mismatch_json(miss.mismatch);
  entry["variants"] = array_of(miss.variants, [](const Variant& variant) {
    return Json{{"value", variant.value}, {"copies", variant.copies}};
  });
  entry["cost"] = miss.cost;
  entry["summary"] = miss.summary;
  entry["advice"] = miss.advice;
  entry["others"] = array_of(miss.others, mismatch_json);
  entry["spreads_to"] = miss.spreads_to;
  entry["seconds"] = miss.seconds;
  return entry;
}

Json refusal_json(const Refusal& refusal) {
  return {{"reason", to_string(refusal.reason)},
          {"op", refusal.where.value},
          {"node", refusal.where.node},
          {"module", refusal.where.module},
          {"source", refusal.where.source},
          {"copies", refusal.copies},
          {"shrunk", refusal.shrunk},
          {"cost", refusal.cost},
          {"summary", refusal.summary},
          {"advice", refusal.advice},
          {"seconds", refusal.seconds}};
}

Json design_json(const Design& design) {
  return {{"summary", design.summary}, {"copies", design.copies}, {"cost", design.cost}};
}

Json part_json(const CompiledPart& part) {
  return {{"name", part.name},
          {"nodes", part.nodes},
          {"calls", part.runs.size()},
          {"seconds", part.seconds},
          {"origin", to_string(part.origin)}};
}

Json body_json(const Body& body) {
  return {{"id", body.id},
          {"nodes", body.nodes},
          {"calls", body.calls.size()},
          {"modules", modules_of(body)},
          {"depth", body.depth},
          {"marked", body.marked}};
}

Json constraint_json(const ConstraintViolation& violation) {
  return {{"kind", to_string(violation.kind)},
          {"symbol", violation.symbol},
          {"input", violation.input},
          {"dimension", violation.dimension < 0 ? Json() : Json(violation.dimension)},
          {"guard", violation.guard},
          {"op", violation.op},
          {"module", violation.module},
          {"source", violation.source},
          {"stack", violation.stack},
          {"declaration", violation.declaration}};
}

Json value_json(const NamedValue& named, const ShapeEnv& shapes) {
  if (named.failure != nullptr)
    return {{"kind", to_string(named.failure->kind)}, {"error", named.failure->message}};
  const Argument& value = named.value;
  const auto size_json = [&](SymInt size) {
    return size.is_symbolic() ? Json(shapes.to_string(size)) : Json(size.integer());
  };
  if (value.is_tensor()) {
    const TensorMeta& meta = shapes.context().meta(value.tensor().meta);
    return {{"dtype", to_string(meta.dtype)},
            {"shape", array_of(meta.sizes, size_json)},
            {"stride", array_of(meta.strides, size_json)},
            {"offset", size_json(meta.offset)},
            {"alias", named.alias.empty() ? Json() : Json(named.alias)},
            {"device", to_string(meta.device)},
            {"requires_grad", meta.requires_grad}};
  }
  if (value.is_none()) return {{"value", nullptr}};
  if (value.kind() == ArgumentKind::integer) return {{"value", value.integer()}};
  if (value.kind() == ArgumentKind::boolean) return {{"value", value.boolean()}};
  if (value.kind() == ArgumentKind::floating && std::isfinite(value.floating()))
    return {{"value", value.floating()}};
  return {{"value", to_string(value, shapes)}};
}

}  // namespace

std::vector<NamedValue> named_values(const Propagation& run) {
  const Graph& root = run.program.root();
  std::unordered_map<StorageId, std::string_view> first_with_storage;
  std::vector<NamedValue> values;
  const auto add = [&](ValueId id) {
    NamedValue named{root.label(id).name,
                     run.program.mode().shapes().canonical(run.facts.value(id))};
    if (named.name.empty()) return;
    if (root.producer(id) != no_node) named.failure = run.facts.failure(root.producer(id));
    if (named.value.is_tensor()) {
      const auto [first, is_new] =
          first_with_storage.emplace(named.value.tensor().storage, named.name);
      if (!is_new) named.alias = first->second;
    }
    values.push_back(named);
  };
  for (const ValueId input : root.inputs()) add(input);
  for (const Node& node : root.nodes()) {
    for (uint32_t at = 0; at < node.result_count; ++at) add(node.result(at));
  }
  return values;
}

std::string to_json(const Propagation& run) {
  // An ordered object looks each key up in a list, so this large one is written as text.
  std::string values;
  for (const NamedValue& named : named_values(run)) {
    values += (values.empty() ? "" : ",") + dumped(named.name) + ':' +
              dumped(value_json(named, run.program.mode().shapes()));
  }
  Json seconds{{"load", run.load_seconds}, {"propagate", run.first_seconds}};
  if (run.warm_seconds) seconds["warm"] = *run.warm_seconds;
  const Json failures = array_of(run.facts.failures, [&](const Failure& failure) {
    return Json{{"node", run.program.root().display_name(failure.node)},
                {"kind", to_string(failure.kind)},
                {"error", failure.message}};
  });
  return R"({"values":{)" + values + "}," +
         dumped({{"failures", failures}, {"cache", cache_json(run.cache)}, {"seconds", seconds}})
             .substr(1) +
         '\n';
}

std::string to_json(const Report& report) {
  const Analysis& analysis = report.analysis;
  const Json failures = array_of(report.failures, [](const FailedNode& failure) {
    return Json{
        {"node", failure.node}, {"kind", to_string(failure.kind)}, {"error", failure.message}};
  });
  Json phases = Json::object();
  for (const TimedPhase& phase : report.history.phases) phases[phase.name] = phase.seconds;
  return dumped({{"name", report.name},
                 {"nodes", analysis.nodes},
                 {"nodes_left", analysis.nodes_left},
                 {"bodies", array_of(analysis.bodies, body_json)},
                 {"mismatches", array_of(analysis.mismatches, near_miss_json)},
                 {"refusals", array_of(analysis.refusals, refusal_json)},
                 {"designs", array_of(analysis.designs, design_json)},
                 {"phases", phases},
                 {"parts", array_of(report.history.parts, part_json)},
                 {"fallbacks", report.history.fallbacks},
                 {"recompiles", report.history.recompiles},
                 {"constraints", array_of(report.constraints, constraint_json)},
                 {"failures", failures},
                 {"declared_pure", analysis.declared_pure},
                 {"cache", cache_json(report.cache)},
                 {"bypass_sites", array_of(report.bypass_sites, bypass_site_json)},
                 {"seconds",
                  {{"load", report.load_seconds},
                   {"propagate", report.propagate_seconds},
                   {"fold", report.fold_seconds}}}}) +
         '\n';
}

std::string difference_json(const std::optional<Mismatch>& mismatch) {
  return dumped(
             {{"equal", !mismatch}, {"mismatch", mismatch ? mismatch_json(*mismatch) : Json()}}) +
         '\n';
}

std::string operators_json(std::span<const OpId> operators) {
  const auto entry = [](OpId op) {
    const auto name_of = [](const Parameter& parameter) { return parameter.name; };
    return Json{{"name", op->name()},
                {"parameters", array_of(op->schema.parameters, name_of)},
                {"results", op->schema.returns.size()}};
  };
  return dumped({{"operators", array_of(operators, entry)}}) + '\n';
}

std::string object_json(std::initializer_list<std::pair<const char*, std::string>> texts,
                        std::initializer_list<std::pair<const char*, uint64_t>> numbers) {
  Json object = Json::object();
  for (const auto& [key, text] : texts) object[key] = text;
  for (const auto& [key, number] : numbers) object[key] = number;
  return dumped(object) + '\n';
}

}  // namespace refold::tools
