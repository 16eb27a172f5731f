// Operators and tensors. A tensor is known by its address, so a module's own weights take part as
// they are, and nothing has to be put into the module.
#include "recorder.h"

#include <fmt/format.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <utility>

#include "refold/core/hidden_effects.h"
#include "refold/logging/error.h"
#include "state/watcher.h"
#include "traced_program.h"

namespace refold::python {
namespace {

constexpr size_t max_parameters = 64;

void add_hidden_effects(Operator& op) {
  if (const OpId known = find_operator(op.name()); known != nullptr && !known->has_rule()) {
    op.effects |= known->effects;
  }
  for (const detail::HiddenEffect& hidden : detail::hidden_effects()) {
    if (hidden.op != op.name()) continue;
    op.effects |= hidden.effects;
    for (Parameter& parameter : op.schema.parameters) {
      parameter.written |= std::ranges::count(hidden.written, parameter.name) != 0;
    }
  }
}

OpId matching_rule(const Schema& schema) {
  const OpId op = find_operator(schema.name);
  const bool fits = op != nullptr && op->name() == schema.name && op->has_rule() &&
                    op->schema.parameters.size() == schema.parameters.size();
  return fits && (!schema.name.starts_with("aten.") ||
                  std::ranges::equal(op->schema.parameters, schema.parameters, {}, &Parameter::name,
                                     &Parameter::name))
             ? op
             : nullptr;
}

// The object that was passed for a parameter, or null.
nb::handle passed(const TorchOperator& op, size_t position, const nb::tuple& args,
                  nb::handle kwargs) {
  if (position < args.size()) return PyTuple_GetItem(args.ptr(), position);
  if (kwargs.is_none()) return {};
  return PyDict_GetItem(kwargs.ptr(), op.parameter_names[position].ptr());
}

}  // namespace

Recorder::Recorder(nb::object host, const nb::tuple& settings, bool follows_identity)
    : store_(std::make_shared<TraceStore>(settings)),
      host_(std::move(host)),
      follows_identity_(follows_identity) {
  const nb::object torch = nb::module_::import_("torch");
  tensor_type_ = torch.attr("Tensor");
  const nb::object aten = torch.attr("ops").attr("aten");
  readers_ = {&operator_for(aten.attr("sym_size").attr("int")),
              &operator_for(aten.attr("sym_stride").attr("int")),
              &operator_for(aten.attr("sym_storage_offset").attr("default"))};
}

nb::object Recorder::run(const nb::callable& body) {
  require_open();
  stacks_.start();
  LocationScope scope(store_->mode, {});
  scope.point_to(&location_);
  return body();
}

size_t Recorder::restart() {
  for (auto& [address, bound] : bindings_) bound.value = bound.input.value_or(bound.value);
  return tracer_.facts().nodes.size();
}

TracedProgram Recorder::finish(const nb::list& outputs) {
  std::vector<Value> values;
  for (const nb::handle output : outputs) values.push_back(value_of(output));
  return {store_, tracer_.finish(values)};
}

void Recorder::close() {
  host_.reset();
  rebound_.clear();
  bindings_.clear();
  factories_.clear();
  scalars_.clear();
  function_ = nullptr;
  functions_.clear();
  function_numbers_.clear();
  stacks_ = {};
  for (TorchOperator& op : store_->operators) op.handler.reset();
}

void Recorder::require_open() const {
  if (!host_.is_valid()) throw UsageError("the trace has ended");
}

void Recorder::cannot_follow(const std::string& what) {
  host_.attr("cannot_follow")(what);
  throw UsageError(what);
}

void Recorder::set_module(nb::object module, std::string path) {
  module_ = std::move(module);
  module_path_ = std::move(path);
  location_.module = module_path_;
  recipes_.forget_arithmetic();
}

// The scope's number is each node's annotation. Settings cannot say that autocast was turned off
// where it was off already, which matters when the program is called under autocast.
void Recorder::set_scope(int64_t number, const nb::tuple& settings, bool any_autocast) {
  store_->set_settings(settings);
  annotation_ = number == 0 ? ConstantId{} : store_->context.intern(Argument(number));
  any_autocast_ = any_autocast;
  next_annotation_.reset();
}

void Recorder::set_scope_of_next_node(int64_t number) {
  next_annotation_ = store_->context.intern(Argument(number));
}

bool Recorder::is_fresh(nb::handle tensor) {
  const Binding& own = binding(tensor);
  const StorageId storage = own.value.tensor().storage;
  return !own.is_used && std::ranges::none_of(bindings_, [&](const auto& other) {
    return &other.second != &own && !other.second.is_replaced &&
           other.second.value.tensor().storage == storage;
  });
}

size_t Recorder::input_write_count() const {
  size_t count = 0;
  for (const auto& [key, storage] : input_storages_) {
    if (const auto found = write_counts_.find(storage); found != write_counts_.end()) {
      count += found->second;
    }
  }
  return count;
}

void Recorder::replace(nb::handle tensor) {
  Binding& bound = bindings_[tensor.ptr()];
  bound.tensor = nb::borrow(tensor);
  bound.is_replaced = true;
}

bool Recorder::needs_stand_ins(nb::handle argument) {
  PyObject* const object = argument.ptr();
  const auto is_a = [&](const nb::object& type) {
    return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
  };
  if (PyLong_CheckExact(object) || argument.is_none()) return false;
  if (is_a(tensor_type_)) return binding(argument).is_replaced;
  bool needs = is_a(number_class_);
  if (PyTuple_Check(object) || PyList_Check(object)) {
    for (const nb::handle item : argument) needs |= needs_stand_ins(item);
  } else if (PyDict_CheckExact(object)) {
    for (const auto [name, item] : nb::borrow<nb::dict>(argument)) needs |= needs_stand_ins(item);
  } else if (PySlice_Check(object)) {
    for (const char* part : {"start", "stop", "step"})
      needs |= needs_stand_ins(argument.attr(part));
  }
  return needs;
}

nb::object Recorder::call_function(nb::handle function, const nb::tuple& args, nb::handle kwargs) {
  require_open();
  if (!number_class_.is_valid()) return call_as_given(function, args, kwargs);
  bool has_stand_ins = false;
  {
    const state::Pause paused;
    has_stand_ins = needs_stand_ins(args);
    has_stand_ins |= needs_stand_ins(kwargs);
  }
  try {
    if (has_stand_ins) return host_.attr("call_with_stand_ins")(function, args, kwargs);
    return call_as_given(function, args, kwargs);
  } catch (const nb::python_error& error) {
    host_.attr("note_error")(function, args, kwargs, error.value());
    throw;
  }
}

nb::object Recorder::call_as_given(nb::handle function, const nb::tuple& args, nb::handle kwargs) {
  PyObject* const number = PyDict_GetItem(function_numbers_.ptr(), function.ptr());
  if (number == nullptr) {
    const nb::object described = host_.attr("describe_function")(function);
    function_numbers_[function] = functions_.size();
    functions_.push_back({described[0], described[1]});
  }
  Function& called = number == nullptr ? functions_.back() : functions_[PyLong_AsSize_t(number)];
  ++called.calls;
  function_ = &called;
  if (any_autocast_)
    return host_.attr("call_under_autocast")(called.handler, function, args, kwargs);
  if (!called.handler.is_none()) {
    return called.handler(function, args, kwargs.is_none() ? nb::dict() : nb::borrow(kwargs));
  }
  PyObject* const result =
      PyObject_Call(function.ptr(), args.ptr(), kwargs.is_none() ? nullptr : kwargs.ptr());
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

TorchOperator& Recorder::operator_for(nb::handle target) {
  if (const auto found = operators_.find(target.ptr()); found != operators_.end()) {
    return *found->second;
  }
  require_open();
  const nb::object described = host_.attr("describe_operator")(target);
  TorchOperator op{.target = nb::borrow(target)};
  Schema& schema = op.declared.schema;
  schema.name = nb::cast<std::string>(described.attr("name"));
  for (const nb::handle parameter : described.attr("parameters")) {
    op.parameter_names.push_back(parameter.attr("name"));
    schema.parameters.push_back({.name = nb::cast<std::string>(parameter.attr("name")),
                                 .type = "Any",
                                 .written = nb::cast<bool>(parameter.attr("is_written")),
                                 .has_default = true});
    const nb::object given = parameter.attr("default");
    std::vector<Argument> items;
    const bool is_list = nb::isinstance<nb::list>(given);
    for (const nb::handle item : is_list ? nb::tuple(given) : nb::make_tuple(given)) {
      items.push_back(store_->constants.argument(item).value_or(Argument()));
    }
    Context& context = store_->context;
    schema.defaults.push_back(
        context.constant(context.intern(is_list ? Argument::list(items) : items.front())));
  }
  if (schema.parameters.size() > max_parameters) {
    cannot_follow(fmt::format("{}, which has over {} parameters", schema.name, max_parameters));
  }
  for (const nb::handle alias : described.attr("aliases")) {
    schema.returns.push_back({"Any", nb::cast<int>(alias)});
  }
  if (nb::cast<bool>(described.attr("is_random"))) op.declared.effects |= Effects::random;
  if (nb::cast<bool>(described.attr("is_ordered"))) op.declared.effects |= Effects::ordered;
  add_hidden_effects(op.declared);
  op.rule = matching_rule(schema);
  op.form = static_cast<ResultForm>(nb::cast<int>(described.attr("form")));
  op.may_return_self = nb::cast<bool>(described.attr("may_return_self"));
  if (const nb::object handler = described.attr("handler"); !handler.is_none())
    op.handler = handler;
  return *(operators_[target.ptr()] = &store_->operators.emplace_back(std::move(op)));
}

nb::object Recorder::dispatch(nb::handle target, const nb::tuple& args, nb::handle kwargs) {
  require_open();
  const state::Pause paused;
  const TorchOperator& op = operator_for(target);
  if (!op.handler.is_valid()) return record(op, args, kwargs);
  return op.handler(target, args, kwargs.is_none() ? nb::dict() : nb::borrow(kwargs));
}

nb::object Recorder::record(nb::handle target, const nb::tuple& args, nb::handle kwargs) {
  require_open();
  return record(operator_for(target), args, kwargs);
}

nb::object Recorder::record_with_other_kernel(nb::handle target, const nb::tuple& args,
                                              nb::handle kwargs) {
  with_other_kernel_ = &operator_for(target);
  return record(target, args, kwargs);
}

// Where a rule refuses, PyTorch's own kernel decides, and raises its own error if it agrees.
nb::object Recorder::record(const TorchOperator& op, const nb::tuple& args, nb::handle kwargs) {
  std::optional<std::vector<Value>> results;
  bool is_watched = false;
  if (op.rule != nullptr && !is_batching_) {
    BoundCall call = bind(op, *op.rule, args, kwargs);
    is_watched = call.is_watched;
    label_next_node(std::move(call.site));
    try {
      const uint64_t symbols_before = shapes_.data_dependent_count();
      results = tracer_.call_multi(op.rule, call.arguments);
      if (shapes_.data_dependent_count() != symbols_before) {
        note_bypass(*op.rule, results->front().fake().is_tensor()
                                  ? BypassReason::dynamic_output_shape
                                  : BypassReason::data_dependent_value);
      } else if (tracer_.facts().nodes.back().changed_metadata) {
        note_bypass(*op.rule, BypassReason::metadata_change);
      }
    } catch (const Error&) {
      store_->sites.pop_back();
    }
  }
  if (!results) return host_.attr("ask_pytorch")(op.target, args, kwargs);
  return hand_back(op, *op.rule, args, kwargs, *results, is_watched);
}

nb::object Recorder::assume(nb::handle target, const nb::tuple& args, nb::handle kwargs,
                            const nb::list& results) {
  TorchOperator& op = operator_for(target);
  std::vector<Argument> given;
  std::vector<Return> returns;
  for (const nb::handle result : results) {
    const bool is_tensor = nb::isinstance<nb::tuple>(result);
    given.push_back(is_tensor ? store_->mode.tensor(store_->meta_from_python(nb::tuple(result[0])))
                              : store_->parse(result));
    returns.push_back({"Any", is_tensor ? nb::cast<int>(result[1]) : -1});
  }
  auto seen = std::ranges::find_if(op.observed, [&](const Operator& other) {
    return std::ranges::equal(other.schema.returns, returns, {}, &Return::alias_of,
                              &Return::alias_of);
  });
  if (seen == op.observed.end()) {
    op.observed.emplace_back(op.declared).schema.returns = std::move(returns);
    seen = op.observed.end() - 1;
  }
  const Operator& observed = *seen;
  BoundCall call = bind(op, observed, args, kwargs);
  label_next_node(std::move(call.site));
  const BypassReason reason = is_batching_ ? BypassReason::vmap_scope : BypassReason::no_rule;
  note_bypass(observed, reason);
  return hand_back(op, observed, args, kwargs,
                   tracer_.assume(&observed, call.arguments, given, reason), call.is_watched);
}

Recorder::BoundCall Recorder::bind(const TorchOperator& op, const Operator& schema,
                                   const nb::tuple& args, nb::handle kwargs) {
  BoundCall call{.site = {&op, static_cast<uint32_t>(args.size())}};
  const std::vector<Argument>& defaults = schema.schema.defaults;
  const bool has_keywords = !kwargs.is_none() && PyDict_Size(kwargs.ptr()) != 0;
  call.arguments.reserve(defaults.size());
  for (size_t at = 0; at < defaults.size(); ++at) {
    const nb::handle object =
        at < args.size() || has_keywords ? passed(op, at, args, kwargs) : nb::handle();
    if (!object.is_valid()) {
      call.arguments.emplace_back(defaults[at]);
      continue;
    }
    if (at >= args.size()) call.site.keywords |= uint64_t{1} << at;
    call.arguments.push_back(argument(object, call.is_watched));
  }
  return call;
}

TracedArgument Recorder::argument(nb::handle object, bool& is_watched) {
  if (PyList_Check(object.ptr()) || PyTuple_Check(object.ptr())) {
    std::vector<TracedArgument> items;
    items.reserve(nb::len(object));
    for (const nb::handle item : object) {
      if (PyList_Check(item.ptr())) cannot_follow("a list of lists as an operator's argument");
      items.push_back(argument(item, is_watched));
    }
    return TracedArgument(items);
  }
  if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()))) {
    Binding& bound = binding(object);
    bound.is_used = true;
    if (bound.is_replaced) host_.attr("refuse_bypass")();
    is_watched = is_watched || bound.is_watched;
    return bound.value;
  }
  if (PyUnicode_Check(object.ptr()) || PyComplex_Check(object.ptr())) {
    return *store_->constants.argument(object);
  }
  return value_of(object);
}

Value Recorder::value_of(nb::handle object) {
  if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()))) {
    return binding(object).value;
  }
  const nb::str type_name(object.type().attr("__name__"));
  if (std::string_view(type_name.c_str()).starts_with("Sym")) {
    const auto number = node_numbers_.find(nb::getattr(object, "node", nb::none()).ptr());
    if (number != node_numbers_.end()) return materialise(scalars_[number->second].value);
  } else if (const std::optional<Argument> constant = store_->constants.argument(object);
             constant && constant->kind() < ArgumentKind::list) {
    const bool is_current_gpu =
        constant->kind() == ArgumentKind::device && constant->device() == Device{DeviceKind::cuda};
    return Value::of(is_current_gpu ? store_->constants.known(host_.attr("current_gpu")())
                                    : *constant);
  }
  cannot_follow(
      fmt::format("the value {}, of type {}", nb::repr(object).c_str(), type_name.c_str()));
}

Recorder::Binding& Recorder::binding(nb::handle tensor) {
  if (const auto found = bindings_.find(tensor.ptr()); found != bindings_.end()) {
    return found->second;
  }
  require_open();
  host_.attr("lift")(tensor);
  return bindings_.at(tensor.ptr());
}

void Recorder::rebind(Binding& binding, const Value& value) {
  if (open_bodies_ > 0) rebound_.emplace_back(&binding, binding.value);
  binding.value = value;
}

const PythonStacks::Stack& Recorder::locate() {
  const PythonStacks::Stack& stack = stacks_.current(host_);
  location_ = {stack.source, module_path_, stack.text};
  return stack;
}

void Recorder::label_next_node(CallSite site) {
  site.stack = locate().object;
  site.module = module_;
  site.function = function_ != nullptr ? function_->names : nb::none();
  site.function_calls = function_ != nullptr ? function_->calls : 0;
  tracer_.label_nodes(store_->sites.size(),
                      std::exchange(next_annotation_, {}).value_or(annotation_));
  store_->sites.push_back(std::move(site));
}

void Recorder::note_bypass(const Operator& op, BypassReason reason) {
  ++store_->bypasses[{std::string(op.name()), std::string(location_.source), reason}];
}

void Recorder::note_writes() {
  const GraphFacts& facts = tracer_.facts();
  const NodeId last{static_cast<uint32_t>(facts.nodes.size() - 1)};
  for (const StorageId storage : facts.written(last)) ++write_counts_[storage];
}

nb::object Recorder::hand_back(const TorchOperator& op, const Operator& schema,
                               const nb::tuple& args, nb::handle kwargs,
                               std::span<const Value> results, bool is_watched) {
  note_writes();
  if (std::exchange(with_other_kernel_, nullptr) == &op) {
    for (const Value& result : results) tracer_.doubt_layout(result);
  }
  const bool changed_metadata = tracer_.facts().nodes.back().changed_metadata;
  const std::vector<Return>& returns = schema.schema.returns;
  const auto object_for = [&](size_t at) {
    const Value& result = results[at];
    const int alias = at < returns.size() ? returns[at].alias_of : -1;
    const bool is_written = alias >= 0 && schema.schema.parameters[alias].written;
    if (!result.fake().is_tensor() || (!is_written && !op.may_return_self)) return wrap(result);
    const nb::handle self = passed(op, is_written ? alias : 0, args, kwargs);
    const auto found = bindings_.find(self.ptr());
    if (found == bindings_.end()) return wrap(result);
    Binding& bound = found->second;
    const FakeTensor before = bound.value.tensor();
    const FakeTensor after = result.tensor();
    // Under another layout, the result may be a copy.
    if (!is_written && !tracer_.has_known_layout(bound.value)) return wrap(result);
    if (!is_written && (before.storage != after.storage ||
                        shapes_.canonical(before.meta) != shapes_.canonical(after.meta))) {
      return wrap(result);
    }
    if (is_written && before.meta != after.meta) {
      if (changed_metadata) recipes_.forget_readings(after.storage);
      add_recipes(result);
      host_.attr("change_metadata")(self, tensor_factory(after.meta)());
    }
    if (is_written || follows_identity_) rebind(bound, result);
    return nb::borrow(self);
  };
  nb::object handed = nb::none();
  if (op.form == ResultForm::one && !results.empty()) {
    handed = object_for(0);
  } else if (op.form == ResultForm::list || op.form == ResultForm::tuple) {
    nb::list items;
    for (size_t at = 0; at < results.size(); ++at) items.append(object_for(at));
    handed = op.form == ResultForm::list ? nb::object(items) : nb::tuple(items);
  }
  record_new_asserts();
  if (is_watched) host_.attr("after_watched_call")(op.target, args, kwargs, handed);
  return handed;
}

nb::object Recorder::wrap(const Value& value) {
  const Argument& fake = value.fake();
  if (fake.is_tensor()) return new_tensor(value);
  if (!fake.is_symbolic_scalar()) return store_->constants.object(fake);
  const Argument scalar = Argument::symbolic(fake.kind(), fake.expr(), Origin::none);
  recipes_.add_value(scalar, value, false);
  return scalar_object(scalar);
}

// No other tensor's stride may be read from one whose layout is a guess.
void Recorder::add_recipes(const Value& tensor) {
  recipes_.add_tensor(
      tensor, store_->context,
      tracer_.has_known_layout(tensor) ? readers_ : SizeRecipes::Readers{.size = readers_.size});
}

nb::object Recorder::new_tensor(const Value& value) {
  add_recipes(value);
  nb::object tensor = tensor_factory(value.tensor().meta)();
  bindings_.emplace(tensor.ptr(), Binding{tensor, value});
  return tensor;
}

nb::handle Recorder::tensor_factory(MetaId meta) {
  if (const auto found = factories_.find(meta); found != factories_.end()) return found->second;
  const nb::tuple described = store_->describe(meta, [this](SymInt size, bool is_stride) {
    return scalar_object(size.with_origin(is_stride ? from_stride : Origin::none));
  });
  return factories_[meta] = host_.attr("tensor_factory")(described);
}

nb::object Recorder::add_tensor_input(const std::string& name, nb::handle tensor,
                                      const nb::tuple& meta, int64_t storage_key) {
  require_open();
  FakeTensor example = store_->mode.tensor(store_->meta_from_python(meta));
  example.storage = input_storages_.try_emplace(storage_key, example.storage).first->second;
  const Value value = tracer_.input(name, example);
  if (!tensor.is_none()) {
    bindings_[tensor.ptr()] = {nb::borrow(tensor), value, false, value};
    return nb::borrow(tensor);
  }
  read_input_sizes(value);
  return new_tensor(value);
}

nb::list Recorder::tensors() const {
  nb::list all;
  for (const auto& [address, bound] : bindings_) all.append(bound.tensor);
  return all;
}

nb::tuple Recorder::facts(nb::handle tensor) {
  const FakeTensor fake = tracer_.current(binding(tensor).value).tensor();
  const auto writes = write_counts_.find(fake.storage);
  return nb::make_tuple(static_cast<uint32_t>(shapes_.canonical(fake.meta)),
                        static_cast<uint64_t>(fake.storage),
                        writes == write_counts_.end() ? 0 : writes->second);
}

}  // namespace refold::python
