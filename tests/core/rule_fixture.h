// Calls rules from text, so that a test shows its input and its answer:
//
//     check("transpose.int(float32[2, 3], 0, 1)", "float32[3, 2] strides [1, 3] aliases 0");
//     refuses("mm(float32[2, 3], float32[4, 5])", "inner sizes differ: [2, 3] and [4, 5]");
//
// An argument is `name=value` or a value: None, True, 1, 0.5, 2j, 'text', [a, list], a dtype,
// device, layout or memory format, a size expression, or a tensor. A tensor is `dtype[sizes]`, then
// any of `strides [..]`, `offset N`, `on cuda:0`, a layout, `grad`, `conj`, `neg` and `inference`,
// in that order. A new symbol named like `s8` has that hint and is at least 2; a new symbol with
// any other name depends on data.
//
// Results print in the same way, joined by ", ". Strides show only where they are not contiguous,
// and `aliases N` names the Nth tensor among the arguments. Then may come `; writes N`,
// `; changes metadata`, `; random` and `; ordered`.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <source_location>
#include <string>
#include <string_view>

#include "refold/core/constant_store.h"
#include "refold/core/context.h"
#include "refold/core/shape_env.h"

namespace refold {

/// A fresh context and environment to call rules in.
class RuleRunner {
 public:
  /// The results as text, or `invalid: `, `no rule: ` or `limit: ` and then the error's message.
  /// An operator without a namespace is in `aten`.
  std::string call(std::string_view text);

  /// Runs the rule on arguments that are already bound, and rolls back if it throws.
  detail::Outcome run(const Operator& op, std::span<const Argument> arguments);
  /// One value in the syntax above.
  Argument parse(std::string_view text);
  /// The guards and runtime asserts so far, joined by ", ".
  std::string guards() const;

  Context context;
  ShapeEnv shapes{context};
  Settings settings;

 private:
  friend class CallParser;

  uint64_t counter_ = 0;
  detail::StorageSource storages_{0, &counter_};
  detail::ConstantStore constants_;
  std::vector<std::vector<Argument>> lists_;
};

class RuleTest : public testing::Test, protected RuleRunner {
 protected:
  using Where = std::source_location;

  void check(std::string_view text, std::string_view expected, Where where = Where::current());
  /// Expects a `ShapeError` whose message contains `part`.
  void refuses(std::string_view text, std::string_view part, Where where = Where::current());
  /// Expects a `NoRuleError` whose message contains `part`.
  void has_no_rule(std::string_view text, std::string_view part, Where where = Where::current());
};

}  // namespace refold
