// How the built-in families of operators register. builtin.cpp lists them.
#pragma once

#include <array>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "refold/core/registry.h"

namespace refold::detail {
class OperatorTable;
}  // namespace refold::detail

/// The keyword arguments that every factory takes.
#define REFOLD_TENSOR_OPTIONS \
  "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None"

namespace refold::ops {

using TensorPair = std::array<Tensor, 2>;
using TensorTriple = std::array<Tensor, 3>;

/// Operators that are derived from an entry, besides its own. A set of bits.
enum class Also : uint8_t {
  none = 0,
  /// `tril_` for `tril`, or `t_` for the view `t`.
  in_place = 1,
  /// `t_copy` for the view `t`.
  copy = 2,
  in_place_and_copy = 3,
};

/// Takes built-in operators. A schema is parsed when its operator is first looked up, so it must be
/// a literal. A name is in `aten` unless it has a namespace: `_operator::add(...)`.
class Registry {
 public:
  explicit Registry(detail::OperatorTable& table) : table_(table) {}

  void add(const char* schema, Rule rule, Traits traits = Traits::none, Also also = Also::none);
  void add(const char* schema, Rule rule, Also also);
  /// Operators that share a signature, such as `{"sin", "cos"}` and `"(Tensor self) -> Tensor"`.
  void add(std::initializer_list<const char*> names, const char* signature, Rule rule,
           Traits traits = Traits::none, Also also = Also::none);
  void add(std::initializer_list<const char*> names, const char* signature, Rule rule, Also also);
  /// For an in-place form with an irregular name, such as `pow_.Scalar`.
  void add_with_in_place(const std::string& name, const std::string& in_place_name,
                         const char* signature, Rule rule);
  /// In-place forms alone, from the signature and the rule of an operator that returns a new
  /// tensor.
  void add_in_place(std::initializer_list<const char*> names, const char* signature, Rule rule);
  /// An operator that `FakeMode` runs itself.
  void add(const char* schema, HigherOrder kind);

 private:
  detail::OperatorTable& table_;
};

void add_builtin_operators(Registry& registry);

}  // namespace refold::ops
