// Tracing inputs and calls.
#include <fmt/format.h>

#include <algorithm>
#include <atomic>

#include "ir/in_place_change.h"
#include "refold/logging/metrics.h"
#include "sources/trace.h"

namespace refold {
namespace detail {

std::vector<Argument> Trace::inputs() const {
  require_unfinished();
  std::vector<Argument> all;
  for (const ValueId input : open_.back().graph.inputs()) all.push_back(facts().value(input));
  return all;
}

void Trace::label_nodes(Tag tag, ConstantId annotation) {
  tag_ = tag;
  annotation_ = annotation;
}

Argument Trace::current(const Value& value) const {
  return value.graph_ == 0 ? value.fake_ : home(value).current[index(value.id_)];
}

Value Trace::untraced(const Argument& argument) {
  Value value;
  value.fake_ = argument;
  return value;
}

Value Trace::input(std::string_view name, const Argument& example) {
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

std::vector<Value> Trace::call(OpId op, const Tracer::Arguments& positional,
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
  if (!result.values.empty() && !result.values.front().is_tensor() &&
      std::ranges::any_of(fakes, is_constant)) {
    ++constants_read_;
  }
  std::vector<Value> values = add_node(op, operands, result);
  pass_doubt(op, arguments, fakes, values);
  return values;
}

std::vector<Value> Trace::assume(OpId op, const Tracer::Arguments& positional,
                                 std::span<const Argument> given, BypassReason reason) {
  require_unfinished();
  if (op == nullptr) throw UsageError("the operator is null; get_operator says why");
  const Tracer::Arguments arguments = bind(*op, positional, {});
  std::deque<std::vector<Argument>> lists;
  std::vector<Argument> fakes;
  fakes.reserve(arguments.size());
  for (const TracedArgument& argument : arguments) fakes.push_back(fake(argument, lists));

  CallResult result = mode_.assume(op, fakes, given, reason);
  std::vector<Argument> results(given.begin(), given.end());
  for (size_t at = 0; at < results.size(); ++at) {
    if (!results[at].is_tensor()) continue;
    const FakeTensor assumed = result.values[at].tensor();
    TensorMeta meta = mode_.context().meta(results[at].tensor().meta);
    meta.requires_grad = mode_.context().meta(assumed.meta).requires_grad;
    results[at] = FakeTensor{mode_.context().intern(meta), assumed.storage};
  }
  result.values = results;
  std::vector<Operand> operands;
  for (const TracedArgument& argument : arguments) append(operands, argument);
  std::vector<Value> values = add_node(op, operands, result);
  open_.back().facts.nodes.back().results_given = true;
  for (const Value& value : values) {
    if (!value.fake_.is_none()) open_.back().graph.record(value.id_, value.fake_);
  }
  pass_doubt(op, arguments, fakes, values);
  return values;
}

Program Trace::finish(std::span<const Value> outputs) {
  require_unfinished();
  if (open_.size() > 1) throw UsageError("a trace cannot be finished inside a region");
  for (const Value& output : outputs) current(output);
  set_outputs(outputs);
  program_.set_root(program_.add_graph(std::move(open_.front().graph)));
  root_facts_ = std::move(open_.front().facts);
  open_.clear();
  int64_t nodes = 0;
  for (const GraphId id : program_.graphs()) nodes += std::ssize(program_.graph(id).nodes());
  metrics::increment("graph_op_count", nodes);
  return program_;
}

void Trace::require_unfinished() const {
  if (open_.empty()) throw UsageError("the trace has been finished");
  // It throws if the mode is gone.
  mode();
}

Trace::OpenGraph& Trace::open() {
  if (open_.size() > Program::max_nesting) {
    throw LimitError(
        fmt::format("regions are nested deeper than the limit of {}", Program::max_nesting));
  }
  static constinit std::atomic<uint64_t> last_serial{0};
  return open_.emplace_back(OpenGraph{{}, ++last_serial, mode_.settings_id()});
}

Value Trace::handle(const OpenGraph& graph, ValueId id) {
  Value value = untraced(graph.current[index(id)]);
  value.graph_ = graph.serial;
  value.id_ = id;
  return value;
}

Trace::Identity Trace::identity(const Value& value) {
  const Argument& fake = value.fake_;
  if (value.graph_ != 0) return {value.graph_, index(value.id_), 0};
  if (!fake.is_tensor()) {
    return {0, static_cast<uint32_t>(fake.expr()), static_cast<uint64_t>(fake.kind())};
  }
  return {0, static_cast<uint64_t>(fake.tensor().storage),
          (static_cast<uint64_t>(fake.tensor().meta) + 1) << 8};
}

const Trace::OpenGraph& Trace::home(const Value& value) const {
  const auto found = std::ranges::find(open_, value.graph_, &OpenGraph::serial);
  if (found != open_.end()) return *found;
  throw UsageError(
      "a value comes from another tracer, or from a region that has ended without returning it");
}

bool Trace::is_region_input(const Argument& tensor) const {
  const OpenGraph& region = open_.back();
  const auto is_it = [&](ValueId input) { return region.current[index(input)] == tensor; };
  return std::ranges::any_of(region.graph.inputs(), is_it) ||
         std::ranges::find(region.current, tensor) == region.current.end();
}

Tracer::Arguments Trace::bind(const Operator& op, const Tracer::Arguments& positional,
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

Argument Trace::fake(const TracedArgument& argument,
                     std::deque<std::vector<Argument>>& lists) const {
  if (!argument.is_list_) return current(argument.value_);
  std::vector<Argument>& items = lists.emplace_back();
  for (const TracedArgument& item : argument.items_) {
    if (item.is_list_) throw UsageError("a traced list may not hold another list");
    items.push_back(current(item.value_));
  }
  return Argument::list(items);
}

void Trace::append(std::vector<Operand>& operands, const TracedArgument& argument) {
  if (!argument.is_list_) return operands.push_back(operand(argument.value_));
  std::vector<Operand> items;
  items.reserve(argument.items_.size());
  for (const TracedArgument& item : argument.items_) items.push_back(operand(item.value_));
  append_list(operands, items, mode_.context());
}

Operand Trace::operand(const Value& value) {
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

std::string_view Trace::name_of(const Value& value) const {
  return value.graph_ == 0 ? "lifted" : home(value).graph.label(value.id_).name;
}

ValueId Trace::capture(const Value& value) {
  const ValueId input = add_input(open_.back(), name_of(value), current(value));
  open_.back().captured.push_back(value);
  if (!has_known_layout(value)) doubt_layout(handle(open_.back(), input));
  return input;
}

Label Trace::new_label(OpenGraph& graph, std::string_view stem, const Argument& value,
                       size_t pending) {
  const Tag tag = values_.size();
  values_.push_back(value);
  if (value.is_none()) return {{}, tag};
  std::string name(stem);
  for (size_t suffix = graph.graph.value_count() + pending; graph.names.contains(name); ++suffix) {
    name = fmt::format("{}_{}", stem, suffix);
  }
  return {*graph.names.insert(program_.keep(name)).first, tag};
}

ValueId Trace::add_input(OpenGraph& graph, std::string_view name, const Argument& value) {
  graph.current.push_back(value);
  return graph.add_input({new_label(graph, name, value), value});
}

std::vector<Value> Trace::add_node(OpId op, std::span<const Operand> operands,
                                   const CallResult& result) {
  OpenGraph& open = open_.back();
  const SettingsId settings = mode_.settings_id();
  // `aten.add.Tensor` names its results `add`.
  std::string_view stem = op->name().substr(op->name().find('.') + 1);
  stem = stem.substr(0, stem.find('.'));
  std::vector<GraphWriter::NewValue> results;
  results.reserve(result.values.size());
  for (const Argument& value : result.values)
    results.push_back({new_label(open, stem, value, results.size()), value});
  const Node& node =
      open.append({.op = op,
                   .operands = operands,
                   .label = {.tag = tag_},
                   .location = program_.keep(mode_.location()),
                   .settings = settings == open.settings ? std::nullopt : std::optional(settings),
                   .annotation = annotation_},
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

void Trace::set_outputs(std::span<const Value> outputs) {
  std::vector<Operand> operands;
  operands.reserve(outputs.size());
  for (const Value& output : outputs) operands.push_back(operand(output));
  open_.back().graph.set_outputs(std::move(operands));
  open_.back().doubted_outputs = doubts_about(outputs);
}

}  // namespace detail

Value Value::of(const Argument& argument) {
  if (argument.kind() >= ArgumentKind::list) {
    throw UsageError("a value must be a tensor, a scalar or None");
  }
  return detail::Trace::untraced(argument);
}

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
                                        const BodyFunction& body) {
  return trace_->region(function, operands, body);
}

std::vector<Value> Tracer::assume(OpId op, const Arguments& arguments,
                                  std::span<const Argument> results, BypassReason reason) {
  return trace_->assume(op, arguments, results, reason);
}

std::vector<Value> Tracer::cond(const Value& predicate, const std::vector<Value>& operands,
                                const BodyFunction& if_true, const BodyFunction& if_false) {
  return trace_->cond(predicate, operands, if_true, if_false);
}

std::vector<Value> Tracer::while_loop(const std::vector<Value>& carried,
                                      const BodyFunction& condition, const BodyFunction& body) {
  return trace_->while_loop(carried, condition, body);
}

TracedRegion Tracer::last_region() const { return trace_->last_region(); }

std::vector<Value> Tracer::repeat(const TracedRegion& region, const std::vector<Value>& operands) {
  return trace_->repeat(region, operands);
}

bool Tracer::can_repeat(const TracedRegion& region, const std::vector<Value>& operands) const {
  return trace_->why_not_repeat(region, operands).empty();
}

bool Tracer::has_known_layout(const Value& value) const { return trace_->has_known_layout(value); }
void Tracer::doubt_layout(const Value& value) { trace_->doubt_layout(value); }

void Tracer::label_nodes(Tag tag, ConstantId annotation) { trace_->label_nodes(tag, annotation); }
const GraphFacts& Tracer::facts() const { return trace_->facts(); }
std::vector<Argument> Tracer::inputs() const { return trace_->inputs(); }
Argument Tracer::current(const Value& value) const { return trace_->current(value); }
std::span<const Argument> Tracer::values() const { return trace_->values(); }

Program Tracer::finish(const std::vector<Value>& outputs) { return trace_->finish(outputs); }

}  // namespace refold
