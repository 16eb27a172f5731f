// The route of a call: a hit, a miss that is stored, or a bypass that is counted and remembered.
//
// `call` handles a plain hit and nothing else. Every other call starts again in `dispatch`.
#include "dispatch/dispatcher.h"

#include <fmt/format.h>

#include <algorithm>

#include "dispatch/failed_call.h"
#include "refold/logging/channel.h"

namespace refold {
namespace detail {
namespace {

constexpr size_t usual_result_count = 64;

size_t count_list_items(std::span<const Argument> arguments) {
  size_t count = 0;
  for (const Argument& argument : arguments) {
    if (argument.is_list()) count += argument.items().size() + count_list_items(argument.items());
  }
  return count;
}

// Moves the items of the lists in `buffer[first, last)` into the room at the buffer's end. With
// `marked`, it also gives each symbolic scalar its position as its origin, in the key's order.
void own_lists(std::vector<Argument>& buffer, size_t first, size_t last, size_t* marked) {
  for (size_t at = first; at < last; ++at) {
    Argument& argument = buffer[at];
    if (argument.is_list()) {
      const std::span<const Argument> items = argument.items();
      const size_t start = buffer.size();
      buffer.insert(buffer.end(), items.begin(), items.end());
      argument = Argument::list(std::span(buffer).subspan(start));
      own_lists(buffer, start, buffer.size(), marked);
    } else if (marked != nullptr && argument.is_symbolic_scalar()) {
      argument = Argument::symbolic(argument.kind(), argument.expr(),
                                    SymIntOutputStub::marker((*marked)++));
    }
  }
}

// The arguments as a rule takes them. Those of a higher-order call are always copied, since they
// may view the last call's results, which the calls in its body overwrite.
std::span<const Argument> complete_arguments(const Operator& op,
                                             std::span<const Argument> arguments, bool mark_origins,
                                             std::vector<Argument>& buffer) {
  const std::vector<Argument>& defaults = op.schema.defaults;
  const bool deep = mark_origins || op.higher_order != HigherOrder::no;
  if (!deep && arguments.size() >= defaults.size()) return arguments;
  if (arguments.size() < op.schema.required) {
    buffer = bind_arguments(op, arguments, {});
  } else {
    buffer.assign(arguments.begin(), arguments.end());
    for (size_t at = arguments.size(); at < defaults.size(); ++at) buffer.push_back(defaults[at]);
  }
  const size_t count = buffer.size();
  if (deep) {
    buffer.reserve(count + count_list_items(buffer));
    size_t marked = 0;
    own_lists(buffer, 0, count, mark_origins ? &marked : nullptr);
  }
  return std::span(buffer).first(count);
}

std::string describe(const Recipe& recipe, const ShapeEnv& shapes) {
  std::string text;
  for (const ResultStub& stub : recipe.results) {
    text += (text.empty() ? "" : ", ") + to_string(stub.value, shapes);
    if (!stub.value.is_tensor()) continue;
    const TensorMeta& meta = shapes.context().meta(stub.value.tensor().meta);
    text += " strides";
    for (const SymInt stride : meta.strides) text += " " + shapes.to_string(stride);
    text += " offset " + shapes.to_string(meta.offset);
    if (stub.source == ResultStub::Source::argument_storage) {
      text += fmt::format(" viewing tensor {}", stub.position);
    }
  }
  return fmt::format("({}) with {} writes", text, recipe.written.size());
}

}  // namespace

Dispatcher::Dispatcher(FakeMode& mode)
    : mode_(mode),
      cache_(CacheState::of(mode.context())),
      tag_(mode.context(), constants_),
      storages_{tag_.bits(), &cache_.storage_counter},
      local_epoch_(mode.shapes().epoch()),
      outermost_{DispatchKey(tag_.bits(), constants_)},
      values_(usual_result_count),
      written_(usual_result_count) {
  cache_.attach(local_table_);
}

Dispatcher::~Dispatcher() { cache_.detach(local_table_); }

[[gnu::always_inline]] inline void Dispatcher::replay(Entry& entry, const KeyView& key) {
  using Source = ResultStub::Source;
  ++entry.counts->hits;
  entry.was_used = true;
  if (entry.result_count > usual_result_count && entry.result_count > values_.size()) [[unlikely]] {
    values_.resize(entry.result_count);
  }
  const uint64_t first_new = storages_.mode_bits | (cache_.storage_counter + 2);
  cache_.storage_counter += 2 * uint64_t{entry.new_storages};

  Argument* value = values_.data();
  set_result({value, entry.result_count}, {}, entry.effects, false);
  for (const ResultStub& stub : entry.results()) {
    if (stub.source == Source::new_storage) {
      *value++ = FakeTensor{stub.value.tensor().meta, StorageId{first_new + 2 * stub.position}};
    } else if (stub.source == Source::argument_storage) {
      *value++ = FakeTensor{stub.value.tensor().meta, key.storages[stub.position]};
    } else if (stub.source == Source::argument_origin) {
      *value++ = SymIntOutputStub::for_caller(stub.value, stub.position, key);
    } else {
      *value++ = stub.value;
    }
  }

  if (entry.written_count == 0) [[likely]]
    return;
  if (entry.written_count > written_.size()) written_.resize(entry.written_count);
  StorageId* written = written_.data();
  result_.written.view({written, entry.written_count});
  for (const uint32_t position : entry.written()) {
    const StorageId storage = key.storages[position];
    *written++ = storage;
    if (began_as_constant(storage)) constants_.drop(storage);
  }
}

[[gnu::always_inline]] inline const CallResult& Dispatcher::replay_one_tensor(Entry& entry,
                                                                              const KeyView& key) {
  ++entry.counts->hits;
  entry.was_used = true;
  const ResultStub& stub = entry.results().front();
  const StorageId storage =
      entry.new_storages != 0 ? storages_.fresh() : key.storages[stub.position];
  one_value_ = FakeTensor{stub.value.tensor().meta, storage};
  return one_result_;
}

[[gnu::always_inline]] inline const CallResult& Dispatcher::call(
    OpId op, std::span<const Argument> arguments) {
  ShortKey buffers;
  KeyView key;
  if (op != nullptr && body_log_ == nullptr && cache_.enabled && !cache_.crosscheck &&
      !channels::ops.enabled() && local_epoch_ == mode_.shapes().epoch() &&
      buffers.build(*op, settings_id_, storages_.mode_bits, arguments, key)) [[likely]] {
    Entry* const entry = table_for(key).find(key);
    if (entry != nullptr && entry->is_one_tensor) [[likely]]
      return replay_one_tensor(*entry, key);
    if (entry != nullptr && !entry->bypass) {
      replay(*entry, key);
      return result_;
    }
  }
  return dispatch(op, arguments);
}

[[gnu::noinline]] const CallResult& Dispatcher::dispatch(OpId op,
                                                         std::span<const Argument> arguments) {
  if (op == nullptr) throw UsageError("the operator is null; get_operator says why one is missing");
  if (channels::ops.enabled()) log_call(*op, arguments);
  Scratch& scratch = current_scratch();
  drop_stale_entries();
  with_rollback(mode_, *op, [&] {
    if (!op->has_rule()) throw_no_rule(op->name());
    if (cache_.enabled && rechecking_ == 0 && op->cacheable &&
        scratch.key.build(*op, settings_id_, arguments)) {
      call_keyed(*op, arguments, scratch);
    } else {
      call_uncached(*op, arguments, scratch);
    }
  });
  if (body_log_ != nullptr) add_result_to_body_log();
  return result_;
}

void Dispatcher::call_uncached(const Operator& op, std::span<const Argument> arguments,
                               Scratch& scratch) {
  const bool all_ours = check_ownership(op, arguments);
  const std::optional<Verdict> verdict =
      compute(op, complete_arguments(op, arguments, false, scratch.arguments), scratch.outcome);
  if (verdict && body_log_ != nullptr) note_in_body(op, *verdict);
  if (!all_ours || !op.cacheable || (cache_.enabled && rechecking_ == 0)) {
    const Verdict no_key{all_ours ? BypassReason::uncacheable : BypassReason::foreign_tensor};
    if (body_log_ != nullptr) note_in_body(op, no_key);
    if (cache_.enabled) note_bypass(op, no_key, BypassStage::key);
  }
  publish(scratch.outcome);
}

void Dispatcher::call_keyed(const Operator& op, std::span<const Argument> arguments,
                            Scratch& scratch) {
  const DispatchKey& key = scratch.key;
  Entry* const entry = table_for(key).find(key);
  if (entry != nullptr && !entry->bypass && !cache_.crosscheck) return replay(*entry, key);

  // The entry is copied, since the calls in a body may evict it.
  const std::optional<BypassReason> remembered = entry ? entry->bypass : std::nullopt;
  std::optional<Recipe> hit;
  if (entry != nullptr) entry->was_used = true;
  if (entry != nullptr && !remembered) hit = entry->recipe();

  ShapeEnv& shapes = mode_.shapes();
  const uint64_t epoch = shapes.epoch();
  const size_t guards_before = hit ? shapes.guards().size() : 0;
  const StorageId first_new{storages_.mode_bits | (cache_.storage_counter + 2)};
  Outcome& outcome = scratch.outcome;
  const Restore<int> restore_rechecking(rechecking_, rechecking_ + (hit ? 1 : 0));
  std::optional<Verdict> verdict = compute(
      op, complete_arguments(op, arguments, !key.origins.empty(), scratch.arguments), outcome);
  if (!verdict && remembered) verdict = Verdict{*remembered};
  if (!verdict && !scratch.recipe.derive(outcome, key, first_new, mode_.context())) {
    verdict = Verdict{BypassReason::uncacheable};
  }

  CallCounts& counts = cache_.counts(&op);
  if (hit) {
    crosscheck(op, *hit, guards_before, verdict, scratch);
    ++counts.hits;
  } else if (verdict) {
    if (body_log_ != nullptr) note_in_body(op, *verdict);
    note_bypass(op, *verdict, remembered ? BypassStage::remembered : BypassStage::result);
  } else {
    ++counts.misses;
  }

  // A result from before a symbol was replaced or narrowed might not be the shortest form now.
  if (entry == nullptr && (!key.is_local || epoch == shapes.epoch())) {
    if (verdict) scratch.recipe = {};
    Entry::Pointer stored = Entry::make(key, scratch.recipe, counts);
    if (verdict) stored->bypass = verdict->reason;
    cache_.insert(table_for(key), std::move(stored));
  }

  for (Argument& result : outcome.results) {
    if (const auto position = SymIntOutputStub::copied_argument(result, key)) {
      result = SymIntOutputStub::for_caller(result, *position, key);
    }
  }
  publish(outcome);
}

void Dispatcher::crosscheck(const Operator& op, const Recipe& stored, size_t guards_before,
                            const std::optional<Verdict>& verdict, Scratch& scratch) {
  const ShapeEnv& shapes = mode_.shapes();
  std::string found;
  if (verdict) {
    found = fmt::format("a bypass ({})", to_string(verdict->reason));
  } else if (scratch.recipe != stored) {
    found = describe(scratch.recipe, shapes);
  } else if (shapes.guards().size() > guards_before) {
    found = "the new guard " + shapes.to_string(shapes.guards().back().condition);
  } else {
    return;
  }
  throw CrosscheckError(fmt::format(
      "{}: crosscheck failed: the cache holds {}, but the rule now gives {}. A rule that is not a "
      "pure function of its arguments and the settings must be registered as uncacheable",
      op.name(), describe(stored, shapes), found));
}

std::optional<Verdict> Dispatcher::compute(const Operator& op, std::span<const Argument> arguments,
                                           Outcome& outcome) {
  outcome.clear();
  ShapeEnv& shapes = mode_.shapes();
  const uint64_t symbols_before = shapes.data_dependent_count();
  std::optional<Verdict> verdict;
  if (op.higher_order == HigherOrder::no) {
    run_rule(op, arguments, {shapes, settings_, storages_, constants_}, outcome);
  } else {
    verdict = run_bodies(op, arguments, outcome);
  }
  if (verdict) return verdict;
  if (shapes.data_dependent_count() != symbols_before) {
    const bool gives_tensor = std::ranges::any_of(outcome.results, &Argument::is_tensor);
    return Verdict{gives_tensor ? BypassReason::dynamic_output_shape
                                : BypassReason::data_dependent_value};
  }
  if (outcome.changed_metadata) {
    if (body_log_ != nullptr) refuse_change_to_body_input(op, arguments, body_log_->arguments);
    return Verdict{BypassReason::metadata_change};
  }
  if (outcome.used_constants) return Verdict{BypassReason::constant};
  return std::nullopt;
}

bool Dispatcher::check_ownership(const Operator& op, std::span<const Argument> arguments) const {
  bool all_ours = true;
  for_each_leaf(arguments, [&](const Argument& argument) {
    if (!argument.is_tensor() || tag_.made(argument.tensor().storage)) return;
    all_ours = false;
    if (tag_.sibling_constants(argument.tensor().storage) == nullptr) {
      throw UsageError(
          fmt::format("{}: a tensor was not made by a live FakeMode of this Context", op.name()));
    }
    if (is_symbolic(argument.tensor().meta)) {
      throw UsageError(fmt::format(
          "{}: a tensor has symbolic sizes of another FakeMode, which mean nothing in this one",
          op.name()));
    }
  });
  return all_ours;
}

void Dispatcher::publish(const Outcome& outcome) {
  if (outcome.results.size() > values_.size()) values_.resize(outcome.results.size());
  if (outcome.written.size() > written_.size()) written_.resize(outcome.written.size());
  std::ranges::copy(outcome.results, values_.begin());
  std::ranges::copy(outcome.written, written_.begin());
  set_result(std::span(values_).first(outcome.results.size()),
             std::span(written_).first(outcome.written.size()), outcome.effects,
             outcome.changed_metadata);
  for (const StorageId storage : outcome.written) {
    if (began_as_constant(storage)) tag_.sibling_constants(storage)->drop(storage);
  }
}

void Dispatcher::drop_stale_entries() {
  if (local_epoch_ == mode_.shapes().epoch()) return;
  cache_.clear(local_table_);
  local_epoch_ = mode_.shapes().epoch();
}

Dispatcher::Scratch& Dispatcher::current_scratch() {
  if (depth_ == 0) return outermost_;
  while (nested_.size() < depth_) nested_.push_back({DispatchKey(tag_.bits(), constants_)});
  return nested_[depth_ - 1];
}

const CallResult& Dispatcher::assume(OpId op, std::span<const Argument> arguments,
                                     std::span<const Argument> recorded, BypassReason reason) {
  if (op == nullptr) throw UsageError("the operator is null; Context::unknown_operator makes one");
  if (channels::ops.enabled()) log_call(*op, arguments);
  Scratch& scratch = current_scratch();
  with_rollback(mode_, *op, [&] {
    check_ownership(*op, arguments);
    assume_outcome(*op, complete_arguments(*op, arguments, false, scratch.arguments), recorded,
                   scratch.outcome);
  });
  note_bypass(*op, {reason}, BypassStage::key);
  return publish_bypass(*op, scratch.outcome, reason);
}

const CallResult& Dispatcher::note_observed(const Operator& op, const CallResult& seen) {
  Outcome& outcome = current_scratch().outcome;
  outcome.clear();
  outcome.results.assign(seen.values.begin(), seen.values.end());
  outcome.written.assign(seen.written.begin(), seen.written.end());
  outcome.effects = seen.effects;
  outcome.changed_metadata = seen.changed_metadata;
  // It is not logged, since a front end that observes does so for nearly every call.
  ++cache_.counts(&op).bypasses_by_reason[static_cast<size_t>(BypassReason::no_rule)];
  return publish_bypass(op, outcome, BypassReason::no_rule);
}

const CallResult& Dispatcher::publish_bypass(const Operator& op, const Outcome& outcome,
                                             BypassReason reason) {
  publish(outcome);
  if (body_log_ != nullptr) {
    note_in_body(op, {reason});
    add_result_to_body_log();
  }
  return result_;
}

}  // namespace detail

// Defined here, so that the whole of a hit is one function.
[[gnu::flatten]] const CallResult& FakeMode::call(OpId op, std::span<const Argument> arguments) {
  return dispatcher_->call(op, arguments);
}

}  // namespace refold
