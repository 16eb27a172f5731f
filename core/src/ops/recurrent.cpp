// Recurrent layers over padded sequences, and their single steps.
#include "ops/broadcast.h"
#include "ops/family.h"
#include "ops/options.h"
#include "ops/strides.h"
#include "ops/views.h"

namespace refold::ops {
namespace {

// An RNN has one gate, a GRU three and an LSTM four. Each weight stacks them in its rows.
template <int64_t gates>
void require_gate_weights(RuleContext& rule, Size batch, Size features, Size hidden, Size fed_back,
                          List<const Tensor*> weights) {
  rule.require_shape(*weights[0], {gates * hidden, features});
  rule.require_shape(*weights[1], {gates * hidden, fed_back});
  for (const Tensor* bias : weights.drop_first(2)) {
    if (bias != nullptr) require_expandable(rule, *bias, {batch, gates * hidden});
  }
}

// The sequence is computed time first, and transposed back if it came batch first.
template <int64_t gates>
void recurrent_layers(RuleContext& rule, const Tensor& input, List<Tensor> states,
                      List<Tensor> parameters, bool has_biases, int64_t layers, Unused /*dropout*/,
                      Unused /*train*/, bool bidirectional, bool batch_first) {
  rule.require_rank(input, 3);
  rule.require(states.size() == (gates == 4 ? 2 : 1), "got {} states", states.size());
  const Size steps = input.size(batch_first ? 1 : 0);
  const Size batch = input.size(batch_first ? 0 : 1);
  const int64_t directions = bidirectional ? 2 : 1;
  rule.require(steps > 0, "the sequence {} has no step", input);
  for (const Tensor& state : states) {
    rule.require_rank(state, 3);
    rule.require_shape(state, {Size(directions) * layers, batch, state.size(2)});
    rule.same_dtype(input, state);
  }
  if (layers > 1 && argument_named(rule, "train") == Argument(true))
    require_probability(rule, "dropout");
  // An LSTM whose two states differ in size has one more weight, which projects.
  const Size hidden = states.back().size(2);
  const Size fed_back = states[0].size(2);
  const bool projects = !same_sizes({hidden}, {fed_back});
  const int64_t each = (has_biases ? 4 : 2) + (projects ? 1 : 0);
  rule.require(Size(each * directions) * layers == parameters.size(),
               "{} layers in {} directions do not have {} parameters", layers, directions,
               parameters.size());
  for (int64_t cell = 0; cell < layers * directions; ++cell) {
    const List<Tensor> own = parameters.drop_first(cell * each).first(each);
    require_gate_weights<gates>(
        rule, batch, cell < directions ? input.size(2) : directions * fed_back, hidden, fed_back,
        {&own[0], &own[1], has_biases ? &own[2] : nullptr, has_biases ? &own[3] : nullptr});
    if (projects) rule.require_shape(own.back(), {fed_back, hidden});
  }
  const Tensor output = rule.contiguous({steps, batch, directions * fed_back}, input.dtype);
  rule.emit(batch_first ? transpose(rule, output, 0, 1) : output);
  for (const Tensor& state : states) rule.emit(rule.contiguous(state.sizes, state.dtype));
}

template <int64_t gates>
void layers_of_one_state(RuleContext& rule, const Tensor& input, const Tensor& state,
                         List<Tensor> parameters, bool has_biases, int64_t layers,
                         Unused /*dropout*/, Unused /*train*/, bool bidirectional,
                         bool batch_first) {
  recurrent_layers<gates>(rule, input, {&state, 1}, parameters, has_biases, layers, {}, {},
                          bidirectional, batch_first);
}

template <int64_t gates>
Tensor next_state(RuleContext& rule, const Tensor& input, const Tensor& state,
                  const Tensor& of_input, const Tensor& of_state, const Tensor* input_bias,
                  const Tensor* state_bias) {
  rule.require_rank(input, 2);
  rule.require_shape(state, {input.size(0), state.size(-1)});
  require_gate_weights<gates>(rule, input.size(0), input.size(1), state.size(1), state.size(1),
                              {&of_input, &of_state, input_bias, state_bias});
  return rule.contiguous(state.sizes, rule.same_dtype(input, state));
}

void lstm_step(RuleContext& rule, const Tensor& input, List<Tensor> states, const Tensor& of_input,
               const Tensor& of_state, const Tensor* input_bias, const Tensor* state_bias) {
  rule.require(states.size() == 2, "got {} states", states.size());
  for (const Tensor& state : states)
    rule.emit(next_state<4>(rule, input, state, of_input, of_state, input_bias, state_bias));
}

// Without a fused kernel, the new state is made from the old one, and takes its layout.
Tensor gru_step(RuleContext& rule, const Tensor& input, const Tensor& state, const Tensor& of_input,
                const Tensor& of_state, const Tensor* input_bias, const Tensor* state_bias) {
  const Tensor gate = next_state<3>(rule, input, state, of_input, of_state, input_bias, state_bias);
  return rule.device().kind == DeviceKind::cuda ? gate : arithmetic(rule, state, gate);
}

}  // namespace

#define REFOLD_LAYERS                                                                  \
  "Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, bool " \
  "bidirectional, bool batch_first) -> "
#define REFOLD_STEP "Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? b_hh=None) -> "

void add_recurrent(Registry& registry) {
  registry.add("lstm.input(Tensor input, Tensor[] hx, " REFOLD_LAYERS "(Tensor, Tensor, Tensor)",
               recurrent_layers<4>);
  const char* const layers = "(Tensor input, Tensor hx, " REFOLD_LAYERS "(Tensor, Tensor)";
  registry.add({"gru.input"}, layers, layers_of_one_state<3>);
  registry.add({"rnn_tanh.input", "rnn_relu.input"}, layers, layers_of_one_state<1>);
  registry.add("lstm_cell(Tensor input, Tensor[] hx, " REFOLD_STEP "(Tensor, Tensor)", lstm_step);
  const char* const step = "(Tensor input, Tensor hx, " REFOLD_STEP "Tensor";
  registry.add({"gru_cell"}, step, gru_step);
  registry.add({"rnn_tanh_cell", "rnn_relu_cell"}, step, next_state<1>);
}

}  // namespace refold::ops
