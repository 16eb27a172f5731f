// Which of a graph's outputs send a gradient back to each value.
#pragma once

#include "regions/node_sequence.h"

namespace refold::detail {

/// A compiled function takes a missing gradient for zero, which becomes NaN behind a `sqrt` or a
/// `log`, where the whole graph would not have computed that gradient at all.
class Gradients {
 public:
  explicit Gradients(const NodeSequence& nodes);

  static constexpr uint32_t no_outputs = 0;
  /// Equal numbers are equal sets of outputs.
  uint32_t reached_from(ValueId value) const { return reached_[cell(value)]; }
  /// Also true for a value that refold cannot see into, such as a tensor subclass.
  bool may_need_gradient(ValueId value) const;

 private:
  size_t cell(ValueId value) const;
  void add(ValueId value, uint32_t outputs);
  uint32_t joined(uint32_t a, uint32_t b);
  /// Returns the outputs that reach the node, among which are the given ones.
  uint32_t trace_back(uint32_t position, uint32_t outputs);

  const NodeSequence& nodes_;
  // Sorted lists of the outputs' positions.
  WordTable sets_;
  // By storage, and then by value for those that have none.
  std::vector<uint32_t> reached_;
};

}  // namespace refold::detail
