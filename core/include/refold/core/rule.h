// What a rule works with. A rule is a plain function from arguments to results:
//
//     Tensor mm(RuleContext& rule, const Tensor& a, const Tensor& b) {
//       rule.require_rank(a, 2);
//       rule.require_rank(b, 2);
//       rule.require_equal(a.size(1), b.size(0), "inner sizes differ: {} and {}", a, b);
//       return rule.contiguous({a.size(0), b.size(1)}, rule.same_dtype(a, b));
//     }
//
// A composite calls other rules as functions. registry.h says how to register one.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>
#include <vector>

#include "refold/core/list.h"
#include "refold/core/operator.h"
#include "refold/core/settings.h"
#include "refold/core/size.h"

namespace refold {

/// Sizes or strides.
using Sizes = SmallVector<Size>;
/// Dimensions, or other plain integers.
using Dims = SmallVector<int64_t>;
/// An integer, float, boolean or complex number, symbolic or not.
using Scalar = Argument;

/// A tensor while a rule runs: a plain value that is not interned. `RuleContext` makes new ones.
/// To make a view, copy a tensor and change its sizes, strides and offset. A default-constructed
/// tensor stands for an absent result.
struct Tensor {
  DType dtype = DType::float32;
  Device device;
  Layout layout = Layout::strided;
  bool requires_grad = false;
  bool conjugate = false;
  bool negative = false;
  bool inference = false;
  /// A Python number that was given for a tensor. It has rank 0, and counts least in promotion.
  bool is_number = false;
  StorageId storage{};
  Size offset;
  Sizes sizes;
  Sizes strides;

  bool is_absent() const { return storage == StorageId{}; }
  int64_t rank() const { return sizes.size(); }
  /// A negative `dim` counts from the end. Throws `ShapeError` if there is no such dimension.
  Size size(int64_t dim) const { return sizes[dim < 0 ? dim + rank() : dim]; }
  Size stride(int64_t dim) const { return strides[dim < 0 ? dim + rank() : dim]; }
  /// The number of elements.
  Size numel() const;
};

/// The result of an operator that returns `Tensor[]`.
using Tensors = std::vector<Tensor>;

namespace detail {
struct Call;

/// A value to put in a message. It refers to the value, and is formatted only on failure.
struct Shown {
  enum class Kind : uint8_t { size, floating, text, dtype, device, sizes, dims, argument };

  Shown(Size value) : kind(Kind::size), size(value) {}
  template <std::integral T>
  Shown(T value) : Shown(Size(static_cast<int64_t>(value))) {}
  Shown(const double& value) : kind(Kind::floating), data(&value) {}
  Shown(std::string_view text) : kind(Kind::text), data(text.data()), size(std::ssize(text)) {}
  Shown(const char* text) : Shown(std::string_view(text)) {}
  Shown(const DType& value) : kind(Kind::dtype), data(&value) {}
  Shown(const Device& value) : kind(Kind::device), data(&value) {}
  Shown(List<Size> items) : kind(Kind::sizes), data(items.data()), size(items.size()) {}
  Shown(const Sizes& items) : Shown(List<Size>(items)) {}
  Shown(const Tensor& tensor) : Shown(tensor.sizes) {}
  Shown(List<int64_t> items) : kind(Kind::dims), data(items.data()), size(items.size()) {}
  Shown(const Dims& items) : Shown(List<int64_t>(items)) {}
  Shown(const Argument& value) : kind(Kind::argument), data(&value) {}

  Kind kind;
  const void* data = nullptr;
  Size size;
};
}  // namespace detail

/// One call of an operator, as its rule sees it.
///
/// In a message, each `{}` stands for the next value: a number, text, dtype, device, list, scalar,
/// or a tensor, which shows as its shape. The operator's name is put in front.
class RuleContext {
 public:
  explicit RuleContext(detail::Call& call) : call_(call) {}

  ShapeEnv& shapes() const;
  const Settings& settings() const;
  /// The device that the tensor arguments share, or the default one if there are none.
  Device device() const;
  /// The arguments as given, one for each parameter and then the variadic ones.
  std::span<const Argument> arguments() const;
  /// Every tensor among the arguments, in order, after autocast.
  List<Tensor> tensors() const;

  /// New tensors on `device()`. They require a gradient if grad mode is on, an argument requires
  /// one and the dtype can have one; clear the flag on a result that is not differentiable.
  Tensor contiguous(List<Size> sizes, DType dtype);
  Tensor strided(List<Size> sizes, List<Size> strides, DType dtype);
  /// A new tensor that keeps the order of `tensor`'s strides, as `empty_like` does.
  Tensor like(const Tensor& tensor, DType dtype);

  /// Records a write to the tensor's contents, and returns the tensor as it is afterwards. Writes
  /// that the schema marks with `(a!)` are recorded anyway.
  Tensor write(const Tensor& tensor);
  /// Replaces the operator's effects by those of this call, as for dropout when not training.
  void set_effects(Effects effects);

  /// Appends a result. Only a rule that returns `void` needs these.
  void emit(const Tensor& result);
  void emit(List<Tensor> results);
  void emit(Size result);
  void emit(Condition result);
  void emit(const Argument& result);

  /// Throws `ShapeError`: the arguments are wrong.
  template <class... Values>
  [[noreturn]] void fail(const char* message, const Values&... values) const {
    raise_invalid(message, {detail::Shown(values)...});
  }
  /// Throws `NoRuleError`: the arguments may be right, but the rule does not cover them.
  template <class... Values>
  [[noreturn]] void unsupported(const char* message, const Values&... values) const {
    raise_unsupported(message, {detail::Shown(values)...});
  }
  /// Fails unless the condition holds. It may add a guard or a runtime assert; see `expect`.
  template <class... Values>
  void require(Condition condition, const char* message, const Values&... values) const {
    if (!expect(condition)) [[unlikely]]
      raise_invalid(message, {detail::Shown(values)...});
  }
  template <class... Values>
  void require_equal(Size a, Size b, const char* message, const Values&... values) const {
    if (!expect(a == b)) [[unlikely]]
      raise_invalid(message, {detail::Shown(values)...});
  }
  void require_rank(const Tensor& tensor, int64_t rank) const;
  void require_rank(const Tensor& tensor, int64_t least, int64_t most) const;
  void require_shape(const Tensor& tensor, List<Size> sizes) const;
  /// The dtype of both; fails if they differ.
  DType same_dtype(const Tensor& a, const Tensor& b) const;

  /// `dim` counted from the front. Rank 0 takes 0 and -1, as rank 1 does. Fails if out of range.
  int64_t wrap_dim(int64_t dim, int64_t rank) const;

  detail::Call& call() const { return call_; }

 private:
  using ShownList = std::initializer_list<detail::Shown>;
  [[noreturn, gnu::cold]] void raise_invalid(const char* message, ShownList values) const;
  [[noreturn, gnu::cold]] void raise_unsupported(const char* message, ShownList values) const;

  detail::Call& call_;
};

}  // namespace refold
