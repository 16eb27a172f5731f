// Checks a call against a `GuardSet`: quickly for a lookup, or in full for a recompile reason.
#include <fmt/format.h>

#include <algorithm>

#include "compile/guard_set.h"
#include "refold/logging/printable.h"

namespace refold {
namespace detail {
namespace {

using namespace std::string_view_literals;

// The call as a whole, in place of an input's index.
constexpr size_t whole_call = SIZE_MAX;
constexpr size_t ambient_settings = SIZE_MAX - 1;

// Distances: a difference that leaves nothing else to compare counts as many.
constexpr size_t other_structure = 64;
constexpr size_t other_signature = size_t{1} << 32;

// An extent by its position in `extents_of`; a symbol's lower bound; an input that is aliased.
struct ExtentAt {
  size_t position;
};
struct AtLeast {
  int64_t value;
};
struct StorageOf {
  size_t input;
};

struct StopAtFirstDifference {
  static constexpr bool explains = false;
  bool operator()(size_t /*input*/, const auto& /*field*/, const auto& /*expected*/,
                  const auto& /*actual*/, size_t /*distance*/ = 1) const {
    return false;
  }
};

class CountDifferences {
 public:
  static constexpr bool explains = true;

  CountDifferences(const CallInputs& call, const ShapeEnv& shapes) : call_(call), shapes_(shapes) {}

  bool operator()(size_t input, const auto& field, const auto& expected, const auto& actual,
                  size_t distance = 1) {
    if (!miss) {
      input_ = input;
      miss = GuardMiss{0, {label(input), text(field), text(expected), text(actual)}};
    }
    miss->distance += distance;
    return true;
  }

  std::optional<GuardMiss> miss;

 private:
  std::string label(size_t input) const {
    if (input == whole_call) return "inputs";
    return input == ambient_settings ? "settings" : input_label(call_.inputs[input].name, input);
  }

  std::string text(const Argument& value) const { return to_string(value, shapes_); }
  std::string text(const std::optional<DType>& dtype) const {
    return dtype ? text(Argument(*dtype)) : "off";
  }
  std::string text(DType dtype) const { return text(Argument(dtype)); }
  std::string text(ExtentAt at) const {
    return extents_of(call_.inputs[input_], input_)[at.position].field;
  }
  std::string text(StorageOf storage) const {
    return storage.input == input_ ? "its own" : "shared with " + label(storage.input);
  }
  static std::string text(std::string_view words) { return printable(words); }
  static std::string text(AtLeast bound) { return fmt::format("at least {}", bound.value); }
  static std::string text(CallInput::Kind kind) {
    if (kind == CallInput::Kind::tensor) return "tensor";
    return kind == CallInput::Kind::size ? "size" : "constant";
  }

  const CallInputs& call_;
  const ShapeEnv& shapes_;
  size_t input_ = 0;
};

template <class Report>
bool check_settings(const Settings& expected, const Settings& actual, Report& report) {
  if (expected == actual) return true;
  if constexpr (Report::explains) {
    const auto compare = [&](std::string_view field, auto member) {
      if (expected.*member != actual.*member) {
        report(ambient_settings, field, expected.*member, actual.*member);
      }
    };
    compare("default_dtype", &Settings::default_dtype);
    compare("default_device", &Settings::default_device);
    compare("grad_enabled", &Settings::grad_enabled);
    compare("inference_mode", &Settings::inference_mode);
    compare("autocast_cpu", &Settings::autocast_cpu);
    compare("autocast_cuda", &Settings::autocast_cuda);
    compare("allow_data_dependent_sizes", &Settings::allow_data_dependent_sizes);
    compare("evaluate_constants", &Settings::evaluate_constants);
  }
  return report(ambient_settings, "value"sv, "as compiled"sv, "different"sv, 0);
}

// Names are short, so a call of memcmp would cost more than this loop.
bool same_name(std::string_view a, std::string_view b) {
  if (a.size() != b.size()) return false;
  for (size_t at = 0; at < a.size(); ++at) {
    if (a[at] != b[at]) return false;
  }
  return true;
}

// A call has few tensors or hundreds, so neither method would do for both.
bool all_different(std::span<uint64_t> values) {
  constexpr size_t few = 16;
  if (values.size() > few) {
    std::ranges::sort(values);
    return std::ranges::adjacent_find(values) == values.end();
  }
  bool repeated = false;
  for (size_t i = 1; i < values.size(); ++i) {
    for (size_t j = 0; j < i; ++j) repeated |= values[i] == values[j];
  }
  return !repeated;
}

}  // namespace

template <class Report>
[[gnu::always_inline]] inline bool GuardSet::check_extent(size_t index, const Rule* rules,
                                                          size_t position, const TensorMeta& meta,
                                                          int64_t actual, Report& report) {
  const Rule& rule = rules[position];
  const ExtentAt field{position};
  if (rule.kind == Rule::Kind::equal) [[likely]] {
    return actual == rule.value || report(index, field, rule.value, actual);
  }
  if (rule.kind == Rule::Kind::symbol) {
    symbol_values_[rule.index] = actual;
    return actual >= rule.value || report(index, field, AtLeast{rule.value}, actual);
  }
  if (rule.kind == Rule::Kind::shared) {
    const int64_t value = symbol_values_[rule.index];
    return actual == value || report(index, field, value, actual);
  }
  int64_t span = 0;
  const bool overflows = __builtin_mul_overflow(meta.strides[rule.index].integer(),
                                                meta.sizes[rule.index].integer(), &span);
  return (!overflows && actual == span) || report(index, field, span, actual);
}

template <class Report>
bool GuardSet::check_tensor(size_t index, const TensorMeta& actual, Report& report) {
  const auto same = [&](std::string_view field, const auto& expected, const auto& found) {
    return expected == found || report(index, field, expected, found);
  };
  // Naming every field makes a new one an error here, and not a wrong hit.
  const auto& [dtype, device, layout, requires_grad, conjugate, negative, inference, sizes, strides,
               offset] = inputs_[index].meta;
  if (!same("dtype", dtype, actual.dtype) || !same("device", device, actual.device) ||
      !same("layout", layout, actual.layout) ||
      !same("requires_grad", requires_grad, actual.requires_grad) ||
      !same("conjugate", conjugate, actual.conjugate) ||
      !same("negative", negative, actual.negative) ||
      !same("inference", inference, actual.inference)) {
    return false;
  }
  if (sizes.size() != actual.sizes.size()) {
    return report(index, "rank"sv, sizes.size(), actual.sizes.size(), other_structure);
  }
  if (strides.size() != actual.strides.size()) {
    return report(index, "strides"sv, strides.size(), actual.strides.size(), other_structure);
  }
  const Rule* const rules = rules_.data() + inputs_[index].first_rule;
  size_t position = 0;
  for (const SymInt size : actual.sizes) {
    if (!check_extent(index, rules, position++, actual, size.integer(), report)) return false;
  }
  for (const SymInt stride : actual.strides) {
    if (!check_extent(index, rules, position++, actual, stride.integer(), report)) return false;
  }
  return check_extent(index, rules, position, actual, actual.offset.integer(), report);
}

template <class Report>
bool GuardSet::check_aliasing(const CallInputs& call, Report& report) {
  const auto is_tensor = [&](size_t index) {
    return inputs_[index].kind == CallInput::Kind::tensor &&
           call.inputs[index].kind == CallInput::Kind::tensor;
  };
  size_t distinct = 0;
  bool shared_as_before = true;
  for (size_t index = 0; index < inputs_.size(); ++index) {
    if (!is_tensor(index)) continue;
    const size_t alias = inputs_[index].first_alias;
    if (alias == index) distinct_storages_[distinct++] = call.inputs[index].storage;
    shared_as_before &= call.inputs[index].storage == call.inputs[alias].storage;
  }
  if (shared_as_before && all_different(std::span(distinct_storages_).first(distinct))) return true;

  if constexpr (Report::explains) {
    for (size_t index = 0; index < inputs_.size(); ++index) {
      if (!is_tensor(index)) continue;
      size_t alias = 0;
      while (!is_tensor(alias) || call.inputs[alias].storage != call.inputs[index].storage) ++alias;
      if (alias != inputs_[index].first_alias) {
        report(index, "storage"sv, StorageOf{inputs_[index].first_alias}, StorageOf{alias});
      }
    }
  }
  return Report::explains;
}

template <class Report>
bool GuardSet::check_inputs(const CallInputs& call, Report& report) {
  if (call.inputs.size() != inputs_.size()) {
    return report(whole_call, "count"sv, inputs_.size(), call.inputs.size(), other_signature);
  }
  if (!check_settings(settings_, call.settings, report)) return false;
  const auto check_input = [&](size_t index) {
    const ExpectedInput& expected = inputs_[index];
    const CallInput& actual = call.inputs[index];
    if (!same_name(expected.name, actual.name)) {
      return report(index, "name"sv, std::string_view(expected.name), actual.name, other_structure);
    }
    if (expected.kind != actual.kind) {
      return report(index, "kind"sv, expected.kind, actual.kind, other_structure);
    }
    if (actual.kind == CallInput::Kind::tensor) return check_tensor(index, actual.meta, report);
    if (actual.kind == CallInput::Kind::size && actual.value.kind() == ArgumentKind::integer) {
      return check_extent(index, &rules_[expected.first_rule], 0, actual.meta,
                          actual.value.integer(), report);
    }
    return (actual.kind == CallInput::Kind::constant && fake_inputs_[index] == actual.value) ||
           report(index, "value"sv, fake_inputs_[index], actual.value);
  };
  for (size_t index = 0; index < inputs_.size(); ++index) {
    if (!check_input(index)) return false;
  }
  return check_aliasing(call, report);
}

// The guards are read from the mode each time: a backward graph that is compiled later adds some.
const Guard* GuardSet::failed_shape_guard() {
  const ShapeEnv& shapes = mode_.shapes();
  for (const Guard& guard : shapes.guards()) {
    if (guard.is_runtime_assert) continue;
    if (shapes.evaluate(guard.condition, symbol_values_).value_or(0) == 0) return &guard;
  }
  return nullptr;
}

bool GuardSet::cover_new_symbols() {
  const size_t count = mode_.shapes().symbols().size();
  if (count == symbol_values_.size()) return true;
  if (unbound_symbol() != nullptr) return false;
  symbol_values_.resize(count);
  return true;
}

[[gnu::flatten]] bool GuardSet::hold(const CallInputs& call) {
  StopAtFirstDifference stop;
  return check_inputs(call, stop) && cover_new_symbols() && failed_shape_guard() == nullptr;
}

std::optional<GuardMiss> GuardSet::explain(const CallInputs& call) {
  CountDifferences count(call, mode_.shapes());
  check_inputs(call, count);
  if (count.miss) return count.miss;
  if (!cover_new_symbols()) {
    return GuardMiss{1,
                     {"inputs", "symbol " + unbound_symbol()->name, "absent", "without a value"}};
  }
  if (const Guard* guard = failed_shape_guard()) return GuardMiss{1, reason_for(*guard)};
  return std::nullopt;
}

}  // namespace detail

std::string to_string(const RecompileReason& reason) {
  return fmt::format("{}, {}: was {}, now {}{}{} (closest entry {})", reason.input, reason.field,
                     reason.old_value, reason.new_value,
                     reason.guard.empty() ? "" : ", which breaks the guard ", reason.guard,
                     to_string(reason.entry));
}

}  // namespace refold
