// An FX graph as Python describes it, node by node. `_core.pyi` has the Python view of this.
#pragma once

#include <nanobind/nanobind.h>

#include <deque>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "fx_folding.h"
#include "refold/graph/graph_writer.h"
#include "refold/tools/report.h"

namespace refold::python {

namespace nb = nanobind;

/// An argument that is an earlier value of the same graph.
struct Use {
  uint32_t value;
};

/// An argument that is a finished graph.
struct InnerGraph {
  uint32_t graph;
};

/// A constant that only Python can read. Equal texts are equal constants.
struct Opaque {
  std::string text;
};

/// A symbolic scalar, as SymPy's `srepr` text.
struct Symbolic {
  std::string text;
};

/// An example is a scalar, one of the two structs above, or for a tensor a tuple of a number from
/// `layout` and a key that is equal for tensors that share memory. An argument is a scalar, one of
/// the four, or a flat list of those. Nodes and values are numbered from zero in each graph.
class FxProgram {
 public:
  void declare_symbol(const std::string& name, std::optional<int64_t> hint, int64_t min,
                      int64_t max);
  /// `extents` are the sizes, the strides and then the offset.
  uint32_t layout(std::string_view dtype, std::string_view device, const nb::list& extents,
                  bool requires_grad, bool conjugate, bool negative, bool inference);
  /// Sets those of the nodes that follow. The first call sets those that the root is entered with.
  void set_settings(bool grad_enabled, bool inference_mode,
                    std::optional<std::string_view> autocast_cpu,
                    std::optional<std::string_view> autocast_cuda, std::string_view default_dtype);

  /// Graphs nest. The last one that is ended is the root.
  void begin_graph();
  uint32_t end_graph(const nb::list& outputs);

  uint32_t add_input(std::string_view name, nb::handle example);
  /// With an empty `identity`, `op` is a registered operator and the arguments are bound to its
  /// schema. Otherwise two calls have one operator if `op`, `identity` and `names` are equal.
  /// Returns the number of the first result.
  uint32_t add_node(std::string_view op, std::string_view identity, const nb::list& arguments,
                    const std::vector<std::string_view>& names, const nb::list& results,
                    const detail::Observation& seen, std::string_view annotation,
                    std::string_view name, std::string_view source, std::string_view module,
                    std::string_view why_unknown);

  /// See `body_key`. It is that of the root.
  nb::bytes key() const;
  std::pair<std::shared_ptr<Folding>, tools::Report> fold(const std::string& name,
                                                          const detail::Target& target,
                                                          uint32_t min_nodes, bool lifts_numbers);
  /// A graph of the folded program, as `read_graph` gives it. A value is the number that it was
  /// added under, or is negative for a lifted number. A node is `(its number among those of all
  /// graphs, its lifted number or None, the graphs that it takes)`.
  nb::tuple graph(uint32_t number) const;

 private:
  struct OpenGraph : detail::GraphWriter {
    SettingsId settings{};
  };

  Argument scalar(nb::handle value);
  Argument example_of(nb::handle value);
  Operand operand(nb::handle argument);
  void append_argument(nb::handle argument);
  void bind(const Operator& op, const nb::list& arguments, std::span<const std::string_view> names);

  Context context_;
  FakeMode mode_{context_};
  Program program_{mode_};
  std::shared_ptr<Folding> folding_;
  std::deque<OpenGraph> open_;
  std::unordered_map<uint64_t, StorageId> storages_;
  std::map<std::string, SymInt, std::less<>> symbols_;
  std::map<std::string, Argument> expressions_;
  /// By a node's tag.
  std::vector<std::string> why_unknown_;
  std::vector<Operand> operands_;
};

}  // namespace refold::python
