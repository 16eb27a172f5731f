// The higher-order operators, and the outcome of a call as a whole: its effects are those of the
// calls in its bodies, and it can be cached unless one of those makes that unsound.
#include <fmt/format.h>

#include <algorithm>

#include "dispatch/control_flow.h"
#include "dispatch/dispatcher.h"
#include "dispatch/failed_call.h"

namespace refold::detail {
namespace {

// Reads the leading arguments of one call, with an error for each that is missing or wrong.
class LeadingArguments {
 public:
  LeadingArguments(const Operator& op, std::span<const Argument> arguments)
      : op_(op), rest_(arguments) {}

  const Argument& take(std::string_view role) {
    if (rest_.empty()) throw ShapeError(fmt::format("{}: {} is missing", op_.name(), role));
    const Argument& argument = rest_.front();
    rest_ = rest_.subspan(1);
    return argument;
  }
  const Argument& take(ArgumentKind kind, std::string_view role, std::string_view expected) {
    const Argument& argument = take(role);
    if (argument.kind() != kind) {
      throw ShapeError(fmt::format("{}: {} must be {}", op_.name(), role, expected));
    }
    return argument;
  }
  const Subgraph& body(std::string_view role) {
    return take(ArgumentKind::subgraph, role, "a subgraph").subgraph();
  }
  std::span<const Argument> list(std::string_view role) {
    return take(ArgumentKind::list, role, "a list").items();
  }
  bool flag(std::string_view role) { return take(ArgumentKind::boolean, role, "a bool").boolean(); }
  std::string_view text(std::string_view role) {
    return take(ArgumentKind::string, role, "a string").text();
  }
  std::span<const Argument> rest() const { return rest_; }
  void expect_end() const {
    if (rest_.empty()) return;
    throw ShapeError(fmt::format("{}: there are {} arguments too many", op_.name(), rest_.size()));
  }

 private:
  const Operator& op_;
  std::span<const Argument> rest_;
};

Settings with_autocast(Settings settings, LeadingArguments& arguments) {
  const std::string_view device = arguments.text("device_type");
  const Argument& dtype = arguments.take("dtype");
  const bool enabled = arguments.flag("enabled");
  arguments.take("cache_enabled");
  if (!dtype.is_none() && dtype.kind() != ArgumentKind::dtype) {
    throw ShapeError("higher_order.wrap_with_autocast: dtype must be a dtype or None");
  }
  if (device != "cpu" && device != "cuda") {
    if (!enabled) return settings;
    throw NoRuleError(fmt::format(
        "higher_order.wrap_with_autocast: there is no rule for autocast on {}", device));
  }
  const bool on_cpu = device == "cpu";
  std::optional<DType>& lower = on_cpu ? settings.autocast_cpu : settings.autocast_cuda;
  const DType chosen =
      dtype.is_none() ? lower.value_or(on_cpu ? DType::bfloat16 : DType::float16) : dtype.dtype();
  // PyTorch warns and turns CPU autocast off for any other type.
  const bool supported = !on_cpu || chosen == DType::bfloat16 || chosen == DType::float16;
  lower = enabled && supported ? std::optional(chosen) : std::nullopt;
  return settings;
}

Settings take_settings(const Operator& op, LeadingArguments& arguments, Settings settings) {
  if (op.higher_order == HigherOrder::set_grad_enabled)
    settings.grad_enabled = arguments.flag("enabled");
  return op.higher_order == HigherOrder::autocast ? with_autocast(settings, arguments) : settings;
}

std::vector<Argument> run_with_token(FakeMode& mode, LeadingArguments& arguments) {
  const FakeTensor token = arguments.take(ArgumentKind::tensor, "the token", "a tensor").tensor();
  const OpId op = get_operator(arguments.text("the operator"));
  const std::span<const Argument> values = mode.call(op, arguments.rest()).values;
  std::vector<Argument> results{mode.tensor(token.meta)};
  results.insert(results.end(), values.begin(), values.end());
  return results;
}

// `running` is set to the identifier of each body before it runs.
std::vector<Argument> run_higher_order(FakeMode& mode, const Operator& op,
                                       std::span<const Argument> all_arguments,
                                       std::string_view& running) {
  const BodyRunner run = [&](const Subgraph& body, std::span<const Argument> inputs) {
    running = body.identifier();
    return body.run(mode, inputs);
  };
  LeadingArguments arguments(op, all_arguments);
  switch (op.higher_order) {
    case HigherOrder::cond: {
      const Argument& predicate = arguments.take("the predicate");
      const Subgraph& if_true = arguments.body("the true branch");
      const Subgraph& if_false = arguments.body("the false branch");
      const std::span<const Argument> operands = arguments.list("the operands");
      arguments.expect_end();
      return run_cond(mode, run, predicate, if_true, if_false, operands);
    }
    case HigherOrder::while_loop: {
      const Subgraph& condition = arguments.body("the condition");
      const Subgraph& body = arguments.body("the body");
      const std::span<const Argument> carried = arguments.list("the carried inputs");
      const std::span<const Argument> additional = arguments.list("the additional inputs");
      arguments.expect_end();
      return run_while_loop(mode, run, condition, body, carried, additional);
    }
    case HigherOrder::with_effects: return run_with_token(mode, arguments);
    default: break;
  }
  const Settings settings = take_settings(op, arguments, mode.settings());
  const Subgraph& body = arguments.body("the body");
  const SettingsScope scope(mode, settings);
  return run(body, arguments.rest());
}

// Above the nesting that a graph may have. It stops a front end's body that calls itself.
constexpr size_t max_body_depth = 128;

}  // namespace

Settings settings_in_body(const Operator& op, std::span<const Argument> leading, Settings outer) {
  LeadingArguments arguments(op, leading);
  return take_settings(op, arguments, outer);
}

std::optional<Verdict> Dispatcher::run_bodies(const Operator& op,
                                              std::span<const Argument> arguments,
                                              Outcome& outcome) {
  if (depth_ >= max_body_depth) {
    throw LimitError(
        fmt::format("{}: bodies are nested more than {} deep", op.name(), max_body_depth));
  }
  const auto is_constant = [&](const Argument& value) {
    return value.is_tensor() && constants_.holds(value.tensor().storage);
  };
  bool passes_constant = false;
  for_each_leaf(arguments, [&](const Argument& leaf) { passes_constant |= is_constant(leaf); });

  BodyLog log{.arguments = arguments};
  const uint64_t counter_before = cache_.storage_counter;
  {
    const Restore<BodyLog*> restore_log(body_log_, &log);
    const Restore<size_t> restore_depth(depth_, depth_ + 1);
    const SettingsScope restore_settings(mode_, settings_id_);
    outcome.results = run_higher_order(mode_, op, arguments, log.body);
  }

  outcome.effects = log.effects.total();
  if (op.higher_order == HigherOrder::with_effects) outcome.effects |= Effects::ordered;
  // Writes to the body's own intermediate values are no concern of the caller's.
  tsl::robin_set<uint64_t> seen;
  for (const StorageId storage : log.written) {
    const uint64_t number = (static_cast<uint64_t>(storage) & ~mode_mask) >> 1;
    if (number <= counter_before >> 1 && seen.insert(number).second) {
      outcome.written.push_back(storage);
    }
  }

  if (log.verdict) return log.verdict;
  const bool crosses = passes_constant || std::ranges::any_of(outcome.results, is_constant);
  return crosses ? log.constant_use : std::nullopt;
}

}  // namespace refold::detail
