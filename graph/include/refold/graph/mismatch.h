// Why two regions are not one body, as plain data. All text is as it came from the program: pass
// it through `printable` or escape it before showing it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "refold/graph/graph.h"

namespace refold {

/// Which part of a region differs.
enum class MismatchKind : uint8_t {
  /// Another operator, or a node that only one side has. Spelled `operator`.
  op,
  /// An argument's type or bits.
  constant,
  /// Which value an argument or output is, or how many there are.
  wiring,
  /// The dtype, a size, a stride or another property of an input, or of a result that was given.
  metadata,
  /// Which tensors share storage.
  aliasing,
  /// Grad mode, autocast or another ambient setting.
  settings,
  /// The writes or effects that were given for a node.
  effects,
};

/// As the enumerator is spelled, but `operator` for `op`.
std::string_view to_string(MismatchKind kind);

/// One side of a difference. Text that is not known is empty.
struct MismatchSide {
  /// The name of the node, or of the input.
  std::string node;
  std::string module;
  /// Such as `model.py:41`. For an input, the line of its first use.
  std::string source;
  /// What this side has at the mismatch's path, such as `0.5` or `bfloat16`.
  std::string value;
  /// That of the node, or of the input.
  Tag tag = no_tag;
};

/// One difference between two regions.
struct Mismatch {
  MismatchKind kind = MismatchKind::op;
  /// Such as `aten.mul.Tensor, argument other` or `input x, size 1`. Inside a nested body it starts
  /// with the calls that lead there, each followed by ` > `.
  std::string path;
  /// The earlier or more common region, and the one that differs from it.
  MismatchSide left, right;
};

/// One line with the kind, the path, and each side's value, node, module and source line.
std::string to_string(const Mismatch& mismatch);

/// The copies that have one value at a near miss's path.
struct Variant {
  std::string value;
  /// A label for each copy: its module, or else the name of its first node.
  std::vector<std::string> copies;
};

/// One node of each of two copies. A side is empty where only the other has a node.
struct ComparedLine {
  std::string left, right;
  bool differs = false;
};

/// One cause that keeps copies apart which are otherwise equal, however many copies it affects.
struct NearMiss {
  /// The first two variants, side by side.
  Mismatch mismatch;
  /// Two or more; that of `mismatch.left` comes first.
  std::vector<Variant> variants;
  /// About how many fewer nodes would be left to compile without this cause.
  uint64_t cost = 0;
  /// Such as `model.layers.17 differs from model.layers.0`.
  std::string summary;
  /// What the user could change, or that there is nothing to do.
  std::string advice;
  /// What else differs in the very same copies.
  std::vector<Mismatch> others{};
  /// The copies that differ only because of what they get from these.
  std::vector<std::string> spreads_to{};
  /// The nodes around the mismatch.
  std::vector<ComparedLine> lines{};
  /// The position of `mismatch.right` among the nodes of the root, if it is one of them.
  std::optional<uint32_t> position{};
  /// About how much compile time `cost` is. Zero unless a compile was timed.
  double seconds = 0;
};

/// How the layers of one list are meant to differ, as stages of other widths do. It needs no fix.
struct Design {
  /// Such as `stages.*.layers.*: 4 stages of different shapes`.
  std::string summary;
  /// A label for each layer, as in `Variant`.
  std::vector<std::string> copies;
  /// About how many nodes are compiled for the kinds of layer after the first.
  uint64_t cost = 0;
};

/// Why a node of a repeat must stay in the caller.
enum class RefusalReason : uint8_t {
  /// It writes to a tensor that comes from outside the region.
  writes_input,
  /// Its result is needed outside, and shares storage with an input of the region.
  result_aliases_input,
  /// Its result is needed outside, and shares storage with another such result.
  results_alias,
  /// The region would hold part of a scope.
  splits_scope,
  /// Its operator has no schema, and was not declared pure.
  unknown_operator,
  /// Propagation failed there.
  failed_node,
  /// It makes or asserts on a size or scalar that depends on data.
  data_dependent,
  /// It touches a tensor whose sizes or strides are changed in place.
  changes_metadata,
  /// A value would cross the boundary that is neither a plain tensor nor an integer operand.
  unsupported_value,
  /// Nothing would use the call's results, so a compiler could drop it.
  no_results,
  /// It has effects, and a compiler could merge two calls with the same operands.
  repeated_effect,
  /// It takes an effect token, which PyTorch cannot load from inside a body.
  effect_token,
  /// Its result may get no gradient while another does.
  partial_gradient,
  /// Its result is needed outside, and starts at an offset in its storage.
  storage_offset,
  /// It draws random numbers, and the compiler would not keep calls in order.
  order_of_draws,
  /// It has a graph of its own, which the target cannot put inside a body.
  inner_graph,
  /// It writes to a tensor that must not be passed from one compiled function to another before.
  later_write,
};

/// As the enumerator is spelled.
std::string_view to_string(RefusalReason reason);

/// One cause for which a repeat was refused or shrunk, however many copies it affects.
struct Refusal {
  RefusalReason reason = RefusalReason::writes_input;
  /// The node at fault in the first copy. Its `value` is the operator's name.
  MismatchSide where;
  /// A label for each copy, as in `Variant`.
  std::vector<std::string> copies;
  /// True if the rest of the repeat is shared, and false if none of it is.
  bool shrunk = false;
  /// About how many fewer nodes would be left to compile without this cause.
  uint64_t cost = 0;
  /// Such as `aten.add_.Tensor writes to a tensor from outside the region`.
  std::string summary;
  /// These three are as in `NearMiss`.
  std::string advice;
  std::optional<uint32_t> position{};
  double seconds = 0;
};

/// Joins labels, with runs of numbers shortened: `model.layers.0-16, 18-79`. Empty and repeated
/// labels are left out.
std::string summarize_labels(const std::vector<std::string>& labels);

}  // namespace refold
