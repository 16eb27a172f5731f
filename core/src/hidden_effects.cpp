// The one table of operators whose schemas are incomplete, with or without a rule here.
// tests/conformance/test_effects.py checks it against real tensors.
#include "refold/core/hidden_effects.h"

#include <algorithm>

namespace refold::detail {
namespace {

using Names = std::vector<std::string_view>;
using Table = std::vector<HiddenEffect>;

void add_writes(Table& table) {
  const auto add = [&](const Names& ops, const Names& written, const Names& switches = {}) {
    for (const std::string_view op : ops) table.push_back({op, written, Effects::none, switches});
  };
  const Names statistics = {"running_mean", "running_var"};
  add({"aten.batch_norm", "aten._batch_norm_impl_index", "aten.native_batch_norm",
       "aten.native_batch_norm.out", "aten.cudnn_batch_norm", "aten.cudnn_batch_norm.out",
       "aten.miopen_batch_norm", "aten.miopen_batch_norm.out"},
      statistics, {"training"});
  add({"aten.instance_norm"}, statistics, {"use_input_stats"});
  add({"aten.batch_norm_update_stats", "aten.batch_norm_update_stats.out",
       "aten.batch_norm_gather_stats", "aten.batch_norm_gather_stats.out",
       "aten.batch_norm_gather_stats_with_counts", "aten.batch_norm_gather_stats_with_counts.out"},
      statistics);
  add({"aten._cudnn_rnn", "aten.miopen_rnn"}, {"dropout_state"}, {"dropout", "train"});
  add({"aten._cudnn_rnn_backward", "aten.miopen_rnn_backward"}, {"reserve"});
  add({"aten._cudnn_rnn_flatten_weight"}, {"weight_arr"});
}

// PyTorch tags these as seeded, but does not say which arguments turn the draw off.
void add_draws(Table& table) {
  const auto add = [&](const Names& ops, const Names& switches) {
    for (const std::string_view op : ops) table.push_back({op, {}, Effects::random, switches});
  };
  add({"aten.dropout", "aten.dropout_", "aten.alpha_dropout", "aten.alpha_dropout_",
       "aten.feature_dropout", "aten.feature_dropout_", "aten.feature_alpha_dropout",
       "aten.feature_alpha_dropout_"},
      {"p", "train"});
  add({"aten.native_dropout"}, {"train"});
  add({"aten.rrelu", "aten.rrelu_", "aten.rrelu_with_noise", "aten.rrelu_with_noise_",
       "aten.rrelu_with_noise_functional"},
      {"training"});
  add({"aten.lstm.input", "aten.lstm.data", "aten.gru.input", "aten.gru.data",
       "aten.rnn_tanh.input", "aten.rnn_tanh.data", "aten.rnn_relu.input", "aten.rnn_relu.data",
       "aten._cudnn_rnn", "aten.miopen_rnn", "aten._lstm_mps"},
      {"dropout", "train"});
  add({"aten.scaled_dot_product_attention", "aten._scaled_dot_product_attention_math",
       "aten._scaled_dot_product_attention_math_for_mps",
       "aten._scaled_dot_product_flash_attention", "aten._scaled_dot_product_efficient_attention",
       "aten._scaled_dot_product_cudnn_attention",
       "aten._scaled_dot_product_fused_attention_overrideable",
       "aten._scaled_dot_product_flash_attention_for_cpu", "aten._flash_attention_forward",
       "aten._efficient_attention_forward", "aten._cudnn_attention_forward"},
      {"dropout_p"});
}

// The asserts, and the operators that dispatch one. A kernel that merely refuses bad data, as for
// an index out of range, is not among them: PyTorch's compilers drop and move those freely.
void add_checks(Table& table) {
  const auto add = [&](const Names& ops, const Names& switches = {}) {
    for (const std::string_view op : ops) table.push_back({op, {}, Effects::ordered, switches});
  };
  add({"aten._assert_async", "aten._assert_async.msg", "aten._assert_scalar",
       "aten.sym_constrain_range", "aten.sym_constrain_range_for_size", "aten._linalg_check_errors",
       "aten._print"});
  add({"aten.inverse", "aten.inverse.out", "aten.linalg_inv", "aten.linalg_inv.out",
       "aten.linalg_cholesky", "aten.linalg_cholesky.out", "aten.linalg_solve",
       "aten.linalg_solve.out", "aten.linalg_lu_factor", "aten.linalg_lu_factor.out",
       "aten.linalg_ldl_factor", "aten.linalg_ldl_factor.out", "aten.linalg_tensorinv",
       "aten.linalg_tensorinv.out", "aten.linalg_tensorsolve", "aten.linalg_tensorsolve.out"});
  // A negative power inverts.
  add({"aten.matrix_power", "aten.matrix_power.out", "aten.linalg_matrix_power",
       "aten.linalg_matrix_power.out"},
      {"n"});
  add({"aten.linalg_inv_ex", "aten.linalg_inv_ex.inverse", "aten.linalg_cholesky_ex",
       "aten.linalg_cholesky_ex.L", "aten.linalg_solve_ex", "aten.linalg_solve_ex.out",
       "aten._linalg_solve_ex", "aten._linalg_solve_ex.result", "aten.linalg_lu_factor_ex",
       "aten.linalg_lu_factor_ex.out", "aten.linalg_ldl_factor_ex",
       "aten.linalg_ldl_factor_ex.out"},
      {"check_errors"});
}

bool is_off(const Argument& value) {
  switch (value.kind()) {
    case ArgumentKind::boolean:
    case ArgumentKind::integer: return value.integer() == 0;
    case ArgumentKind::floating: return value.floating() == 0;
    default: return false;
  }
}

}  // namespace

std::span<const HiddenEffect> hidden_effects() {
  // Never destroyed: operators point into it until the process ends.
  static const Table* const table = [] {
    auto* entries = new Table;
    add_writes(*entries);
    add_draws(*entries);
    add_checks(*entries);
    std::ranges::stable_sort(*entries, {}, &HiddenEffect::op);
    return entries;
  }();
  return *table;
}

std::span<const HiddenEffect> hidden_effects(std::string_view op) {
  const auto found = std::ranges::equal_range(hidden_effects(), op, {}, &HiddenEffect::op);
  return {found.begin(), found.end()};
}

CallEffects effects_of_call(const Operator& op, std::span<const HiddenEffect> entries,
                            std::span<const Argument> arguments) {
  CallEffects call;
  unsigned listed = 0;
  for (const HiddenEffect& entry : entries) {
    listed |= static_cast<unsigned>(entry.effects);
    if (std::ranges::any_of(entry.switches, [&](std::string_view name) {
          const std::optional<size_t> position = op.schema.find_parameter(name);
          return position && is_off(arguments[*position]);
        })) {
      continue;
    }
    call.effects |= entry.effects;
    for (size_t at = 0; at < op.schema.parameters.size(); ++at) {
      // An operator that is not registered has no names for what it was given by position.
      const std::string_view name = op.schema.parameters[at].name;
      if (name.empty() ? !entry.written.empty() : std::ranges::count(entry.written, name) > 0) {
        call.written.push_back(at);
      }
    }
  }
  call.effects |= static_cast<Effects>(static_cast<unsigned>(op.effects) & ~listed);
  return call;
}

}  // namespace refold::detail
