// An operator: its schema, its effects and its rule.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "refold/core/argument.h"

namespace refold {

/// What a call does besides computing results and writing to its arguments. A set of bits.
enum class Effects : uint8_t {
  none = 0,
  /// Draws random numbers.
  random = 1,
  /// Must run, and in order, even if nothing uses its results: an assert or a print.
  ordered = 2,
  /// Begins or ends a scope, such as vmap, that governs the calls between.
  opens_scope = 4,
  closes_scope = 8,
  /// May do anything, because there is no schema.
  unknown = 16,
};

constexpr Effects operator|(Effects a, Effects b) {
  return static_cast<Effects>(static_cast<uint8_t>(a) | static_cast<uint8_t>(b));
}
constexpr Effects& operator|=(Effects& a, Effects b) { return a = a | b; }
/// True if the sets share a bit.
constexpr bool has(Effects set, Effects any_of) {
  return (static_cast<uint8_t>(set) & static_cast<uint8_t>(any_of)) != 0;
}

struct Parameter {
  std::string name;
  /// As in the schema, without alias marks: `Tensor`, `Tensor?[]`, `SymInt[2]`, `Scalar?`.
  std::string type;
  bool keyword_only = false;
  /// Marked `(a!)`.
  bool written = false;
  bool has_default = false;
};

struct Return {
  /// As for `Parameter`.
  std::string type;
  /// The parameter whose storage it may share, or -1.
  int alias_of = -1;
};

struct Schema {
  /// Such as `aten.add.Tensor`. The overload `.default` is left out: `aten.relu`.
  std::string name;
  std::vector<Parameter> parameters;
  /// One for each parameter; none for a parameter that has no default.
  std::vector<Argument> defaults;
  /// One past the last parameter that has no default.
  size_t required = 0;
  /// Any number of unnamed arguments may follow the parameters.
  bool variadic = false;
  std::vector<Return> returns;

  std::optional<size_t> find_parameter(std::string_view name) const;
};

/// The operators that call subgraphs, which `FakeMode` runs itself. Their arguments:
///
///     invoke_subgraph(body, operands...)
///     cond(pred, true_body, false_body, [operands])
///     while_loop(cond_body, body, [carried], [additional])
///     wrap_with_set_grad_enabled(enabled, body, operands...)
///     wrap_with_autocast(device_type, dtype, enabled, cache_enabled, body, operands...)
///     with_effects(token, op_name, arguments...)
enum class HigherOrder : uint8_t {
  no,
  invoke_subgraph,
  cond,
  while_loop,
  set_grad_enabled,
  autocast,
  with_effects
};

namespace detail {
struct RuleEntry;
/// One spelling for `ns::op`, `ns.op`, `ns.op.default` and `torch.ops.ns.op`.
std::string plain_operator_name(std::string_view name);
}  // namespace detail

/// Immutable once registered, and then alive until the process ends. One that a `Context` declared
/// for an unknown name lives as long as that `Context`.
struct Operator {
  /// Distinct for each registered operator, and below 2^24. Zero for an unknown name.
  uint32_t index = 0;
  Schema schema;
  /// What any call may do. A rule can report less for the arguments at hand.
  Effects effects = Effects::none;
  HigherOrder higher_order = HigherOrder::no;
  /// False if the rule is not a pure function of the arguments' metadata and the settings.
  bool cacheable = true;
  /// Null if there is no rule.
  const detail::RuleEntry* rule = nullptr;

  std::string_view name() const { return schema.name; }
  bool has_rule() const { return rule != nullptr || higher_order != HigherOrder::no; }
};

/// A handle on an operator. Look it up once, and keep it for the hot path.
using OpId = const Operator*;

/// The registered operator, or null. Takes `aten.relu`, `aten.relu.default`, either after
/// `torch.ops.`, and `aten.add` for `aten.add.Tensor`. Safe from any thread.
OpId find_operator(std::string_view name);
/// As `find_operator`, but throws a `NoRuleError` that says how to register the operator.
OpId get_operator(std::string_view name);
/// Every registered operator, by name.
std::vector<OpId> all_operators();

/// An argument given by name.
struct Keyword {
  std::string_view name;
  Argument value;
};

/// One argument for each parameter, then the variadic ones. Throws `ShapeError` for a missing,
/// unknown or repeated argument.
std::vector<Argument> bind_arguments(const Operator& op, std::span<const Argument> positional,
                                     std::span<const Keyword> keywords);

}  // namespace refold
