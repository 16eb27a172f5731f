// Registering an operator: a schema as PyTorch writes it, and a rule.
//
//     refold::register_operator("mylib::scale(Tensor x, float by=1.0) -> Tensor",
//                               [](refold::RuleContext& rule, const refold::Tensor& x) {
//                                 return rule.like(x, x.dtype);
//                               });
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>

#include "refold/core/rule.h"

namespace refold {

/// How an operator differs from a pure, differentiable one. A set of bits.
enum class Traits : uint16_t {
  none = 0,
  /// These four are the `Effects` of the same names.
  random = 1,
  ordered = 2,
  opens_scope = 4,
  closes_scope = 8,
  /// The rule depends on more than its arguments' metadata and the settings, so it runs each time.
  uncacheable = 16,
  /// New results never require a gradient.
  no_grad = 32,
  /// The tensors may be on different devices. `RuleContext::device` is that of the first.
  mixed_devices = 64,
  /// The rule also takes tensors that are not strided. Otherwise they are a `NoRuleError`.
  any_layout = 128,
};

constexpr Traits operator|(Traits a, Traits b) {
  return static_cast<Traits>(static_cast<uint16_t>(a) | static_cast<uint16_t>(b));
}

/// For a parameter that a rule skips.
using Unused = const Argument&;

namespace detail {
enum class ValueType : uint8_t {
  any,
  tensor,
  integer,
  floating,
  boolean,
  scalar,
  string,
  dtype,
  device,
  layout,
  memory_format,
};

/// The type of a parameter, in a schema or in a rule's signature.
struct TypeCode {
  ValueType value = ValueType::any;
  bool optional = false;
  bool list = false;
  bool optional_items = false;
  /// The `N` of `int[N]`: how often a lone number is repeated.
  uint8_t length = 0;
};

template <class P>
P read_argument(Call& call, size_t position);
bool is_none_argument(Call& call, size_t position);

/// How a rule's parameter of type `P` is described and filled. Undefined for other types.
template <class P>
struct Reader;

template <class P, ValueType value, bool optional = false>
struct ValueReader {
  static constexpr TypeCode code{value, optional};
  static P read(Call& call, size_t position) { return read_argument<P>(call, position); }
};
// clang-format off
template <> struct Reader<const Argument&> : ValueReader<const Argument&, ValueType::any, true> {};
template <> struct Reader<const Tensor&> : ValueReader<const Tensor&, ValueType::tensor> {};
template <> struct Reader<const Tensor*> : ValueReader<const Tensor*, ValueType::tensor, true> {};
template <> struct Reader<Size> : ValueReader<Size, ValueType::integer> {};
template <> struct Reader<int64_t> : ValueReader<int64_t, ValueType::integer> {};
template <> struct Reader<double> : ValueReader<double, ValueType::floating> {};
template <> struct Reader<bool> : ValueReader<bool, ValueType::boolean> {};
template <> struct Reader<std::string_view> : ValueReader<std::string_view, ValueType::string> {};
template <> struct Reader<DType> : ValueReader<DType, ValueType::dtype> {};
template <> struct Reader<Device> : ValueReader<Device, ValueType::device> {};
template <> struct Reader<Layout> : ValueReader<Layout, ValueType::layout> {};
template <> struct Reader<MemoryFormat> : ValueReader<MemoryFormat, ValueType::memory_format> {};
// clang-format on

template <class T>
struct Reader<List<T>> {
  using Item = Reader<std::conditional_t<std::is_same_v<T, Tensor>, const Tensor&, T>>;
  static constexpr TypeCode code{Item::code.value, true, true, Item::code.optional};
  static List<T> read(Call& call, size_t position) {
    return read_argument<List<T>>(call, position);
  }
};

template <class T>
struct Reader<std::optional<T>> {
  static constexpr TypeCode code{Reader<T>::code.value, true, Reader<T>::code.list,
                                 Reader<T>::code.optional_items};
  static std::optional<T> read(Call& call, size_t position) {
    if (is_none_argument(call, position)) return std::nullopt;
    return Reader<T>::read(call, position);
  }
};

using ErasedFunction = void (*)();

/// What all the rules with one signature share.
struct Adapter {
  void (*invoke)(ErasedFunction, RuleContext&);
  const TypeCode* parameters;
  size_t count;
};

template <class Positions, class Result, class... P>
struct AdapterFor;

template <size_t... position, class Result, class... P>
struct AdapterFor<std::index_sequence<position...>, Result, P...> {
  static void invoke(ErasedFunction erased, RuleContext& rule) {
    auto function = reinterpret_cast<Result (*)(RuleContext&, P...)>(erased);
    if constexpr (std::is_void_v<Result>) {
      function(rule, Reader<P>::read(rule.call(), position)...);
    } else {
      rule.emit(function(rule, Reader<P>::read(rule.call(), position)...));
    }
  }
  static constexpr TypeCode parameters[] = {Reader<P>::code..., TypeCode{}};
  static constexpr Adapter adapter{invoke, parameters, sizeof...(P)};
};
}  // namespace detail

/// A function, or a lambda that captures nothing, that takes a `RuleContext&` and then the
/// schema's parameters in order. Trailing ones that it does not need may be left out.
///
///     Tensor, Tensor?           const Tensor&, const Tensor* (null for None)
///     SymInt, int               Size, or int64_t, which guards on the value of a symbolic one
///     float, bool, str          double, bool, std::string_view
///     ScalarType, Device, ...   DType, Device, Layout, MemoryFormat
///     Scalar, or any other      const Scalar&, const Argument&, Unused
///     T?                        std::optional<T>
///     T[], T[]?                 List<T>, empty for None, of Tensor, const Tensor*, Size, int64_t,
///                               double or bool
///
/// It returns a `Tensor`, a `std::array` of them, `Tensors`, a `Size`, a `Condition` or an
/// `Argument`; or `void`, and calls `RuleContext::emit`.
class Rule {
 public:
  /// No rule: the schema alone says what the operator writes and aliases.
  Rule() = default;
  template <class Result, class... P>
  Rule(Result (*function)(RuleContext&, P...))
      : adapter_(&detail::AdapterFor<std::index_sequence_for<P...>, Result, P...>::adapter),
        function_(reinterpret_cast<detail::ErasedFunction>(function)) {}
  template <class Lambda>
    requires std::is_empty_v<Lambda>
  Rule(Lambda lambda) : Rule(+lambda) {}

  /// Null if there is no rule.
  const detail::Adapter* adapter() const { return adapter_; }
  void operator()(RuleContext& rule) const { adapter_->invoke(function_, rule); }

 private:
  const detail::Adapter* adapter_ = nullptr;
  detail::ErasedFunction function_ = nullptr;
};

/// Adds an operator for the whole process. Safe from any thread. Its name has a namespace, as in
/// `mylib::gemm` or `mylib.gemm.out`. Throws `UsageError` if the name is taken, the schema is
/// malformed, or the rule's parameters do not fit it.
OpId register_operator(std::string_view schema, Rule rule = {}, Traits traits = Traits::none);

}  // namespace refold
