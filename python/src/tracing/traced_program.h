// A program that came of running a module, flat or folded, in the form that Python makes FX from.
#pragma once

#include <memory>

#include "refold/tools/report.h"
#include "trace_store.h"

namespace refold::python {

/// A value of a graph. One object stands for it wherever it is used.
struct TracedValue {
  /// Its name in the graph; an input of the root has the one that it was added under.
  std::string name;
  /// For a tensor, the argument of `TraceStore::spell_meta`, and otherwise -1.
  int64_t meta = -1;
  uint64_t storage = 0;
  /// For anything else, as `TraceStore::spell` gives it.
  nb::object scalar;
  /// The position of the last node that uses it, or the number of nodes for an output, or -1.
  int64_t last_use = -1;
};

class TracedProgram {
 public:
  TracedProgram(std::shared_ptr<TraceStore> store, Program program)
      : store_(std::move(store)), flat_(program), program_(std::move(program)) {}

  std::shared_ptr<TraceStore> store() const { return store_; }
  uint32_t root() const { return index(program_.root_id()); }
  /// `(inputs, nodes, outputs)`. A node is `(target, args, kwargs, results, form, scope, site)`. A
  /// call of bodies has its operator's name as its target and their numbers as its `kwargs`. A site
  /// is `(stack, module, function, calls of the function)`, or None for a call that folding made.
  nb::tuple graph(uint32_t number) const;
  /// For each node of the flat root, its module and its stack.
  nb::list sites() const;
  /// `(position of the node, storage)` for each write of the flat root.
  nb::list written() const;
  /// Whether it draws random numbers.
  bool draws() const;
  /// `(symbol, kind, guard, operator, source, declaration)` for each guard on the inputs.
  nb::list violations() const;

  /// The folded program with its report. If it lifts numbers, only the report is of use.
  std::pair<TracedProgram, tools::Report> fold(const std::string& name, uint32_t min_nodes,
                                               bool lifts_numbers, double trace_seconds) const;

 private:
  std::shared_ptr<TraceStore> store_;
  Program flat_;
  Program program_;
};

}  // namespace refold::python
