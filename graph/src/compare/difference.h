// Turning a difference between two encodings into a `Mismatch` that a person can act on.
#pragma once

#include "compare/encoding.h"
#include "refold/graph/mismatch.h"

namespace refold::detail {

/// An encoding with its fields, and the encoder that made it.
struct DescribedRegion {
  const RegionEncoder& encoder;
  Encoding encoding{.fields = std::vector<Field>()};
};

/// Which part of a value's metadata differs.
enum class Property : uint8_t {
  other,
  dtype,
  device,
  size,
  /// A size that is equal in the example.
  symbol,
  strides,
  offset,
  requires_grad,
  /// No metadata, but a constant with advice of its own.
  drop_rate,
};

struct Difference : Mismatch {
  Property property = Property::other;
  /// Set only where it is known: the constant can become an operand of any body, or of a compiled
  /// function, or a copy can stand in for the tensor that overlaps.
  bool may_be_lifted = false;
  bool may_be_lifted_in_a_function = false;
  bool may_be_cloned = false;
};

/// The difference between the field `left_at` of one region and `right_at` of the other.
Difference explain(const DescribedRegion& left, size_t left_at, const DescribedRegion& right,
                   size_t right_at);

/// A graph with what it was entered with. `facts` is for one whose results were given.
struct EnteredGraph {
  const Program& program;
  const Graph& graph;
  std::span<const Argument> values;
  SettingsId settings{};
  const GraphFacts* facts = nullptr;
};

std::optional<Difference> first_mismatch(const EnteredGraph& left, const EnteredGraph& right);

/// The name, module, source line and tag of a node.
MismatchSide side_of(const Graph& graph, NodeId node);

}  // namespace refold::detail
