// Region finding for a front end that keeps its own IR. It describes its nodes, with no rules, and
// gets an answer in its own tags. Nothing is rewritten.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "refold/graph/analysis.h"

namespace refold {

/// One copy of a body. Position k means the same in each call of that body.
struct RegionCall {
  /// Consecutive nodes, those of nested calls included.
  std::vector<Tag> nodes;
  /// The values from outside that they use, in the order of first use.
  std::vector<Tag> operands;
  /// The values that they define and that this copy or another needs outside.
  std::vector<Tag> results;
  /// The body that holds this call, and which call of that body; empty at the top level.
  std::optional<size_t> parent;
  size_t parent_call = 0;
};

/// The answer of `GraphBuilder::find_regions`.
struct Regions {
  /// For each of `analysis.bodies`, its copies in order. A nested one is listed for every copy of
  /// its parent.
  std::vector<std::vector<RegionCall>> calls;
  /// Its mismatches and refusals carry tags too.
  Analysis analysis;
};

/// Takes a graph in execution order. It copies all that it is given. A call that throws
/// `UsageError` adds nothing.
class GraphBuilder {
 public:
  /// An input or a result.
  struct NewValue {
    /// A tensor of the builder's mode; those with equal storage ids alias, so a view is
    /// `FakeTensor{meta, base.storage}`. Or a scalar, symbolic or not. Or, for anything else, none
    /// or bytes that describe it. Only tensors and integers enter a region, and only tensors leave
    /// it.
    Argument value{};
    Tag tag = no_tag;
    /// A label, which need not be unique.
    std::string_view name{};
  };

  /// A call of one of the front end's operators.
  struct NewNode {
    /// Any text. Equal names are one operator, and the registry is not consulted.
    std::string_view op{};
    /// Values and `constant`s. `Operand::list(n)` groups the next n, which are not lists.
    std::span<const Operand> operands{};
    /// None, or one for each argument, empty for one given by position. They are compared.
    std::span<const std::string_view> argument_names{};
    std::span<const NewValue> results{};
    /// The tensors whose storage it writes to.
    std::span<const ValueId> writes{};
    /// `unknown` keeps the node out of every region. Scopes nest, and a region holds one whole, or
    /// lies inside it or outside it. Copies in scopes that were opened differently stay apart.
    Effects effects = Effects::none;
    /// It changes the sizes or strides of its first argument in place.
    bool changes_metadata = false;
    Tag tag = no_tag;
    std::string_view name{};
    Location location{};
  };

  /// Each node runs under the settings that `mode` has when it is added. The mode must outlive the
  /// builder.
  explicit GraphBuilder(FakeMode& mode);
  ~GraphBuilder();
  GraphBuilder(GraphBuilder&&) noexcept;
  GraphBuilder& operator=(GraphBuilder&&) noexcept;

  /// An attribute, compared by type and bits: a scalar, a string, `Argument::bytes` and so on, or a
  /// list of these. Tensors and symbolic scalars are values, and are refused here.
  Operand constant(const Argument& attribute);

  /// A value from outside the graph. Inputs may be added between nodes.
  ValueId add_input(const NewValue& input);
  /// Returns the node's results, in a span that lasts until the next node is added.
  std::span<const ValueId> add_node(const NewNode& node);
  /// Says that `value` is needed after the graph has run.
  void add_output(ValueId value);

  /// Finds the regions that `fold` would. It may be called again, also after adding more.
  Regions find_regions(const FoldOptions& options = {}) const;

  /// How this graph (left) first differs from `other`, given results included; empty if it does
  /// not.
  std::optional<Mismatch> first_mismatch(const GraphBuilder& other) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace refold
