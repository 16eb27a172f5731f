// From a call's arguments to a rule's parameters: the type check, the tensors and the readers.
#include "call.h"

#include <algorithm>
#include <string>

#include "devices.h"
#include "ops/promotion.h"
#include "refold/core/context.h"
#include "refold/core/shape_env.h"
#include "refold/logging/error.h"

namespace refold::detail {
namespace {

bool is_python_number(const Argument& value) {
  return (value.kind() >= ArgumentKind::integer && value.kind() <= ArgumentKind::boolean) ||
         value.is_symbolic_scalar() || value.kind() == ArgumentKind::complex;
}

bool value_fits(const Argument& value, ValueType type) {
  using enum ArgumentKind;
  const ArgumentKind kind = value.kind();
  switch (type) {
    case ValueType::any: return true;
    case ValueType::tensor: return kind == tensor || is_python_number(value);
    case ValueType::integer: return kind == integer || kind == sym_int || kind == boolean;
    case ValueType::floating: return is_python_number(value) && kind != complex;
    case ValueType::boolean: return kind == boolean || kind == sym_bool || kind == integer;
    case ValueType::scalar: return is_python_number(value);
    case ValueType::string: return kind == string;
    case ValueType::dtype: return kind == dtype;
    case ValueType::device: return kind == device || (kind == string && parse_device(value.text()));
    case ValueType::layout: return kind == layout;
    case ValueType::memory_format: return kind == memory_format;
  }
  return false;
}

bool argument_fits(const Argument& value, TypeCode type) {
  if (!type.list) return (value.is_none() && type.optional) || value_fits(value, type.value);
  if (value.is_none()) return type.optional;
  if (!value.is_list()) {
    return type.length > 0 && type.value != ValueType::tensor && value_fits(value, type.value);
  }
  return std::ranges::all_of(value.items(), [type](const Argument& item) {
    return (item.is_none() && type.optional_items) || value_fits(item, type.value);
  });
}

void check_argument_types(const Call& call) {
  const Schema& schema = call.op.schema;
  const size_t count = schema.parameters.size();
  if (call.arguments.size() < count || (call.arguments.size() > count && !schema.variadic)) {
    throw ShapeError("takes " + std::to_string(count) + " arguments, but got " +
                     std::to_string(call.arguments.size()));
  }
  for (size_t i = 0; i < count; ++i) {
    if (!argument_fits(call.arguments[i], call.op.rule->types[i])) {
      throw ShapeError("argument '" + schema.parameters[i].name + "' must be " +
                       schema.parameters[i].type + ", but got " +
                       to_string(call.arguments[i], call.environment.shapes));
    }
  }
}

// Visits what the rule sees as tensors in one argument.
template <class Visit>
void for_each_tensor_in(const Call& call, size_t position, const Visit& visit) {
  const std::vector<TypeCode>& types = call.op.rule->types;
  const ValueType type = position < types.size() ? types[position].value : ValueType::any;
  if (type > ValueType::tensor) return;
  for_each_leaf(call.arguments.subspan(position, 1), [&](const Argument& leaf) {
    if (leaf.is_tensor() || (type == ValueType::tensor && !leaf.is_none())) visit(leaf);
  });
}

void unpack_tensor(Call& call, const Argument& argument) {
  Tensor& tensor = *new (call.tensors.end()) Tensor;
  ++call.tensors.count;
  if (!argument.is_tensor()) {
    RuleContext rule(call);
    tensor = ops::number(rule, argument);
    return;
  }
  ShapeEnv& shapes = call.environment.shapes;
  const TensorMeta& meta = shapes.context().meta(argument.tensor().meta);
  tensor.dtype = meta.dtype;
  tensor.device = meta.device;
  tensor.layout = meta.layout;
  tensor.requires_grad = meta.requires_grad;
  tensor.conjugate = meta.conjugate;
  tensor.negative = meta.negative;
  tensor.inference = meta.inference;
  tensor.storage = argument.tensor().storage;
  tensor.offset = shapes.size(meta.offset);
  for (const SymInt size : meta.sizes) tensor.sizes.push_back(shapes.size(size));
  for (const SymInt stride : meta.strides) tensor.strides.push_back(shapes.size(stride));
  if (meta.layout != Layout::strided && !call.op.rule->has(Traits::any_layout)) {
    throw NoRuleError("the rule covers strided tensors, and not the layout " +
                      std::string(to_string(meta.layout)));
  }
}

// A CPU tensor of rank 0 goes with any device.
Device common_device(const Call& call) {
  if (call.tensors.count == 0) return resolved(call.environment.settings.default_device);
  if (call.op.rule->has(Traits::mixed_devices)) return call.tensors.data->device;
  const Tensor* first = nullptr;
  for (const Tensor& tensor : call.tensors) {
    if (tensor.rank() == 0 && tensor.device.kind == DeviceKind::cpu) continue;
    if (first == nullptr) first = &tensor;
    if (!same_device(first->device, tensor.device)) {
      throw ShapeError("the tensors must be on one device, but are on " + to_string(first->device) +
                       " and " + to_string(tensor.device));
    }
  }
  return first != nullptr ? first->device : Device();
}

template <class T>
T argument_as(Call& call, const Argument& value);

template <>
Size argument_as(Call& call, const Argument& value) {
  if (value.kind() != ArgumentKind::sym_int) return value.integer();
  const Size size = call.environment.shapes.size(value.sym_int());
  return size.is_symbolic() ? Size(size.expr(), *size.shapes(), value.origin()) : size;
}

template <>
int64_t argument_as(Call& call, const Argument& value) {
  return refold::specialize(argument_as<Size>(call, value));
}

template <>
bool argument_as(Call& call, const Argument& value) {
  return value.kind() == ArgumentKind::sym_bool
             ? refold::decide(call.environment.shapes.condition(value.sym_bool()))
             : value.boolean();
}

template <>
double argument_as(Call& call, const Argument& value) {
  if (value.kind() == ArgumentKind::floating) return value.floating();
  if (value.kind() == ArgumentKind::sym_bool) return argument_as<bool>(call, value) ? 1 : 0;
  if (value.kind() == ArgumentKind::sym_float) {
    throw NoRuleError("the rule needs the value of the symbolic float " +
                      to_string(value, call.environment.shapes));
  }
  return static_cast<double>(argument_as<int64_t>(call, value));
}

template <class T>
List<T> argument_as_list(Call& call, size_t position) {
  const Argument& value = call.arguments[position];
  if (value.is_none()) return {};
  const size_t count = value.is_list() ? value.items().size()
                                       : std::max<size_t>(call.op.rule->types[position].length, 1);
  T* items = call.arena.allocate<T>(count);
  for (size_t i = 0; i < count; ++i) {
    std::construct_at(items + i, argument_as<T>(call, value.is_list() ? value.items()[i] : value));
  }
  return List<T>(items, static_cast<int64_t>(count));
}

}  // namespace

void* CallArena::allocate_bytes(size_t bytes) {
  constexpr size_t alignment = alignof(std::max_align_t);
  bytes = (bytes + alignment - 1) / alignment * alignment;
  if (bytes > inline_bytes - used_) {
    return overflow_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes)).get();
  }
  used_ += bytes;
  return inline_ + (used_ - bytes);
}

Call::Call(const Operator& op, std::span<const Argument> arguments,
           const RuleEnvironment& environment, Outcome& outcome)
    : op(op),
      arguments(arguments),
      environment(environment),
      outcome(outcome),
      epoch(environment.shapes.epoch()) {
  check_argument_types(*this);
  first_tensor = arena.allocate<size_t>(arguments.size() + 1);
  size_t count = 0;
  for (size_t i = 0; i < arguments.size(); ++i) {
    first_tensor[i] = count;
    for_each_tensor_in(*this, i, [&](const Argument&) { ++count; });
  }
  first_tensor[arguments.size()] = count;
  tensors.data = arena.allocate<Tensor>(count);
  for (size_t i = 0; tensors.count < count; ++i) {
    for_each_tensor_in(*this, i, [this](const Argument& leaf) { unpack_tensor(*this, leaf); });
  }
  device = common_device(*this);
  records_grad = environment.settings.grad_enabled && !environment.settings.inference_mode &&
                 !op.rule->has(Traits::no_grad) &&
                 std::ranges::any_of(tensors, &Tensor::requires_grad);
}

bool is_none_argument(Call& call, size_t position) { return call.arguments[position].is_none(); }

template <class P>
P read_argument(Call& call, size_t position) {
  const Argument& value = call.arguments[position];
  if constexpr (std::is_same_v<P, const Argument&>) {
    return value;
  } else if constexpr (std::is_same_v<P, const Tensor&>) {
    return call.tensors_of(position).front();
  } else if constexpr (std::is_same_v<P, const Tensor*>) {
    return value.is_none() ? nullptr : call.tensors_of(position).data();
  } else if constexpr (std::is_same_v<P, List<Tensor>>) {
    return call.tensors_of(position);
  } else if constexpr (std::is_same_v<P, List<const Tensor*>>) {
    if (value.is_none()) return {};
    const Tensor* next = call.tensors_of(position).data();
    const auto** items = call.arena.allocate<const Tensor*>(value.items().size());
    int64_t count = 0;
    for (const Argument& item : value.items()) items[count++] = item.is_none() ? nullptr : next++;
    return P(items, count);
  } else if constexpr (std::is_same_v<P, std::string_view>) {
    return value.text();
  } else if constexpr (std::is_same_v<P, Device>) {
    return value.kind() == ArgumentKind::string ? *parse_device(value.text()) : value.device();
  } else if constexpr (std::is_enum_v<P>) {
    return static_cast<P>(value.bits());
  } else if constexpr (Reader<P>::code.list) {
    return argument_as_list<std::remove_cvref_t<decltype(P().back())>>(call, position);
  } else {
    return argument_as<P>(call, value);
  }
}

template const Argument& read_argument<const Argument&>(Call&, size_t);
template const Tensor& read_argument<const Tensor&>(Call&, size_t);
template const Tensor* read_argument(Call&, size_t);
template Size read_argument(Call&, size_t);
template int64_t read_argument(Call&, size_t);
template double read_argument(Call&, size_t);
template bool read_argument(Call&, size_t);
template std::string_view read_argument(Call&, size_t);
template DType read_argument(Call&, size_t);
template Device read_argument(Call&, size_t);
template Layout read_argument(Call&, size_t);
template MemoryFormat read_argument(Call&, size_t);
template List<Tensor> read_argument(Call&, size_t);
template List<const Tensor*> read_argument(Call&, size_t);
template List<Size> read_argument(Call&, size_t);
template List<int64_t> read_argument(Call&, size_t);
template List<double> read_argument(Call&, size_t);
template List<bool> read_argument(Call&, size_t);

}  // namespace refold::detail
