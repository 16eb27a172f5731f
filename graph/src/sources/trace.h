// The inside of a `Tracer`: a stack of open graphs, the root and the bodies being traced inside it.
//
// A value from further out becomes an input of the innermost graph when that graph first uses it.
// The graph around learns of this only when the body ends, so one that fails leaves no mark.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <unordered_map>

#include "refold/core/kernel_choice.h"
#include "refold/graph/graph_writer.h"
#include "refold/graph/tracer.h"

namespace refold::detail {

class Trace {
 public:
  explicit Trace(FakeMode& mode) : mode_(mode), program_(mode), bodies_(program_) { open(); }

  FakeMode& mode() const { return program_.mode(); }
  const SubgraphTable& bodies() const { return bodies_; }
  const GraphFacts& facts() const { return open_.empty() ? root_facts_ : open_.back().facts; }
  std::span<const Argument> values() const { return values_; }

  std::vector<Argument> inputs() const;
  void label_nodes(Tag tag, ConstantId annotation);
  Argument current(const Value& value) const;
  static Value untraced(const Argument& argument);
  Value input(std::string_view name, const Argument& example);
  std::vector<Value> call(OpId op, const Tracer::Arguments& positional,
                          const Tracer::Keywords& keywords, size_t most_results);
  std::vector<Value> assume(OpId op, const Tracer::Arguments& positional,
                            std::span<const Argument> given, BypassReason reason);
  std::vector<Value> cond(const Value& predicate, std::span<const Value> operands,
                          const Tracer::BodyFunction& if_true,
                          const Tracer::BodyFunction& if_false);
  std::vector<Value> while_loop(const std::vector<Value>& carried,
                                const Tracer::BodyFunction& condition,
                                const Tracer::BodyFunction& body);
  std::vector<Value> region(std::string_view function, std::span<const Value> operands,
                            const Tracer::BodyFunction& body);
  TracedRegion last_region() const;
  /// Empty if `repeat` takes these operands.
  std::string why_not_repeat(const TracedRegion& region, std::span<const Value> operands) const;
  std::vector<Value> repeat(const TracedRegion& region, std::span<const Value> operands);
  bool has_known_layout(const Value& value) const;
  void doubt_layout(const Value& value);
  Program finish(std::span<const Value> outputs);

 private:
  using Identity = std::array<uint64_t, 3>;

  struct OpenGraph : GraphWriter {
    uint64_t serial = 0;
    SettingsId settings{};
    // As `facts.values`, but after any change of metadata in place.
    std::vector<Argument> current;
    // For a region, what each input stands for.
    std::vector<Value> captured;
    std::map<Identity, ValueId> lifted;
    std::set<std::string_view> names;
    std::vector<bool> doubted_outputs;
  };

  // What a region was traced with, which a repeat must match.
  struct EndedRegion {
    std::string function;
    GraphId body{};
    SettingsId settings{};
    // The body's inputs: its operands, and then what it captured.
    std::vector<Argument> examples;
    std::vector<Value> captured;
    std::vector<bool> doubted_inputs;
    std::vector<bool> doubted_results;
    bool reads_constants = false;

    std::vector<Value> inputs_with(std::span<const Value> operands) const;
  };

  // The two bodies of a `cond` or a loop. Both take `captured`, which starts with the operands.
  struct BodyPair {
    GraphId first{};
    GraphId second{};
    std::vector<Value> captured;
    std::vector<bool> doubted_results;
  };
  BodyPair trace_pair(std::span<const Value> operands, bool is_loop,
                      const Tracer::BodyFunction& first_body,
                      const Tracer::BodyFunction& second_body);

  // The body is given the first `count` of `inputs`, and may capture the others.
  OpenGraph trace_branch(std::span<const Value> inputs, size_t count, bool is_loop,
                         const Tracer::BodyFunction& body);
  Argument on_any_trip(const Argument& first);
  std::vector<Argument> currents(std::span<const Value> values) const;
  void require_unfinished() const;
  OpenGraph& open();
  static Value handle(const OpenGraph& graph, ValueId id);
  static Identity identity(const Value& value);
  const OpenGraph& home(const Value& value) const;

  // Also true for a tensor that the region has yet to capture.
  bool is_region_input(const Argument& tensor) const;
  Tracer::Arguments bind(const Operator& op, const Tracer::Arguments& positional,
                         const Tracer::Keywords& keywords) const;
  Argument fake(const TracedArgument& argument, std::deque<std::vector<Argument>>& lists) const;
  void append(std::vector<Operand>& operands, const TracedArgument& argument);

  // How the innermost graph refers to `value`.
  Operand operand(const Value& value);
  std::string_view name_of(const Value& value) const;
  ValueId capture(const Value& value);
  Label new_label(OpenGraph& graph, std::string_view stem, const Argument& value,
                  size_t pending = 0);
  ValueId add_input(OpenGraph& graph, std::string_view name, const Argument& value);
  std::vector<Value> add_node(OpId op, std::span<const Operand> operands, const CallResult& result);
  void set_outputs(std::span<const Value> outputs);
  static std::vector<StorageId> inputs_written(const OpenGraph& region);
  static Effects effects_of(const GraphFacts& facts);
  static OpId invoke_subgraph();
  std::vector<Value> add_call(GraphId body, std::span<const Value> inputs,
                              const CallResult& result);
  static bool is_constant(const Argument& value);

  bool has_known_layout(const TracedArgument& argument) const;
  void pass_doubt(OpId op, const Tracer::Arguments& arguments, std::span<const Argument> fakes,
                  std::span<const Value> results);
  std::vector<bool> doubts_about(std::span<const Value> values) const;
  std::vector<Value> with_doubts(std::vector<Value> values, const std::vector<bool>& doubts);

  FakeMode& mode_;
  Program program_;
  SubgraphTable bodies_;
  std::deque<OpenGraph> open_;
  GraphFacts root_facts_;
  std::vector<Argument> values_;
  Tag tag_ = no_tag;
  ConstantId annotation_{};
  // By the serial of the graph that each was traced in.
  std::unordered_map<uint64_t, EndedRegion> regions_;
  uint64_t last_region_ = 0;
  // How many calls have turned a constant into a number.
  uint64_t constants_read_ = 0;
  std::set<Identity> doubted_;
  std::unordered_map<OpId, LayoutSource> layout_sources_;
};

}  // namespace refold::detail
