// The IR: a list of nodes in execution order, each value defined once and before its uses.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "refold/core/context.h"
#include "refold/core/location.h"

namespace refold {

namespace detail {
struct Observation;
}  // namespace detail

/// A node's position in its graph.
enum class NodeId : uint32_t {};
/// An input or a result within one graph. A node's results have consecutive ids.
enum class ValueId : uint32_t {};
/// A graph within a `Program`.
enum class GraphId : uint32_t {};

constexpr uint32_t index(NodeId id) { return static_cast<uint32_t>(id); }
constexpr uint32_t index(ValueId id) { return static_cast<uint32_t>(id); }
constexpr uint32_t index(GraphId id) { return static_cast<uint32_t>(id); }

/// The producer of an input.
inline constexpr NodeId no_node{UINT32_MAX};

/// Says where a node or value came from. It survives folding and inlining, and no comparison reads
/// it.
using Tag = uint64_t;
/// The tag of what refold itself made.
inline constexpr Tag no_tag = UINT64_MAX;

/// One element of a node's arguments, in prefix order: a list is followed by its items, which are
/// not lists. A list of nothing but constants is one constant.
class Operand {
 public:
  enum class Kind : uint32_t { constant, value, list, graph };

  /// None.
  constexpr Operand() = default;
  constexpr Operand(ConstantId id) : payload_(static_cast<uint32_t>(id)) {}
  constexpr Operand(ValueId id) : kind_(Kind::value), payload_(index(id)) {}
  constexpr Operand(GraphId id) : kind_(Kind::graph), payload_(index(id)) {}
  static constexpr Operand list(uint32_t length) { return {Kind::list, length}; }

  constexpr Kind kind() const { return kind_; }
  constexpr bool is_value() const { return kind_ == Kind::value; }
  /// Each of these requires its kind.
  constexpr ConstantId constant() const { return ConstantId{payload_}; }
  constexpr ValueId value() const { return ValueId{payload_}; }
  constexpr GraphId graph() const { return GraphId{payload_}; }
  constexpr uint32_t length() const { return payload_; }

  friend constexpr bool operator==(Operand, Operand) = default;

 private:
  constexpr Operand(Kind kind, uint32_t payload) : kind_(kind), payload_(payload) {}

  Kind kind_ = Kind::constant;
  uint32_t payload_ = 0;
};

/// A call. It has one argument for each parameter of its operator, defaults included, and then the
/// variadic ones.
struct Node {
  OpId op = nullptr;
  /// Owned by the `Program`, or null. A label only.
  const Location* location = nullptr;
  /// Set if the node runs under other settings than its graph was entered with.
  std::optional<SettingsId> settings;
  uint32_t first_operand = 0;
  uint32_t operand_count = 0;
  uint32_t first_result = 0;
  uint32_t result_count = 0;
  /// What the source says of the node and refold does not understand, such as a user's annotation.
  /// Nodes are equal only if these are. None by default.
  ConstantId annotation{};
  /// Internal. Owned by the `Program`, or null.
  const detail::Observation* observation = nullptr;

  ValueId result(uint32_t position = 0) const { return ValueId{first_result + position}; }
};

/// The side data of a node or value. The name is owned by the `Program`.
struct Label {
  /// Unique among a graph's values. Empty for a result that is absent or that nobody named.
  std::string_view name{};
  Tag tag = no_tag;
};

/// Built by appending, and immutable once it is in a `Program`.
class Graph {
 public:
  /// What to append. Results are added after it, with `add_result`.
  struct NewNode {
    OpId op = nullptr;
    std::span<const Operand> operands{};
    Label label{};
    const Location* location = nullptr;
    std::optional<SettingsId> settings{};
    ConstantId annotation{};
    const detail::Observation* observation = nullptr;
  };

  /// An input may be added at any time but between a node and its results.
  ValueId add_input(Label label);
  NodeId add_node(const NewNode& node);
  /// One more result of the last node.
  ValueId add_result(Label label);
  /// Each output is a value or a constant.
  void set_outputs(std::vector<Operand> outputs) { outputs_ = std::move(outputs); }
  /// See `recorded`. `argument` is a tensor or a scalar.
  void record(ValueId value, const Argument& argument);
  void set_name(std::string_view name) { name_ = name; }
  void set_function(std::string_view function) { function_ = function; }
  void reserve(size_t nodes, size_t values, size_t operands);

  /// A label, such as `subgraph_0`, that is owned by the `Program`. Equal names prove nothing.
  std::string_view name() const { return name_; }
  /// For a body from a `SubgraphTable`, the name of the region that it was traced for. A label too.
  std::string_view function() const { return function_; }
  std::span<const ValueId> inputs() const { return inputs_; }
  std::span<const Operand> outputs() const { return outputs_; }
  std::span<const Node> nodes() const { return nodes_; }
  const Node& node(NodeId id) const { return nodes_[index(id)]; }
  std::span<const Operand> operands(const Node& node) const {
    return {operands_.data() + node.first_operand, node.operand_count};
  }
  size_t value_count() const { return producers_.size(); }
  NodeId producer(ValueId value) const { return producers_[index(value)]; }

  const Label& label(ValueId value) const { return value_labels_[index(value)]; }
  const Label& label(NodeId node) const { return node_labels_[index(node)]; }
  /// The node's own name, or else that of its first named result, or else its operator's.
  std::string_view display_name(NodeId node) const;

  /// What was given for a value, or null. Each input of a root graph has this as its example, and
  /// inputs with equal storage ids alias. For a result it is used only where no rule applies.
  const Argument* recorded(ValueId value) const;

 private:
  ValueId add_value(Label label, NodeId producer);

  std::string_view name_;
  std::string_view function_;
  std::vector<Node> nodes_;
  std::vector<Operand> operands_;
  std::vector<ValueId> inputs_;
  std::vector<Operand> outputs_;
  std::vector<NodeId> producers_;
  std::vector<Label> node_labels_;
  std::vector<Label> value_labels_;
  std::vector<std::optional<Argument>> recorded_;
};

/// Appends a list of `items` to `operands` in its normal form: one constant if every item is one.
void append_list(std::vector<Operand>& operands, std::span<const Operand> items, Context& context);

/// Calls `visit(position, operands)` for each argument: one operand, or a list and its items.
template <class Visit>
void for_each_argument(std::span<const Operand> operands, Visit&& visit) {
  for (size_t at = 0, position = 0; at < operands.size(); ++position) {
    const size_t width = operands[at].kind() == Operand::Kind::list ? operands[at].length() + 1 : 1;
    visit(position, operands.subspan(at, width));
    at += width;
  }
}

}  // namespace refold
