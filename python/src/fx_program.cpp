#include "fx_program.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

namespace refold::python {
namespace {

DType dtype_named(std::string_view name) {
  if (const std::optional<DType> dtype = parse_dtype(name)) return *dtype;
  throw UsageError("there is no dtype " + std::string(name));
}

}  // namespace

void FxProgram::declare_symbol(const std::string& name, std::optional<int64_t> hint, int64_t min,
                               int64_t max) {
  // The rules call their own symbols `u0` and so on, as PyTorch does.
  symbols_[name] = mode_.shapes().create_symbol(
      hint ? name : "recorded_" + name,
      {hint, std::min(min, hint.value_or(min)), std::max(max, hint.value_or(max))});
}

Argument FxProgram::scalar(nb::handle value) {
  if (value.is_none()) return {};
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (nb::isinstance<nb::int_>(value)) return nb::cast<int64_t>(value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (nb::isinstance<nb::str>(value)) return nb::cast<std::string_view>(value);
  if (PyComplex_Check(value.ptr())) {
    const double parts[] = {PyComplex_RealAsDouble(value.ptr()),
                            PyComplex_ImagAsDouble(value.ptr())};
    return context_.constant(context_.intern(Argument::complex(parts)));
  }
  if (nb::isinstance<Opaque>(value)) {
    const std::string_view text = nb::cast<const Opaque&>(value).text;
    if (text.starts_with("torch.")) {
      const std::string_view word = text.substr(text.find('.') + 1);
      if (const auto dtype = parse_dtype(word)) return *dtype;
      if (const auto layout = parse_layout(word)) return *layout;
      if (const auto format = parse_memory_format(word)) return *format;
    }
    return Argument::bytes(text);
  }
  const std::string& text = nb::cast<const Symbolic&>(value).text;
  if (const auto found = expressions_.find(text); found != expressions_.end()) return found->second;
  ShapeEnv& shapes = mode_.shapes();
  try {
    return expressions_[text] = parse_expression(text, shapes, [&](std::string_view name) {
             const auto found = symbols_.find(name);
             if (found == symbols_.end()) throw UsageError("the symbol is not declared");
             return Argument(found->second);
           });
  } catch (const Error&) {
    // What cannot be read is as good as unknown until the program runs.
    return expressions_[text] = shapes.create_data_dependent().sym_int();
  }
}

uint32_t FxProgram::layout(std::string_view dtype, std::string_view device, const nb::list& extents,
                           bool requires_grad, bool conjugate, bool negative, bool inference) {
  const std::optional<Device> place = parse_device(device);
  std::vector<SymInt> numbers;
  for (const nb::handle extent : extents) numbers.push_back(scalar(extent).sym_int());
  if (!place || numbers.size() % 2 == 0)
    throw UsageError("cannot describe a tensor on " + std::string(device));
  const size_t rank = numbers.size() / 2;
  return static_cast<uint32_t>(context_.intern(TensorMeta{
      dtype_named(dtype), *place, Layout::strided, requires_grad, conjugate, negative, inference,
      std::span(numbers).first(rank), std::span(numbers).subspan(rank, rank), numbers.back()}));
}

void FxProgram::set_settings(bool grad_enabled, bool inference_mode,
                             std::optional<std::string_view> autocast_cpu,
                             std::optional<std::string_view> autocast_cuda,
                             std::string_view default_dtype) {
  const auto lower = [](std::optional<std::string_view> name) {
    return name ? std::optional(dtype_named(*name)) : std::nullopt;
  };
  mode_.set_settings({dtype_named(default_dtype), Device(), grad_enabled, inference_mode,
                      lower(autocast_cpu), lower(autocast_cuda)});
}

Argument FxProgram::example_of(nb::handle value) {
  if (!nb::isinstance<nb::tuple>(value)) return context_.constant(context_.intern(scalar(value)));
  const auto pair = nb::borrow<nb::tuple>(value);
  const FakeTensor fresh = mode_.tensor(MetaId{nb::cast<uint32_t>(pair[0])});
  return FakeTensor{fresh.meta,
                    storages_.emplace(nb::cast<uint64_t>(pair[1]), fresh.storage).first->second};
}

void FxProgram::begin_graph() { open_.push_back({{}, mode_.settings_id()}); }

uint32_t FxProgram::end_graph(const nb::list& outputs) {
  std::vector<Operand> operands;
  for (const nb::handle output : outputs) operands.push_back(operand(output));
  open_.back().graph.set_outputs(std::move(operands));
  program_.set_root(program_.add_graph(std::move(open_.back().graph)));
  program_.set_settings(open_.back().settings);
  open_.pop_back();
  return index(program_.root_id());
}

uint32_t FxProgram::add_input(std::string_view name, nb::handle example) {
  const Label label{program_.keep(name), open_.back().graph.value_count()};
  return index(open_.back().add_input({.label = label, .record = example_of(example)}));
}

Operand FxProgram::operand(nb::handle argument) {
  if (nb::isinstance<Use>(argument)) return ValueId{nb::cast<Use>(argument).value};
  if (nb::isinstance<InnerGraph>(argument)) return GraphId{nb::cast<InnerGraph>(argument).graph};
  return context_.intern(scalar(argument));
}

void FxProgram::append_argument(nb::handle argument) {
  if (!nb::isinstance<nb::list>(argument)) return operands_.push_back(operand(argument));
  std::vector<Operand> items;
  for (const nb::handle item : argument) items.push_back(operand(item));
  append_list(operands_, items, context_);
}

// `names` are those of the last arguments.
void FxProgram::bind(const Operator& op, const nb::list& arguments,
                     std::span<const std::string_view> names) {
  const size_t positional = arguments.size() - names.size();
  for (size_t at = 0; at < positional; ++at) append_argument(arguments[at]);
  size_t named = 0;
  for (size_t at = positional; at < op.schema.parameters.size(); ++at) {
    const auto given = std::ranges::find(names, op.schema.parameters[at].name);
    if (given == names.end()) {
      operands_.emplace_back(context_.intern(op.schema.defaults[at]));
    } else {
      append_argument(arguments[positional + (given - names.begin())]);
      ++named;
    }
  }
  if (named != names.size())
    throw UsageError(std::string(op.name()) + " is given an argument that its schema lacks");
}

uint32_t FxProgram::add_node(std::string_view op, std::string_view identity,
                             const nb::list& arguments, const std::vector<std::string_view>& names,
                             const nb::list& results, const detail::Observation& seen,
                             std::string_view annotation, std::string_view name,
                             std::string_view source, std::string_view module,
                             std::string_view why_unknown) {
  operands_.clear();
  OpId callee = nullptr;
  if (identity.empty()) {
    bind(*(callee = get_operator(op)), arguments, names);
  } else {
    std::vector<std::string_view> parameters(arguments.size() - names.size());
    parameters.insert(parameters.end(), names.begin(), names.end());
    parameters.push_back(identity);
    callee = context_.unknown_operator(op, parameters);
    for (const nb::handle argument : arguments) append_argument(argument);
  }
  const Label label{program_.keep(name), why_unknown_.size()};
  why_unknown_.emplace_back(why_unknown);
  OpenGraph& open = open_.back();
  std::vector<detail::GraphWriter::NewValue> values;
  for (const nb::handle result : results) {
    values.push_back(
        {.label = {result.is_none() ? "" : label.name, open.graph.value_count() + values.size()},
         .record = example_of(result)});
  }
  const SettingsId settings = mode_.settings_id();
  return open
      .append(
          {callee, operands_, label, program_.keep(Location{source, module}),
           settings == open.settings ? std::nullopt : std::optional(settings),
           annotation.empty() ? ConstantId{} : context_.intern(annotation), program_.keep(seen)},
          values)
      .first_result;
}

nb::bytes FxProgram::key() const {
  const std::string key = detail::body_key(program_, program_.root_id());
  return nb::bytes(key.data(), key.size());
}

std::pair<std::shared_ptr<Folding>, tools::Report> FxProgram::fold(const std::string& name,
                                                                   const detail::Target& target,
                                                                   uint32_t min_nodes,
                                                                   bool lifts_numbers) {
  const FoldOptions options{.min_nodes = min_nodes,
                            .why_unknown =
                                [this](Tag node) {
                                  return why_unknown_.at(node).empty() ? "may do anything"
                                                                       : why_unknown_[node];
                                },
                            .lift_numbers = lifts_numbers};
  const GraphFacts facts = propagate(program_);
  tools::Report report{.name = name, .cache = mode_.cache().stats()};
  folding_ = std::make_shared<Folding>(program_, facts, target, options, report.analysis);
  return {folding_, std::move(report)};
}

nb::tuple FxProgram::graph(uint32_t number) const {
  if (!folding_) throw UsageError("the program has not been folded");
  const Graph& graph = folding_->program().graph(GraphId{number});
  const auto value = [&](Operand operand) -> nb::object {
    if (!operand.is_value()) return nb::none();
    const Tag tag = graph.label(operand.value()).tag;
    return nb::int_(tag == no_tag ? -1 - int64_t{index(operand.value())} : int64_t(tag));
  };
  return read_graph(graph, folding_->planned(number), value, [&](NodeId id) {
    nb::object lifted = nb::none();
    nb::list graphs;
    for (const Operand operand : graph.operands(graph.node(id))) {
      if (operand.kind() == Operand::Kind::graph) graphs.append(index(operand.graph()));
      if (operand.is_value() && graph.label(operand.value()).tag == no_tag) lifted = value(operand);
    }
    return nb::make_tuple(graph.label(id).tag, lifted, graphs);
  });
}

}  // namespace refold::python
