// How to compute each symbolic scalar that a module has seen. Most are never passed to an operator,
// so a scalar becomes nodes only when it is.
#pragma once

#include <array>
#include <map>
#include <set>

#include "trace_store.h"

namespace refold::python {

/// The origin of a stride or an offset, and of what is computed from one. A size may have the same
/// expression, and must not be read from a stride, which the program's inputs do not promise.
inline constexpr Origin from_stride{1};

/// A value: a region works on a copy, which ends with it.
class SizeRecipes {
 public:
  struct Recipe {
    /// A function on sizes with its operands, or a reader with the position in `tensor`.
    const TorchOperator* op = nullptr;
    std::array<Argument, 3> operands;
    size_t operand_count = 0;
    std::optional<Value> tensor;
    /// The node's result, if there is one to use.
    std::optional<Value> value;
    /// It follows from the sizes of the inputs alone, so it keeps no other tensor alive.
    bool from_inputs = false;
  };
  struct Readers {
    const TorchOperator* size = nullptr;
    const TorchOperator* stride = nullptr;
    const TorchOperator* offset = nullptr;
  };

  /// Each keeps an earlier recipe for the same scalar, unless only the new one is from the inputs.
  void add_value(const Argument& scalar, const Value& value, bool from_inputs);
  void add_arithmetic(const Argument& result, const TorchOperator& op,
                      std::span<const Argument> operands);
  /// Without a reader of strides, only the sizes are added.
  void add_tensor(const Value& tensor, const Context& context, const Readers& readers);

  /// Drops what would be read from `storage`, whose tensor has other metadata now.
  void forget_readings(StorageId storage);
  /// Arithmetic is done again in each module, so that the first layer equals the others.
  void forget_arithmetic();
  void set_value(Recipe& recipe, const Value& value);

  /// Null if there is none.
  Recipe* find(const Argument& scalar);

 private:
  using Key = std::pair<ExprId, Origin>;
  void add(const Argument& scalar, const Recipe& recipe);

  std::map<Key, Recipe> recipes_;
  std::set<MetaId> seen_;
  bool has_arithmetic_values_ = false;
};

}  // namespace refold::python
