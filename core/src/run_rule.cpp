// One uncached call, from its arguments to its outcome.
#include "refold/core/run_rule.h"

#include <string>

#include "autocast.h"
#include "call.h"
#include "refold/core/constant_store.h"
#include "refold/core/shape_env.h"
#include "refold/logging/error.h"
#include "refold/logging/printable.h"

namespace refold::detail {
namespace {

// Whether a written argument comes back with other metadata.
bool changes_metadata(const Call& call) {
  const Schema& schema = call.op.schema;
  for (size_t i = 0; i < schema.returns.size() && i < call.outcome.results.size(); ++i) {
    const int position = schema.returns[i].alias_of;
    if (position < 0 || !schema.parameters[position].written) continue;
    const Argument& before = call.arguments[position];
    const Argument& after = call.outcome.results[i];
    if (before.is_tensor() && after.is_tensor() && before.tensor().meta != after.tensor().meta &&
        call.environment.shapes.canonical(before.tensor().meta) != after.tensor().meta) {
      return true;
    }
  }
  return false;
}

void record_marked_writes(RuleContext& rule) {
  const Call& call = rule.call();
  call.outcome.changed_metadata = changes_metadata(call);
  // A derived form writes unless it turned out to do nothing, as `dropout_` when not training.
  const Form form = call.op.rule->form;
  if (form == Form::in_place || (form == Form::in_place_view && !call.outcome.changed_metadata)) {
    return;
  }
  for (size_t i = 0; i < call.op.schema.parameters.size(); ++i) {
    if (!call.op.schema.parameters[i].written) continue;
    for (const Tensor& tensor : call.tensors_of(i)) rule.write(tensor);
  }
}

template <class Failure>
[[noreturn]] void rethrow_for(const Operator& op, const Failure& failure) {
  throw Failure(op.schema.name + ": " + failure.what());
}

}  // namespace

void run_rule(const Operator& op, std::span<const Argument> arguments,
              const RuleEnvironment& environment, Outcome& outcome) {
  if (op.rule == nullptr) {
    throw NoRuleError(printable(op.schema.name) +
                      ": the operator has no rule; add one with refold::register_operator (see "
                      "docs/operators.md)");
  }
  try {
    Call call(op, arguments, environment, outcome);
    RuleContext rule(call);
    const CallEffects hidden = effects_of_call(op, op.rule->hidden, arguments);
    outcome.effects = hidden.effects;
    if (environment.settings.autocast_cpu || environment.settings.autocast_cuda) {
      apply_autocast(rule);
    }
    op.rule->rule(rule);
    record_marked_writes(rule);
    for (const size_t position : hidden.written) {
      for (const Tensor& tensor : call.tensors_of(position)) rule.write(tensor);
    }
    if (environment.settings.evaluate_constants) {
      environment.constants.evaluate(op, arguments, environment.shapes, outcome);
    }
    for (const StorageId storage : outcome.written) environment.constants.drop(storage);
  } catch (const DataDependentError& failure) {
    rethrow_for(op, failure);
  } catch (const ShapeError& failure) {
    rethrow_for(op, failure);
  } catch (const NoRuleError& failure) {
    rethrow_for(op, failure);
  } catch (const LimitError& failure) {
    rethrow_for(op, failure);
  }
}

}  // namespace refold::detail
