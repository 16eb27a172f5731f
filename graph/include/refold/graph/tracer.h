// Recording a front end's calls as a program, with one body for equal marked regions.
#pragma once

#include <concepts>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "refold/graph/propagate.h"
#include "refold/graph/subgraph_table.h"

namespace refold {

namespace detail {
class Trace;
}  // namespace detail

/// A traced tensor or scalar. It can be used until the region that made it ends.
class Value {
 public:
  /// None.
  Value() = default;
  /// A constant, or a tensor or scalar that no graph defines, for where a `Value` is needed.
  static Value of(const Argument& argument);

  /// The tensor or scalar as it was when the value was made.
  const Argument& fake() const { return fake_; }
  /// Throws `UsageError` if the value is not a tensor.
  FakeTensor tensor() const;

 private:
  friend class detail::Trace;

  Argument fake_;
  // Zero for a value that no graph defines.
  uint64_t graph_ = 0;
  ValueId id_{};
};

/// An argument of a traced call: a `Value`, whatever makes an `Argument`, or a list in braces.
/// A tensor or a symbolic scalar that is not a `Value` is lifted to an operand of its region.
class TracedArgument {
 public:
  TracedArgument(const Value& value) : value_(value) {}
  template <class T>
    requires std::constructible_from<Argument, const T&>
  TracedArgument(const T& argument) : TracedArgument(from(Argument(argument))) {}
  TracedArgument(std::initializer_list<TracedArgument> items) : items_(items), is_list_(true) {}
  template <class T>
  TracedArgument(const std::vector<T>& items)
      : items_(items.begin(), items.end()), is_list_(true) {}

 private:
  friend class detail::Trace;

  static TracedArgument from(const Argument& argument);

  Value value_;
  std::vector<TracedArgument> items_;
  bool is_list_ = false;
};

/// An argument of a traced call that is given by name.
struct TracedKeyword {
  std::string_view name;
  TracedArgument value;
};

/// A region that a tracer has traced, and can call again.
class TracedRegion {
 private:
  friend class detail::Trace;
  explicit TracedRegion(uint64_t serial) : serial_(serial) {}

  uint64_t serial_;
};

/// Each call runs on the mode, under its current settings and location, and becomes a node.
/// A call or region that throws leaves the trace as it was.
class Tracer {
 public:
  using Arguments = std::vector<TracedArgument>;
  using Keywords = std::vector<TracedKeyword>;
  /// Makes a body's calls, given its inputs, and returns its results.
  using BodyFunction = std::function<std::vector<Value>(std::span<const Value>)>;

  /// Once the mode is destroyed, tracing and the program throw `UsageError`.
  explicit Tracer(FakeMode& mode);
  ~Tracer();

  FakeMode& mode() const;

  /// An input of the program, with a tensor or a scalar as its example. Throws `UsageError` if the
  /// name is empty or taken.
  Value input(std::string_view name, const Argument& example);
  /// A contiguous tensor input.
  Value input(std::string_view name, std::initializer_list<SymInt> sizes, DType dtype,
              bool requires_grad = false);

  /// For an operator with one result, or with none. Throws `UsageError` if it has more.
  Value call(OpId op, const Arguments& arguments, const Keywords& keywords = {});
  Value call(std::string_view op, const Arguments& arguments, const Keywords& keywords = {});
  /// For an operator with any number of results; returned lists are flattened.
  std::vector<Value> call_multi(OpId op, const Arguments& arguments, const Keywords& keywords = {});
  std::vector<Value> call_multi(std::string_view op, const Arguments& arguments,
                                const Keywords& keywords = {});
  /// For a call that no rule covers, whose results the front end has worked out, with new symbols
  /// for what depends on data. Aliasing and writes come from the schema. It counts as a bypass.
  std::vector<Value> assume(OpId op, const Arguments& arguments, std::span<const Argument> results,
                            BypassReason reason = BypassReason::no_rule);

  /// The tag and the annotation of the nodes that are recorded from now on.
  void label_nodes(Tag tag, ConstantId annotation = {});

  /// Traces `body(tracer, inputs)` and records one `invoke_subgraph` call of it. The body is traced
  /// each time, and shared only if it equals an earlier one; `function` just labels it. It returns
  /// a `Value` or a `std::vector<Value>`, and so does this. Values that it captures become
  /// operands.
  template <class Body>
  auto region(std::string_view function, const std::vector<Value>& operands, Body&& body) {
    using Inputs = std::span<const Value>;
    if constexpr (std::same_as<std::decay_t<std::invoke_result_t<Body, Tracer&, Inputs>>, Value>) {
      return trace_region(function, operands,
                          [&](Inputs inputs) { return std::vector<Value>{body(*this, inputs)}; })
          .front();
    } else {
      return trace_region(function, operands, [&](Inputs inputs) { return body(*this, inputs); });
    }
  }

  /// The region that ended last. Throws `UsageError` if there is none.
  TracedRegion last_region() const;
  /// Records one more call of the region's body, without its callback, so that N equal layers cost
  /// one trace. The caller promises that the callback would make the same calls. What the body
  /// captured is passed again, so whatever differs between layers must be an operand. Throws
  /// `UsageError`, with the difference, unless the settings and the operands' metadata, scalar
  /// values and aliasing are as they were.
  std::vector<Value> repeat(const TracedRegion& region, const std::vector<Value>& operands);
  /// Whether `repeat` would take these operands.
  bool can_repeat(const TracedRegion& region, const std::vector<Value>& operands) const;

  /// Traces both branches and records one `cond`. Values that either captures become operands.
  std::vector<Value> cond(const Value& predicate, const std::vector<Value>& operands,
                          const BodyFunction& if_true, const BodyFunction& if_false);
  /// Likewise for `while_loop`. In the bodies, a carried integer depends on data.
  std::vector<Value> while_loop(const std::vector<Value>& carried, const BodyFunction& condition,
                                const BodyFunction& body);

  /// The distinct bodies so far.
  const SubgraphTable& bodies() const;
  /// Those of the graph that is being traced, and of the root once the trace has ended.
  const GraphFacts& facts() const;
  /// What the graph that is being traced has taken so far, captured values included.
  std::vector<Argument> inputs() const;
  /// The tensor or scalar, after any change of its metadata in place.
  Argument current(const Value& value) const;
  /// False if the tensor's strides follow from a guess at which kernel will run. The program is
  /// then right under either layout only if the front end reads no stride of it, and records
  /// `contiguous` even where that seems to do nothing.
  bool has_known_layout(const Value& value) const;
  /// For a result of a kernel that the front end knows to be another than the rule assumes.
  void doubt_layout(const Value& value);
  /// Every value of every graph, as it was made. A value's tag is its position here, so this also
  /// describes the values of a program that was folded or inlined.
  std::span<const Argument> values() const;

  /// Ends the trace. Only `bodies`, `facts`, `values` and `mode` may be used afterwards.
  Program finish(const std::vector<Value>& outputs);

 private:
  std::vector<Value> trace_region(std::string_view function, std::span<const Value> operands,
                                  const BodyFunction& body);

  std::unique_ptr<detail::Trace> trace_;
};

}  // namespace refold
