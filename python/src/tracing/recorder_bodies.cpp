// Marked regions, branches and loops. Whatever a body uses from outside becomes an operand.
#include <fmt/format.h>

#include <algorithm>

#include "recorder.h"
#include "refold/logging/error.h"

namespace refold::python {

// What the body rebinds, and how it computes sizes, mean nothing after it.
Tracer::BodyFunction Recorder::scoped(const nb::callable& body) {
  return [this, &body](std::span<const Value> inputs) {
    const SizeRecipes outer_recipes = recipes_;
    const size_t outer_rebound = rebound_.size();
    const Function* const outer_function = function_;
    const auto leave = [&] {
      for (; rebound_.size() > outer_rebound; rebound_.pop_back()) {
        rebound_.back().first->value = rebound_.back().second;
      }
      recipes_ = outer_recipes;
      function_ = outer_function;
      --open_bodies_;
    };
    ++open_bodies_;
    guards_seen_ = shapes_.guards().size();
    recipes_.forget_arithmetic();
    std::vector<Value> outputs;
    try {
      for (const nb::handle output : body(wrap_all(inputs))) outputs.push_back(value_of(output));
      require_pure(outputs);
      label_next_node({});
    } catch (...) {
      leave();
      throw;
    }
    leave();
    return outputs;
  };
}

// PyTorch's higher-order operators take neither writes to operands nor results that alias.
void Recorder::require_pure(std::span<const Value> outputs) {
  const GraphFacts& facts = tracer_.facts();
  std::set<StorageId> outside;
  for (const Argument& input : tracer_.inputs()) {
    if (input.is_tensor()) outside.insert(input.tensor().storage);
  }
  if (std::ranges::any_of(facts.writes, [&](StorageId id) { return outside.contains(id); })) {
    cannot_follow("a branch, loop or marked region that writes to a tensor from outside it");
  }
  for (const Value& output : outputs) {
    if (!output.fake().is_tensor()) continue;
    if (std::ranges::find(facts.values, tracer_.current(output)) == facts.values.end() ||
        !outside.insert(output.tensor().storage).second) {
      cannot_follow("a branch, loop or marked region whose result aliases another tensor");
    }
  }
}

nb::list Recorder::wrap_all(std::span<const Value> values) {
  guards_seen_ = shapes_.guards().size();
  nb::list objects;
  for (const Value& value : values) objects.append(wrap(value));
  return objects;
}

nb::list Recorder::region(const std::string& function, const nb::callable& body) {
  require_open();
  return wrap_all(tracer_.region(
      function, {}, [&](Tracer&, std::span<const Value> inputs) { return scoped(body)(inputs); }));
}

nb::list Recorder::cond(nb::handle predicate, const nb::callable& if_true,
                        const nb::callable& if_false) {
  require_open();
  return wrap_all(tracer_.cond(value_of(predicate), {}, scoped(if_true), scoped(if_false)));
}

nb::list Recorder::while_loop(const nb::list& carried, const nb::callable& condition,
                              const nb::callable& body) {
  require_open();
  std::vector<Value> values;
  for (const nb::handle value : carried) values.push_back(value_of(value));
  return wrap_all(tracer_.while_loop(values, scoped(condition), scoped(body)));
}

}  // namespace refold::python
