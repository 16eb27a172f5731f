// The state of one call of a rule, behind `RuleContext`.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "refold/core/hidden_effects.h"
#include "refold/core/registry.h"
#include "refold/core/run_rule.h"

namespace refold::detail {

/// How an operator is derived from the one that its rule was written for.
enum class Form : uint8_t {
  plain,
  /// `add_` from `add`: the result must fit the first argument, which is written and returned.
  in_place,
  /// `t_` from `t`: the first argument takes the metadata of the view.
  in_place_view,
  /// `t_copy` from `t`: each view becomes a new contiguous tensor.
  copy,
};

struct RuleEntry {
  Rule rule;
  Traits traits = Traits::none;
  Form form = Form::plain;
  /// One for each parameter of the schema.
  std::vector<TypeCode> types;
  std::span<const HiddenEffect> hidden;

  bool has(Traits trait) const {
    return (static_cast<uint16_t>(traits) & static_cast<uint16_t>(trait)) != 0;
  }
};

/// Memory that lasts for one call. The usual call fits in the inline part.
class CallArena {
 public:
  template <class T>
  T* allocate(size_t count) {
    return static_cast<T*>(allocate_bytes(count * sizeof(T[1])));
  }

 private:
  void* allocate_bytes(size_t bytes);

  static constexpr size_t inline_bytes = 4096;
  size_t used_ = 0;
  std::vector<std::unique_ptr<std::byte[]>> overflow_;
  alignas(std::max_align_t) std::byte inline_[inline_bytes];
};

struct Call {
  /// Checks the arguments against the schema, and unpacks their tensors.
  Call(const Operator& op, std::span<const Argument> arguments, const RuleEnvironment& environment,
       Outcome& outcome);

  const Operator& op;
  std::span<const Argument> arguments;
  const RuleEnvironment& environment;
  Outcome& outcome;
  /// The `ShapeEnv::epoch` when the call began.
  uint64_t epoch;
  Device device;
  /// Whether new floating-point tensors require a gradient.
  bool records_grad = false;

  CallArena arena;
  /// Argument `i` holds `tensors[first_tensor[i]]` up to `tensors[first_tensor[i + 1]]`.
  size_t* first_tensor = nullptr;
  struct Unpacked {
    Tensor* data = nullptr;
    size_t count = 0;
    Tensor* begin() const { return data; }
    Tensor* end() const { return data + count; }
    ~Unpacked() { std::destroy_n(data, count); }
  } tensors;

  std::span<Tensor> tensors_of(size_t position) const {
    return {tensors.data + first_tensor[position], tensors.data + first_tensor[position + 1]};
  }
};

}  // namespace refold::detail
