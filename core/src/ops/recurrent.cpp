// Recurrent layers over padded sequences, and their single steps.
#include "ops/broadcast.h"
#include "ops/family.h"
#include "ops/strides.h"
#include "ops/views.h"

namespace refold::ops {
namespace {

// The sequence is computed time first, and transposed back if it came batch first.
void recurrent_layers(RuleContext& rule, const Tensor& input, List<Tensor> states, Unused, Unused,
                      int64_t layers, Unused /*dropout*/, Unused /*train*/, bool bidirectional,
                      bool batch_first) {
  rule.require_rank(input, 3);
  const Size steps = input.size(batch_first ? 1 : 0);
  const Size batch = input.size(batch_first ? 0 : 1);
  const Size directions = bidirectional ? 2 : 1;
  for (const Tensor& state : states) {
    rule.require_rank(state, 3);
    rule.require_shape(state, {directions * layers, batch, state.size(2)});
    rule.same_dtype(input, state);
  }
  const Tensor output =
      rule.contiguous({steps, batch, directions * states[0].size(2)}, input.dtype);
  rule.emit(batch_first ? transpose(rule, output, 0, 1) : output);
  for (const Tensor& state : states) rule.emit(rule.contiguous(state.sizes, state.dtype));
}

void layers_of_one_state(RuleContext& rule, const Tensor& input, const Tensor& state, Unused,
                         Unused, int64_t layers, Unused /*dropout*/, Unused /*train*/,
                         bool bidirectional, bool batch_first) {
  recurrent_layers(rule, input, {&state, 1}, {}, {}, layers, {}, {}, bidirectional, batch_first);
}

Tensor next_state(RuleContext& rule, const Tensor& input, const Tensor& state,
                  const Tensor& weight) {
  rule.require_rank(input, 2);
  rule.require_equal(input.size(1), weight.size(-1), "the input {} does not match the weight {}",
                     input, weight);
  rule.require_shape(state, {input.size(0), state.size(-1)});
  return rule.contiguous(state.sizes, rule.same_dtype(input, state));
}

void lstm_step(RuleContext& rule, const Tensor& input, List<Tensor> states, const Tensor& weight) {
  for (const Tensor& state : states) rule.emit(next_state(rule, input, state, weight));
}

// Without a fused kernel, the new state is made from the old one, and takes its layout.
Tensor gru_step(RuleContext& rule, const Tensor& input, const Tensor& state, const Tensor& weight) {
  const Tensor gate = next_state(rule, input, state, weight);
  return rule.device().kind == DeviceKind::cuda ? gate : arithmetic(rule, state, gate);
}

}  // namespace

#define REFOLD_LAYERS                                                                  \
  "Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, bool " \
  "bidirectional, bool batch_first) -> "
#define REFOLD_STEP "Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? b_hh=None) -> "

void add_recurrent(Registry& registry) {
  registry.add("lstm.input(Tensor input, Tensor[] hx, " REFOLD_LAYERS "(Tensor, Tensor, Tensor)",
               recurrent_layers);
  registry.add({"gru.input", "rnn_tanh.input", "rnn_relu.input"},
               "(Tensor input, Tensor hx, " REFOLD_LAYERS "(Tensor, Tensor)", layers_of_one_state);
  registry.add("lstm_cell(Tensor input, Tensor[] hx, " REFOLD_STEP "(Tensor, Tensor)", lstm_step);
  const char* const step = "(Tensor input, Tensor hx, " REFOLD_STEP "Tensor";
  registry.add({"gru_cell"}, step, gru_step);
  registry.add({"rnn_tanh_cell", "rnn_relu_cell"}, step, next_state);
}

}  // namespace refold::ops
