// Tracing: a stack of open graphs, the root and the regions being traced inside it.
//
// A value from further out becomes an input of the innermost graph when that graph first uses it.
// The graph around learns of this only when the region ends, so one that fails leaves no mark.
#include "refold/graph/tracer.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <set>

#include "ir/in_place_change.h"
#include "refold/graph/graph_writer.h"
#include "refold/logging/metrics.h"

namespace refold {
namespace detail {

class Trace {
 public:
  explicit Trace(FakeMode& mode) : mode_(mode), program_(mode), bodies_(program_) { open(); }

  FakeMode& mode() const { return mode_; }
  const SubgraphTable& bodies() const { return bodies_; }

  static Value untraced(const Argument& argument) {
    Value value;
    value.fake_ = argument;
    return value;
  }

  Value input(std::string_view name, const Argument& example) {
    require_unfinished();
    OpenGraph& root = open_.front();
    if (name.empty() || root.names.contains(name)) {
      throw UsageError(fmt::format("the input name \"{}\" is empty or taken", name));
    }
    if (example.is_none() || example.kind() >= ArgumentKind::list) {
      throw UsageError(fmt::format("input {} must be a tensor or a scalar", name));
    }
    const ValueId id = add_input(root, name, example);
    root.graph.record(id, example);
    if (example.is_tensor()) root.lifted.try_emplace(identity(untraced(example)), id);
    return handle(root, id);
  }

  std::vector<Value> call(OpId op, const Tracer::Arguments& positional,
                          const Tracer::Keywords& keywords, size_t most_results) {
    require_unfinished();
    if (op == nullptr) throw UsageError("the operator is null; get_operator says why");
    const Tracer::Arguments arguments = bind(*op, positional, keywords);
    std::deque<std::vector<Argument>> lists;
    std::vector<Argument> fakes;
    fakes.reserve(arguments.size());
    for (const TracedArgument& argument : arguments) fakes.push_back(fake(argument, lists));

    const ShapeEnv::Checkpoint before = mode_.shapes().checkpoint();
    const CallResult& result = mode_.call(op, fakes);
    if (result.values.size() > most_results) {
      mode_.shapes().roll_back(before);
      throw UsageError(fmt::format("{} has {} results; trace it with call_multi", op->name(),
                                   result.values.size()));
    }
    if (result.changed_metadata && open_.size() > 1 && is_region_input(fakes.front())) {
      mode_.shapes().roll_back(before);
      throw ShapeError(fmt::format(
          "{}: a region may not change the sizes or strides of its input in place", op->name()));
    }
    std::vector<Operand> operands;
    for (const TracedArgument& argument : arguments) append(operands, argument);
    return add_node(op, operands, result);
  }

  template <class Body>
  std::vector<Value> region(std::string_view function, std::span<const Value> operands,
                            const Body& body) {
    require_unfinished();
    const ShapeEnv::Checkpoint before = mode_.shapes().checkpoint();
    const size_t depth = open_.size();
    OpenGraph& inner = open();
    std::vector<Argument> results;
    GraphId installed{};
    CallResult call;
    std::vector<StorageId> written;
    try {
      const SettingsScope settings(mode_, inner.settings);
      std::vector<Value> inputs;
      inputs.reserve(operands.size());
      for (const Value& operand : operands) inputs.push_back(handle(inner, capture(operand)));
      const std::vector<Value> outputs = body(inputs);
      for (const Value& output : outputs) results.push_back(current(output));
      set_outputs(outputs);
      written = inputs_written(inner);
      call = {results, written, effects_of(inner.facts)};
      std::vector<Argument> examples;
      for (const ValueId input : inner.graph.inputs()) examples.push_back(inner.facts.value(input));
      installed = bodies_.install(function, std::move(inner.graph), examples, inner.settings);
    } catch (...) {
      open_.resize(depth);
      mode_.shapes().forget_asserts_since(before);
      throw;
    }
    const std::vector<Value> captured = std::move(inner.captured);
    open_.pop_back();
    std::vector<Operand> call_operands{installed};
    for (const Value& value : captured) call_operands.push_back(operand(value));
    static const OpId invoke_subgraph = get_operator("higher_order.invoke_subgraph");
    return add_node(invoke_subgraph, call_operands, call);
  }

  Program finish(std::span<const Value> outputs) {
    require_unfinished();
    if (open_.size() > 1) throw UsageError("a trace cannot be finished inside a region");
    for (const Value& output : outputs) current(output);
    set_outputs(outputs);
    program_.set_root(program_.add_graph(std::move(open_.front().graph)));
    open_.clear();
    int64_t nodes = 0;
    for (const GraphId id : program_.graphs()) nodes += std::ssize(program_.graph(id).nodes());
    metrics::increment("graph_op_count", nodes);
    return program_;
  }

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
  };

  void require_unfinished() const {
    if (open_.empty()) throw UsageError("the trace has been finished");
  }

  OpenGraph& open() {
    if (open_.size() > Program::max_nesting) {
      throw LimitError(
          fmt::format("regions are nested deeper than the limit of {}", Program::max_nesting));
    }
    static constinit std::atomic<uint64_t> last_serial{0};
    return open_.emplace_back(OpenGraph{{}, ++last_serial, mode_.settings_id()});
  }

  static Value handle(const OpenGraph& graph, ValueId id) {
    Value value = untraced(graph.current[index(id)]);
    value.graph_ = graph.serial;
    value.id_ = id;
    return value;
  }

  static Identity identity(const Value& value) {
    const Argument& fake = value.fake_;
    if (value.graph_ != 0) return {value.graph_, index(value.id_), 0};
    if (!fake.is_tensor()) {
      return {0, static_cast<uint32_t>(fake.expr()), static_cast<uint64_t>(fake.kind())};
    }
    return {0, static_cast<uint64_t>(fake.tensor().storage),
            (static_cast<uint64_t>(fake.tensor().meta) + 1) << 8};
  }

  const OpenGraph& home(const Value& value) const {
    const auto found = std::ranges::find(open_, value.graph_, &OpenGraph::serial);
    if (found != open_.end()) return *found;
    throw UsageError(
        "a value comes from another tracer, or from a region that has ended without returning it");
  }

  Argument current(const Value& value) const {
    return value.graph_ == 0 ? value.fake_ : home(value).current[index(value.id_)];
  }

  // Also true for a tensor that the region has yet to capture.
  bool is_region_input(const Argument& tensor) const {
    const OpenGraph& region = open_.back();
    const auto is_it = [&](ValueId input) { return region.current[index(input)] == tensor; };
    return std::ranges::any_of(region.graph.inputs(), is_it) ||
           std::ranges::find(region.current, tensor) == region.current.end();
  }

  Tracer::Arguments bind(const Operator& op, const Tracer::Arguments& positional,
                         const Tracer::Keywords& keywords) const {
    const Schema& schema = op.schema;
    if (!keywords.empty() || positional.size() < schema.required) {
      // Only for its errors, which do not depend on the values.
      std::vector<Keyword> names;
      names.reserve(keywords.size());
      for (const TracedKeyword& keyword : keywords) names.push_back({keyword.name, {}});
      bind_arguments(op, std::vector<Argument>(positional.size()), names);
    }
    Tracer::Arguments arguments = positional;
    for (size_t at = arguments.size(); at < schema.defaults.size(); ++at) {
      arguments.emplace_back(schema.defaults[at]);
    }
    for (const TracedKeyword& keyword : keywords) {
      arguments[*schema.find_parameter(keyword.name)] = keyword.value;
    }
    return arguments;
  }

  Argument fake(const TracedArgument& argument, std::deque<std::vector<Argument>>& lists) const {
    if (!argument.is_list_) return current(argument.value_);
    std::vector<Argument>& items = lists.emplace_back();
    for (const TracedArgument& item : argument.items_) {
      if (item.is_list_) throw UsageError("a traced list may not hold another list");
      items.push_back(current(item.value_));
    }
    return Argument::list(items);
  }

  void append(std::vector<Operand>& operands, const TracedArgument& argument) {
    if (!argument.is_list_) return operands.push_back(operand(argument.value_));
    std::vector<Operand> items;
    items.reserve(argument.items_.size());
    for (const TracedArgument& item : argument.items_) items.push_back(operand(item.value_));
    append_list(operands, items, mode_.context());
  }

  // How the innermost graph refers to `value`.
  Operand operand(const Value& value) {
    OpenGraph& graph = open_.back();
    if (value.graph_ == graph.serial) return value.id_;
    const bool in_region = open_.size() > 1;
    if (value.graph_ == 0 && !value.fake_.is_tensor() &&
        !(in_region && value.fake_.is_symbolic_scalar())) {
      return mode_.context().intern(value.fake_);
    }
    const auto [lifted, is_new] = graph.lifted.try_emplace(identity(value));
    if (is_new && in_region) lifted->second = capture(value);
    if (is_new && !in_region) {
      lifted->second = add_input(graph, "lifted", value.fake_);
      graph.graph.record(lifted->second, value.fake_);
    }
    return lifted->second;
  }

  ValueId capture(const Value& value) {
    const std::string_view name =
        value.graph_ == 0 ? "lifted" : home(value).graph.label(value.id_).name;
    const ValueId input = add_input(open_.back(), name, current(value));
    open_.back().captured.push_back(value);
    return input;
  }

  Label unique_label(OpenGraph& graph, std::string_view stem, size_t pending = 0) {
    std::string name(stem);
    for (size_t suffix = graph.graph.value_count() + pending; graph.names.contains(name);
         ++suffix) {
      name = fmt::format("{}_{}", stem, suffix);
    }
    return {*graph.names.insert(program_.keep(name)).first};
  }

  ValueId add_input(OpenGraph& graph, std::string_view name, const Argument& value) {
    graph.current.push_back(value);
    return graph.add_input({unique_label(graph, name), value});
  }

  std::vector<Value> add_node(OpId op, std::span<const Operand> operands,
                              const CallResult& result) {
    OpenGraph& open = open_.back();
    const SettingsId settings = mode_.settings_id();
    // `aten.add.Tensor` names its results `add`.
    std::string_view stem = op->name().substr(op->name().find('.') + 1);
    stem = stem.substr(0, stem.find('.'));
    std::vector<GraphWriter::NewValue> results;
    results.reserve(result.values.size());
    for (const Argument& value : result.values)
      results.push_back(
          {value.is_none() ? Label() : unique_label(open, stem, results.size()), value});
    const Node& node = open.append(
        {.op = op,
         .operands = operands,
         .location = program_.keep(mode_.location()),
         .settings = settings == open.settings ? std::nullopt : std::optional(settings)},
        results,
        {.settings = settings,
         .effects = result.effects,
         .changed_metadata = result.changed_metadata},
        result.written);
    if (result.changed_metadata) {
      for (const ValueId name : names_of_first_argument(open.graph, open.current, node))
        open.current[index(name)] = result.values.front();
    }
    open.current.insert(open.current.end(), result.values.begin(), result.values.end());
    std::vector<Value> values;
    values.reserve(node.result_count);
    for (uint32_t at = 0; at < node.result_count; ++at)
      values.push_back(handle(open, node.result(at)));
    return values;
  }

  void set_outputs(std::span<const Value> outputs) {
    std::vector<Operand> operands;
    operands.reserve(outputs.size());
    for (const Value& output : outputs) operands.push_back(operand(output));
    open_.back().graph.set_outputs(std::move(operands));
  }

  static std::vector<StorageId> inputs_written(const OpenGraph& region) {
    std::set<StorageId> written(region.facts.writes.begin(), region.facts.writes.end());
    std::vector<StorageId> inputs;
    for (const ValueId input : region.graph.inputs()) {
      const Argument& value = region.facts.value(input);
      if (value.is_tensor() && written.erase(value.tensor().storage) != 0) {
        inputs.push_back(value.tensor().storage);
      }
    }
    return inputs;
  }

  static Effects effects_of(const GraphFacts& facts) {
    BodyEffects effects;
    for (const NodeFacts& node : facts.nodes) effects.add(node.effects);
    return effects.total();
  }

  FakeMode& mode_;
  Program program_;
  SubgraphTable bodies_;
  std::deque<OpenGraph> open_;
};

}  // namespace detail

FakeTensor Value::tensor() const {
  if (!fake_.is_tensor()) throw UsageError("the traced value is not a tensor");
  return fake_.tensor();
}

TracedArgument TracedArgument::from(const Argument& argument) {
  if (argument.kind() == ArgumentKind::subgraph) {
    throw UsageError("a subgraph cannot be an argument of a traced call; use Tracer::region");
  }
  if (!argument.is_list()) return TracedArgument(detail::Trace::untraced(argument));
  return TracedArgument(std::vector<Argument>(argument.items().begin(), argument.items().end()));
}

Tracer::Tracer(FakeMode& mode) : trace_(std::make_unique<detail::Trace>(mode)) {}
Tracer::~Tracer() = default;

FakeMode& Tracer::mode() const { return trace_->mode(); }
const SubgraphTable& Tracer::bodies() const { return trace_->bodies(); }

Value Tracer::input(std::string_view name, const Argument& example) {
  return trace_->input(name, example);
}

Value Tracer::input(std::string_view name, std::initializer_list<SymInt> sizes, DType dtype,
                    bool requires_grad) {
  return input(name, mode().tensor(sizes, dtype, requires_grad));
}

Value Tracer::call(OpId op, const Arguments& arguments, const Keywords& keywords) {
  const std::vector<Value> results = trace_->call(op, arguments, keywords, 1);
  return results.empty() ? Value() : results.front();
}

Value Tracer::call(std::string_view op, const Arguments& arguments, const Keywords& keywords) {
  return call(get_operator(op), arguments, keywords);
}

std::vector<Value> Tracer::call_multi(OpId op, const Arguments& arguments,
                                      const Keywords& keywords) {
  return trace_->call(op, arguments, keywords, SIZE_MAX);
}

std::vector<Value> Tracer::call_multi(std::string_view op, const Arguments& arguments,
                                      const Keywords& keywords) {
  return call_multi(get_operator(op), arguments, keywords);
}

std::vector<Value> Tracer::trace_region(std::string_view function, std::span<const Value> operands,
                                        const RegionBody& body) {
  return trace_->region(function, operands, body);
}

Program Tracer::finish(const std::vector<Value>& outputs) { return trace_->finish(outputs); }

}  // namespace refold
