// A program that came of running a module, flat or folded, in the form that Python makes FX from.
#pragma once

#include <memory>

#include "fx_folding.h"
#include "refold/tools/report.h"
#include "trace_store.h"

namespace refold::python {

/// A value of a graph. One object stands for it wherever it is used.
struct TracedValue {
  /// Its name in the graph; an input of the root has the one that it was added under.
  std::string name;
  /// For a tensor, the argument of `TraceStore::meta_to_python`, and otherwise -1.
  int64_t meta = -1;
  uint64_t storage = 0;
  /// For anything else, as `TraceStore::to_python` gives it.
  nb::object scalar;
  /// It is a number that differs between the calls of its body, and has none of the above.
  bool is_lifted = false;
};

class TracedProgram {
 public:
  TracedProgram(std::shared_ptr<TraceStore> store, Program program)
      : store_(std::move(store)), flat_(program), program_(std::move(program)) {}

  std::shared_ptr<TraceStore> store() const { return store_; }
  uint32_t root() const { return index(program_.root_id()); }
  /// Null for a program as it was traced.
  std::shared_ptr<Folding> folding() const { return folding_; }
  /// As `read_graph` gives it. A node has the fields of `TracedNode` in `_emit/graphs.py`.
  nb::tuple graph(uint32_t number) const;
  /// For each node of the flat root, its module and its stack.
  nb::list sites() const;
  /// `(position of the node, storage)` for each write of the flat root.
  nb::list written() const;
  /// Whether it draws random numbers.
  bool draws() const;
  /// Whether it records anything for a backward pass.
  bool trains() const;
  /// `(symbol, kind, guard, operator, source, declaration)` for each guard on the inputs.
  nb::list violations() const;

  /// The folded program with its report. The target is an export, unless another is given.
  std::pair<TracedProgram, tools::Report> fold(const std::string& name, uint32_t min_nodes,
                                               bool lifts_numbers, double trace_seconds,
                                               const std::optional<detail::Target>& target) const;

 private:
  std::shared_ptr<TraceStore> store_;
  Program flat_;
  Program program_;
  std::shared_ptr<Folding> folding_;
};

}  // namespace refold::python
