// Symbolic scalars. Arithmetic on them goes through the mode and its cache, and records nothing.
#include <fmt/format.h>
#include <nanobind/stl/string.h>

#include "recorder.h"
#include "refold/logging/error.h"
#include "state/watcher.h"

namespace refold::python {
namespace {

// A chain of arithmetic can be as long as a loop of the model's.
constexpr int max_recipe_depth = 2000;

}  // namespace

void Recorder::add_symbol(const std::string& name, std::optional<int64_t> hint, int64_t min,
                          int64_t max, bool is_float) {
  if (is_float) {
    shapes_.create_float_symbol(name);
  } else {
    shapes_.create_symbol(name, {hint, min, max});
  }
}

nb::object Recorder::add_scalar_input(const std::string& name, nb::handle described) {
  const Argument example = store_->parse(described);
  recipes_.add_value(example, tracer_.input(name, example), true);
  return scalar_object(example);
}

// They are read before anything else, so that no layer is the one that has these nodes.
void Recorder::read_input_sizes(const Value& tensor) {
  const std::span<const SymInt> sizes = store_->context.meta(tensor.tensor().meta).sizes;
  for (size_t at = 0; at < sizes.size(); ++at) {
    if (!sizes[at].is_symbolic() || recipes_.find(sizes[at]) != nullptr) continue;
    recipes_.add_value(sizes[at], record_scalar(*readers_.size, {tensor, at}), true);
  }
}

size_t Recorder::intern_scalar(const Argument& value) {
  const bool is_symbolic = value.is_symbolic_scalar();
  const auto [entry, is_new] = scalar_numbers_.try_emplace(
      {value.kind(), value.bits(), is_symbolic ? value.expr() : ExprId{}}, scalars_.size());
  if (!is_new) return entry->second;
  const ArgumentKind kind = value.kind();
  PyTypeObject* const type =
      kind == ArgumentKind::integer || kind == ArgumentKind::sym_int    ? &PyLong_Type
      : kind == ArgumentKind::boolean || kind == ArgumentKind::sym_bool ? &PyBool_Type
                                                                        : &PyFloat_Type;
  const nb::object node = host_.attr("new_scalar_node")(
      entry->second, nb::handle(type), is_symbolic ? nb::none() : store_->constants.object(value));
  scalars_.push_back({value, node});
  node_numbers_.emplace(node.ptr(), entry->second);
  return entry->second;
}

nb::object Recorder::scalar_object(const Argument& value) {
  if (!value.is_symbolic_scalar()) return store_->constants.object(value);
  Scalar& scalar = scalars_[intern_scalar(value)];
  if (!scalar.object.is_valid()) scalar.object = scalar.node.attr("wrapped")();
  return scalar.object;
}

nb::object Recorder::scalar_node(nb::handle described) {
  require_open();
  return scalars_[intern_scalar(store_->parse(described))].node;
}

nb::object Recorder::compute(nb::handle target, const nb::args& numbers) {
  require_open();
  const TorchOperator& op = operator_for(target);
  std::array<Argument, 3> operands;
  Origin origin = Origin::none;
  for (size_t at = 0; at < numbers.size(); ++at) {
    const Argument& operand = operands.at(at) = scalars_.at(nb::cast<size_t>(numbers[at])).value;
    if (operand.is_symbolic_scalar() && operand.origin() == from_stride) origin = from_stride;
  }
  const std::span<const Argument> given(operands.data(), numbers.size());
  Argument result;
  try {
    result = store_->mode.call(op.rule, given).values.front();
  } catch (const Error& error) {
    cannot_follow(fmt::format("arithmetic on sizes: {}", error.what()));
  }
  if (result.is_symbolic_scalar()) {
    result = Argument::symbolic(result.kind(), result.expr(), origin);
    recipes_.add_arithmetic(result, op, given);
  }
  record_new_asserts();
  return scalars_[intern_scalar(result)].node;
}

nb::object Recorder::known(size_t number) {
  require_open();
  const Argument now = shapes_.canonical(scalars_.at(number).value);
  return now.is_symbolic_scalar() ? nb::none() : store_->constants.object(now);
}

std::optional<int64_t> Recorder::hint(size_t number) {
  require_open();
  const Argument& value = scalars_.at(number).value;
  if (value.kind() == ArgumentKind::sym_float || shapes_.depends_on_data(value.expr())) return {};
  std::vector<int64_t> hints;
  for (const Symbol& symbol : shapes_.symbols()) hints.push_back(symbol.declared.hint.value_or(0));
  return shapes_.evaluate(value.expr(), hints);
}

nb::object Recorder::guard(size_t number, nb::handle otherwise) {
  if (nb::object proved = known(number); !proved.is_none()) return proved;
  const Argument value = scalars_[number].value;
  const state::Pause paused;
  locate();
  shapes_.set_site({"", &location_});
  std::string question = shapes_.to_string(value.expr());
  try {
    if (value.kind() == ArgumentKind::sym_int) {
      return nb::int_(specialize(shapes_.size(value.sym_int())));
    }
    if (value.kind() == ArgumentKind::sym_bool) {
      const Condition condition = shapes_.condition(value.sym_bool());
      return nb::bool_(otherwise.is_none() ? decide(condition)
                                           : decide_or(condition, nb::cast<bool>(otherwise)));
    }
    if (!shapes_.depends_on_data(value.expr())) return host_.attr("guard_float")(question);
  } catch (const DataDependentError&) {  // NOLINT(bugprone-empty-catch): said below
  } catch (const Error& error) {
    cannot_follow(error.what());
  }
  cannot_follow(fmt::format("Python code that needs the value of {}, which depends on data",
                            std::move(question)));
}

bool Recorder::expect(size_t number) {
  if (const nb::object proved = known(number); !proved.is_none()) return nb::cast<bool>(proved);
  locate();
  shapes_.set_site({"", &location_});
  bool holds = false;
  try {
    holds = refold::expect(shapes_.condition(scalars_[number].value.sym_bool()));
  } catch (const Error& error) {
    cannot_follow(error.what());
  }
  record_new_asserts();
  return holds;
}

// What has been assumed about data must be checked when the program runs.
void Recorder::record_new_asserts() {
  while (guards_seen_ < shapes_.guards().size()) {
    const Guard& guard = shapes_.guards()[guards_seen_++];
    if (guard.is_runtime_assert) host_.attr("record_assert")(shapes_.to_string(guard.condition));
  }
}

Value Recorder::record_literally(nb::handle target, const nb::list& operands) {
  require_open();
  const TorchOperator& op = operator_for(target);
  Tracer::Arguments arguments;
  for (const nb::handle operand : operands) {
    const Symbol* const symbol = nb::isinstance<nb::str>(operand)
                                     ? shapes_.find_symbol(nb::cast<std::string>(operand))
                                     : nullptr;
    bool is_watched = false;
    if (symbol != nullptr) {
      const ArgumentKind kind = symbol->is_float ? ArgumentKind::sym_float : ArgumentKind::sym_int;
      const Argument scalar = Argument::symbolic(kind, symbol->value.expr(), from_stride);
      // Not through `materialise`, which would put in what the assert itself says of the symbol.
      SizeRecipes::Recipe* const recipe = recipes_.find(scalar);
      arguments.emplace_back(recipe != nullptr ? follow(*recipe, 0) : materialise(scalar));
    } else {
      arguments.push_back(nb::isinstance<Value>(operand) ? nb::cast<Value>(operand)
                                                         : argument(operand, is_watched));
    }
  }
  return record_scalar(op, arguments);
}

Value Recorder::record_scalar(const TorchOperator& op, const Tracer::Arguments& arguments) {
  label_next_node({&op, static_cast<uint32_t>(arguments.size())});
  try {
    return tracer_.call(op.rule, arguments);
  } catch (const Error& error) {
    cannot_follow(fmt::format("arithmetic on sizes: {}", error.what()));
  }
}

Value Recorder::materialise(const Argument& scalar, int depth) {
  const Argument now = shapes_.canonical(scalar);
  if (!now.is_symbolic_scalar()) return Value::of(now);
  SizeRecipes::Recipe* recipe = recipes_.find(now);
  if (recipe == nullptr || depth > 0) {
    // The operands of a recipe came before it, which their simplest forms need not have.
    if (SizeRecipes::Recipe* const own = recipes_.find(scalar)) recipe = own;
  }
  if (recipe == nullptr || depth > max_recipe_depth) {
    cannot_follow(fmt::format("the size {}, which no value of the graph gives here",
                              shapes_.to_string(now.expr())));
  }
  return follow(*recipe, depth);
}

Value Recorder::follow(SizeRecipes::Recipe& recipe, int depth) {
  if (recipe.value) return *recipe.value;
  Tracer::Arguments arguments;
  if (recipe.tensor) arguments.emplace_back(*recipe.tensor);
  for (const Argument& operand : std::span(recipe.operands).first(recipe.operand_count)) {
    arguments.emplace_back(materialise(operand, depth + 1));
  }
  const Value value = record_scalar(*recipe.op, arguments);
  recipes_.set_value(recipe, value);
  return value;
}

}  // namespace refold::python
