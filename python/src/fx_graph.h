// An FX graph as Python describes it, node by node. `_core.pyi` has the Python view of this.
#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <string>
#include <vector>

#include "refold/graph/builder.h"
#include "refold/tools/report.h"

namespace refold::python {

namespace nb = nanobind;

/// An argument that is an earlier value.
struct Use {
  uint32_t value;
};

/// A constant that Python has spelled out. Equal spellings are equal constants.
struct Spelled {
  std::string text;
};

/// A symbolic integer, as SymPy's `srepr` text.
struct Symbolic {
  std::string text;
};

struct TensorFacts {
  std::string dtype;
  std::string device;
  /// Each an `int` or a `Symbolic`: the sizes, the strides and then the offset.
  nb::list extents;
  bool requires_grad;
  /// Equal for tensors that share memory.
  uint64_t storage;
};

struct FxNode {
  std::string op;
  nb::list arguments;
  std::vector<std::string> names;
  nb::list results;
  std::vector<uint32_t> writes;
  bool is_random = false;
  /// Whether to prefer what refold's rule for `op` says to the results and writes given here.
  bool uses_rule = false;
  /// Why the node must stay in the caller; empty if it need not.
  std::string refusal;
  bool grad_enabled = true;
  /// How many earlier nodes may have changed global state. Nodes with different counts never match.
  int64_t state_changes = 0;
  std::string name, source, module;
};

using GradientCheck = decltype(FoldOptions::find_partial_gradient);

class FxGraph {
 public:
  void declare_symbol(const std::string& name, std::optional<int64_t> hint, int64_t min,
                      int64_t max);
  /// These two return the number of the first new value.
  uint32_t add_input(nb::handle value, const std::string& name);
  uint32_t add_node(const FxNode& node);
  void add_output(uint32_t value) { builder_.add_output(ValueId{value}); }

  /// Nodes and values are tagged with their numbers. Bodies do not nest.
  std::pair<tools::Report, std::vector<std::vector<RegionCall>>> find_regions(
      const std::string& name, uint32_t min_nodes, const GradientCheck& check);

 private:
  Argument scalar(nb::handle value);
  Argument value_of(nb::handle value);
  Operand operand(nb::handle argument);
  const CallResult* call_rule(const FxNode& node, std::span<const Operand> operands);

  Context context_;
  FakeMode mode_{context_};
  GraphBuilder builder_{mode_};
  std::vector<Argument> values_;
  std::map<uint64_t, StorageId> storages_;
  std::map<std::string, SymInt, std::less<>> symbols_;
  std::map<std::string, Argument> expressions_;
  std::vector<std::string> refusals_;
};

}  // namespace refold::python
