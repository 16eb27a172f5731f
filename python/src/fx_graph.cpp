#include "fx_graph.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <deque>

#include "refold/logging/channel.h"

namespace refold::python {

void FxGraph::declare_symbol(const std::string& name, std::optional<int64_t> hint, int64_t min,
                             int64_t max) {
  // The rules call their own symbols `u0` and so on, as PyTorch does.
  symbols_[name] = mode_.shapes().create_symbol(
      hint ? name : "recorded_" + name,
      {hint, std::min(min, hint.value_or(min)), std::max(max, hint.value_or(max))});
}

Argument FxGraph::scalar(nb::handle value) {
  if (value.is_none()) return {};
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (nb::isinstance<nb::int_>(value)) return nb::cast<int64_t>(value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (nb::isinstance<nb::str>(value)) return nb::cast<std::string_view>(value);
  if (nb::isinstance<Spelled>(value)) {
    const std::string_view text = nb::cast<const Spelled&>(value).text;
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
    // Sizes are only compared, so a symbol of its own does for one that cannot be read.
    return expressions_[text] = shapes.create_data_dependent().sym_int();
  }
}

Argument FxGraph::value_of(nb::handle value) {
  if (!nb::isinstance<TensorFacts>(value)) return context_.constant(context_.intern(scalar(value)));
  const auto& facts = nb::cast<const TensorFacts&>(value);
  const std::optional<DType> dtype = parse_dtype(facts.dtype);
  const std::optional<Device> device = parse_device(facts.device);
  std::vector<SymInt> extents;
  for (const nb::handle extent : facts.extents) extents.push_back(scalar(extent).sym_int());
  if (!dtype || !device || extents.size() % 2 == 0)
    throw UsageError("cannot describe a tensor of " + facts.dtype + " on " + facts.device);
  const size_t rank = extents.size() / 2;
  const FakeTensor fresh = mode_.tensor({.dtype = *dtype,
                                         .device = *device,
                                         .requires_grad = facts.requires_grad,
                                         .sizes = std::span(extents).first(rank),
                                         .strides = std::span(extents).subspan(rank, rank),
                                         .offset = extents.back()});
  return FakeTensor{fresh.meta, storages_.emplace(facts.storage, fresh.storage).first->second};
}

uint32_t FxGraph::add_input(nb::handle value, const std::string& name) {
  values_.push_back(value_of(value));
  return index(builder_.add_input({values_.back(), values_.size() - 1, name}));
}

Operand FxGraph::operand(nb::handle argument) {
  if (!nb::isinstance<Use>(argument)) return builder_.constant(scalar(argument));
  const uint32_t value = nb::cast<Use>(argument).value;
  if (value >= values_.size()) throw UsageError("a value is used before it is added");
  return ValueId{value};
}

// Null if there is no rule, or it does not take these arguments.
const CallResult* FxGraph::call_rule(const FxNode& node, std::span<const Operand> operands) {
  const OpId op = find_operator(node.op);
  if (op == nullptr || op->rule == nullptr) return nullptr;
  const auto argument_of = [&](Operand item) {
    return item.is_value() ? values_[index(item.value())] : context_.constant(item.constant());
  };
  std::deque<std::vector<Argument>> lists;
  std::vector<Argument> positional;
  std::vector<Keyword> keywords;
  for_each_argument(operands, [&](size_t position, std::span<const Operand> items) {
    const bool is_list = items[0].kind() == Operand::Kind::list;
    if (is_list)
      std::ranges::transform(items.subspan(1), std::back_inserter(lists.emplace_back()),
                             argument_of);
    const Argument argument = is_list ? Argument::list(lists.back()) : argument_of(items[0]);
    if (node.names.at(position).empty()) return positional.push_back(argument);
    keywords.push_back({node.names[position], argument});
  });
  try {
    const CallResult& result = mode_.call(op, bind_arguments(*op, positional, keywords));
    return result.values.size() == node.results.size() || result.values.empty() ? &result : nullptr;
  } catch (const Error& error) {
    REFOLD_LOG(channels::hierarchical_compile, "{}: its recorded results are used, since {}",
               node.name, error.what());
    return nullptr;
  }
}

uint32_t FxGraph::add_node(const FxNode& node) {
  std::vector<Operand> operands;
  for (const nb::handle argument : node.arguments) {
    if (!nb::isinstance<nb::list>(argument)) {
      operands.push_back(operand(argument));
      continue;
    }
    std::vector<Operand> items;
    for (const nb::handle item : argument) items.push_back(operand(item));
    append_list(operands, items, context_);
  }
  const Location location{node.source, node.module};
  const LocationScope line(mode_, location);
  mode_.set_settings({.grad_enabled = node.grad_enabled});
  const CallResult* by_rule = node.uses_rule ? call_rule(node, operands) : nullptr;

  std::vector<GraphBuilder::NewValue> results;
  for (size_t at = 0; at < node.results.size(); ++at) {
    const bool is_computed = by_rule != nullptr && at < by_rule->values.size();
    results.push_back({is_computed ? by_rule->values[at] : value_of(node.results[at]),
                       values_.size() + at, node.name});
  }
  std::vector<ValueId> writes;
  for (const Operand operand : operands) {
    if (!operand.is_value() || !values_[index(operand.value())].is_tensor()) continue;
    const bool is_written =
        by_rule != nullptr
            ? std::ranges::count(by_rule->written,
                                 values_[index(operand.value())].tensor().storage) > 0
            : std::ranges::count(node.writes, index(operand.value())) > 0;
    if (is_written) writes.push_back(operand.value());
  }
  const Effects effects = by_rule != nullptr      ? by_rule->effects
                          : !node.refusal.empty() ? Effects::unknown
                          : node.is_random        ? Effects::random
                                                  : Effects::none;
  std::vector<std::string_view> names(node.names.begin(), node.names.end());
  names.resize(node.arguments.size());
  names.emplace_back("(changes of global state before it)");
  operands.push_back(builder_.constant(node.state_changes));
  builder_.add_node({node.op, operands, names, results, writes, effects,
                     by_rule != nullptr && by_rule->changed_metadata, refusals_.size(), node.name,
                     location});
  refusals_.push_back(node.refusal);
  for (const GraphBuilder::NewValue& result : results) values_.push_back(result.value);
  return static_cast<uint32_t>(values_.size() - results.size());
}

std::pair<tools::Report, std::vector<std::vector<RegionCall>>> FxGraph::find_regions(
    const std::string& name, uint32_t min_nodes, const GradientCheck& check) {
  FoldOptions options{.min_nodes = min_nodes, .max_depth = 1, .find_partial_gradient = check};
  options.why_unknown = [this](Tag node) { return refusals_.at(node); };
  Regions regions = builder_.find_regions(options);
  return {{.name = name, .analysis = std::move(regions.analysis), .cache = mode_.cache().stats()},
          regions.calls};
}

}  // namespace refold::python
