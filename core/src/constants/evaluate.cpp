// Integers are computed in 64 bits that wrap, and floats in doubles. Rounding a double result to
// float32 gives the float32 result for + - * / and square roots, so only those are evaluated.
#include "constants/evaluate.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <map>

#include "ops/promotion.h"
#include "refold/core/constant_store.h"
#include "symbolic/scalar.h"

namespace refold::detail {
namespace {

using Result = std::optional<Elements>;
template <class T>
using Column = Eigen::Array<T, Eigen::Dynamic, 1, Eigen::ColMajor, ConstantStore::max_elements, 1>;

size_t element_count(std::span<const int64_t> sizes) {
  size_t count = 1;
  for (const int64_t size : sizes) count *= static_cast<size_t>(size);
  return count;
}

bool has_symbol(const Elements& elements) {
  return std::ranges::any_of(elements, &Argument::is_symbolic_scalar);
}

Result all_converted(Elements elements, DType dtype) {
  for (Argument& element : elements) {
    const std::optional<Argument> value = converted(element, dtype);
    if (!value) return std::nullopt;
    element = *value;
  }
  return elements;
}

template <class T>
Column<T> column(const Elements& elements) {
  Column<T> values(std::ssize(elements));
  std::ranges::transform(elements, values.data(),
                         [](const Argument& element) { return std::bit_cast<T>(element.bits()); });
  return values;
}

template <class Values>
Elements elements_of(const Values& expression) {
  const Column<typename Values::Scalar> values = expression;
  return {values.data(), values.data() + values.size()};
}

// The operand at `position`, a tensor or a number, in the result's shape.
Result broadcast_operand(const ConstantCall& call, size_t position, DType dtype) {
  const std::vector<int64_t>& sizes = call.result.sizes;
  if (!call.arguments[position].is_tensor()) {
    return all_converted(Elements(element_count(sizes), call.arguments[position]), dtype);
  }
  const Constant& tensor =
      call.tensors[std::ranges::count_if(call.arguments.first(position), &Argument::is_tensor)];
  std::vector<int64_t> strides(sizes.size(), 0);
  int64_t step = 1;
  for (size_t back = 1; back <= tensor.sizes.size(); ++back) {
    const int64_t size = tensor.sizes[tensor.sizes.size() - back];
    if (size != 1) strides[sizes.size() - back] = step;
    step *= size;
  }
  const Result picked = gathered(tensor.elements, sizes, strides, 0);
  return picked ? all_converted(*picked, dtype) : picked;
}

enum class Binary : uint8_t {
  add,
  sub,
  mul,
  div,
  floor_div,
  remainder,
  min,
  max,
  eq,
  ne,
  lt,
  le,
  gt,
  ge
};

template <class T>
Result compared(Binary kind, const Column<T>& a, const Column<T>& b) {
  switch (kind) {
    case Binary::eq: return elements_of(a == b);
    case Binary::ne: return elements_of(a != b);
    case Binary::lt: return elements_of(a < b);
    case Binary::le: return elements_of(a <= b);
    case Binary::gt: return elements_of(a > b);
    case Binary::ge: return elements_of(a >= b);
    case Binary::min:
      return (a == a && b == b).all() ? Result(elements_of(a.min(b))) : std::nullopt;
    case Binary::max:
      return (a == a && b == b).all() ? Result(elements_of(a.max(b))) : std::nullopt;
    default: return std::nullopt;
  }
}

template <class T>
Result computed(Binary kind, const Column<T>& a, const Column<T>& b) {
  if (kind == Binary::add) return elements_of(a + b);
  if (kind == Binary::sub) return elements_of(a - b);
  if (kind == Binary::mul) return elements_of(a * b);
  if constexpr (std::is_floating_point_v<T>) {
    if (kind == Binary::div) return elements_of(a / b);
  }
  return std::nullopt;
}

// For symbols, and for the integer divisions, whose rounding is Python's.
Result computed_one_by_one(Binary kind, Elements a, const Elements& b, ShapeEnv& shapes) {
  static constexpr Scalars::Binary operations[] = {
      &Scalars::add,          &Scalars::subtract,  &Scalars::multiply, nullptr,
      &Scalars::floor_divide, &Scalars::modulo,    &Scalars::minimum,  &Scalars::maximum,
      &Scalars::equal,        &Scalars::not_equal, &Scalars::less,     &Scalars::at_most,
      &Scalars::greater,      &Scalars::at_least};
  const bool divides = kind == Binary::floor_div || kind == Binary::remainder;
  const auto is_small = [](const Argument& value) {
    return value.is_symbolic_scalar() ||
           (value.integer() > -(int64_t{1} << 31) && value.integer() < int64_t{1} << 31);
  };
  for (size_t i = 0; i < a.size(); ++i) {
    if (kind == Binary::div || (divides && (b[i].is_symbolic_scalar() || b[i].integer() == 0)))
      return std::nullopt;
    if (divides ? a[i] == Argument(INT64_MIN) : !is_small(a[i]) || !is_small(b[i]))
      return std::nullopt;
    a[i] = (Scalars(shapes).*operations[static_cast<size_t>(kind)])(a[i], b[i]);
  }
  return a;
}

// Comparisons are evaluated only where it is plain which dtype they are made in.
std::optional<DType> comparison_dtype(const ConstantCall& call) {
  const DType dtype = call.tensors.front().dtype;
  if (call.tensors.size() == 2)
    return call.tensors[1].dtype == dtype ? std::optional(dtype) : std::nullopt;
  const Argument& number = call.arguments[call.arguments[0].is_tensor() ? 1 : 0];
  return ops::is_floating(dtype) || converted(number, dtype) == number ? std::optional(dtype)
                                                                       : std::nullopt;
}

template <Binary kind>
Result binary(const ConstantCall& call) {
  if (call.tensors.empty() || (call.arguments.size() > 2 && !(call.arguments[2] == Argument(1))))
    return std::nullopt;
  const std::optional<DType> dtype =
      kind >= Binary::eq ? comparison_dtype(call) : call.result.dtype;
  if (!dtype) return std::nullopt;
  const Result a = broadcast_operand(call, 0, *dtype);
  const Result b = broadcast_operand(call, 1, *dtype);
  if (!a || !b) return std::nullopt;
  const bool divides = kind == Binary::floor_div || kind == Binary::remainder;
  if (ops::is_floating(*dtype)) {
    if (has_symbol(*a) || has_symbol(*b)) return std::nullopt;
    return kind >= Binary::min ? compared(kind, column<double>(*a), column<double>(*b))
                               : computed(kind, column<double>(*a), column<double>(*b));
  }
  if (has_symbol(*a) || has_symbol(*b) || divides)
    return computed_one_by_one(kind, *a, *b, call.shapes);
  if (kind >= Binary::min) return compared(kind, column<int64_t>(*a), column<int64_t>(*b));
  return computed<uint64_t>(kind, column<uint64_t>(*a), column<uint64_t>(*b));
}

enum class Unary : uint8_t { neg, abs, sqrt, floor, ceil, logical_not };

template <Unary kind>
Result unary(const ConstantCall& call) {
  const Result operand = broadcast_operand(call, 0, call.result.dtype);
  if (!operand || has_symbol(*operand)) return std::nullopt;
  if (!ops::is_floating(call.result.dtype)) {
    const Column<int64_t> values = column<int64_t>(*operand);
    const Column<uint64_t> bits = values.cast<uint64_t>();
    if (kind == Unary::logical_not) return elements_of(values == 0);
    if (kind == Unary::neg) return elements_of(uint64_t{0} - bits);
    return kind == Unary::abs ? elements_of((values < 0).select(uint64_t{0} - bits, bits))
                              : *operand;
  }
  const Column<double> values = column<double>(*operand);
  if (kind == Unary::neg) return elements_of(-values);
  if (kind == Unary::abs) return elements_of(values.abs());
  if (kind == Unary::sqrt)
    return elements_of(values.unaryExpr([](double x) { return std::sqrt(x); }));
  return kind == Unary::floor ? elements_of(values.floor()) : elements_of(values.ceil());
}

// A float sum depends on the order of its terms unless each partial sum is exact.
Result reduced_whole(Binary kind, const Elements& elements, bool is_float, ShapeEnv& shapes) {
  if (has_symbol(elements)) {
    Result total = Elements{elements.front()};
    for (size_t i = 1; i < elements.size() && total && !is_float; ++i) {
      total = computed_one_by_one(kind, *total, {elements[i]}, shapes);
    }
    return is_float ? std::nullopt : total;
  }
  if (!is_float) {
    const Column<int64_t> values = column<int64_t>(elements);
    if (kind == Binary::add) return Elements{values.cast<uint64_t>().sum()};
    if (kind == Binary::mul) return Elements{values.cast<uint64_t>().prod()};
    return Elements{kind == Binary::min ? values.minCoeff() : values.maxCoeff()};
  }
  const Column<double> values = column<double>(elements);
  if (kind == Binary::mul || !values.isFinite().all()) return std::nullopt;
  if (kind != Binary::add)
    return Elements{kind == Binary::min ? values.minCoeff() : values.maxCoeff()};
  const Column<double> scaled = values * 256;
  const bool is_exact = (scaled == scaled.floor()).all() && scaled.abs().sum() < 1 << 24;
  return is_exact ? Result(Elements{values.sum() + 0.0}) : std::nullopt;
}

template <Binary kind>
Result reduced(const ConstantCall& call) {
  const Constant& self = call.tensors.front();
  const Result elements = all_converted(self.elements, call.result.dtype);
  if (!elements || elements->empty()) return std::nullopt;
  const size_t rank = self.sizes.size();
  std::vector<bool> is_reduced(rank, true);
  if (const auto position = call.op.schema.find_parameter("dim"); position && rank > 0) {
    const Argument& dims = call.arguments[*position];
    if (!dims.is_none() && !(dims.is_list() && dims.items().empty()))
      is_reduced.assign(rank, false);
    bool is_plain = true;
    for_each_leaf({&dims, 1}, [&](const Argument& dim) {
      is_plain = is_plain && !dim.is_symbolic_scalar();
      if (dim.kind() == ArgumentKind::integer) is_reduced[(dim.integer() + rank) % rank] = true;
    });
    if (!is_plain) return std::nullopt;
  }
  // Groups the elements by their position along the dimensions that stay.
  std::map<size_t, Elements> groups;
  for (size_t i = 0; i < elements->size(); ++i) {
    size_t kept = 0;
    for (size_t d = rank, step = 1; d-- > 0; step *= self.sizes[d]) {
      if (!is_reduced[d]) kept += i / step % self.sizes[d] * step;
    }
    groups[kept].push_back((*elements)[i]);
  }
  Elements totals;
  for (const auto& [position, group] : groups) {
    const Result total =
        reduced_whole(kind, group, ops::is_floating(call.result.dtype), call.shapes);
    if (!total) return std::nullopt;
    totals.push_back(total->front());
  }
  return totals;
}

// `any` and `all` keep uint8, in which the largest element is not the answer.
template <Binary kind>
Result reduced_truth(const ConstantCall& call) {
  return call.result.dtype == DType::boolean ? reduced<kind>(call) : std::nullopt;
}

template <int value>
Result filled_with(const ConstantCall& call) {
  return Elements(element_count(call.result.sizes), value);
}

Result filled(const ConstantCall& call) {
  const Argument& value = call.arguments[call.op.schema.find_parameter("fill_value").value_or(0)];
  return Elements(element_count(call.result.sizes), value);
}

Result counted(const ConstantCall& call) {
  const Schema& schema = call.op.schema;
  const auto whole_number = [&](std::string_view name, int64_t fallback) -> std::optional<int64_t> {
    const auto position = schema.find_parameter(name);
    if (!position) return fallback;
    const Argument& value = call.arguments[*position];
    const bool is_small = value.kind() == ArgumentKind::integer && value.integer() > -(1 << 16) &&
                          value.integer() < 1 << 16;
    const bool is_exact =
        is_small || (value.kind() == ArgumentKind::integer && call.result.dtype == DType::int64);
    return is_exact ? std::optional(value.integer()) : std::nullopt;
  };
  const std::optional<int64_t> start = whole_number("start", 0);
  const std::optional<int64_t> step = whole_number("step", 1);
  if (!start || !step) return std::nullopt;
  Elements elements;
  for (size_t i = 0; i < element_count(call.result.sizes); ++i) {
    elements.emplace_back(static_cast<uint64_t>(*start) + i * static_cast<uint64_t>(*step));
  }
  return elements;
}

Result copied(const ConstantCall& call) {
  return call.tensors.empty() ? std::nullopt : Result(call.tensors.front().elements);
}

// Both `cat` and `stack` interleave blocks of their operands.
Result joined(const ConstantCall& call) {
  const auto rank = std::ssize(call.result.sizes);
  if (call.arguments[1].kind() != ArgumentKind::integer) return std::nullopt;
  const int64_t dim = (call.arguments[1].integer() % rank + rank) % rank;
  const size_t blocks = element_count(std::span(call.result.sizes).first(dim));
  Elements elements;
  for (size_t block = 0; block < blocks; ++block) {
    for (const Constant& tensor : call.tensors) {
      const size_t length = tensor.elements.size() / blocks;
      const auto part = std::span(tensor.elements).subspan(block * length, length);
      elements.insert(elements.end(), part.begin(), part.end());
    }
  }
  return elements;
}

std::map<std::string_view, ConstantRule> evaluators_by_name() {
  using enum Binary;
  const std::pair<std::string_view, ConstantRule> families[] = {
      {"add.Tensor add.Scalar", binary<add>},
      {"sub.Tensor sub.Scalar", binary<sub>},
      {"mul.Tensor mul.Scalar", binary<mul>},
      {"div.Tensor div.Scalar", binary<div>},
      {"floor_divide floor_divide.Scalar", binary<floor_div>},
      {"remainder.Tensor remainder.Scalar", binary<remainder>},
      {"minimum min.other", binary<min>},
      {"maximum max.other", binary<max>},
      {"eq.Tensor eq.Scalar", binary<eq>},
      {"ne.Tensor ne.Scalar", binary<ne>},
      {"lt.Tensor lt.Scalar", binary<lt>},
      {"le.Tensor le.Scalar", binary<le>},
      {"gt.Tensor gt.Scalar", binary<gt>},
      {"ge.Tensor ge.Scalar", binary<ge>},
      {"neg", unary<Unary::neg>},
      {"abs", unary<Unary::abs>},
      {"sqrt", unary<Unary::sqrt>},
      {"floor", unary<Unary::floor>},
      {"ceil", unary<Unary::ceil>},
      {"logical_not", unary<Unary::logical_not>},
      {"sum sum.dim_IntList", reduced<add>},
      {"prod prod.dim_int", reduced<mul>},
      {"min amin", reduced<min>},
      {"max amax", reduced<max>},
      {"all all.dim", reduced_truth<min>},
      {"any any.dim", reduced_truth<max>},
      {"zeros", filled_with<0>},
      {"ones", filled_with<1>},
      {"full scalar_tensor", filled},
      {"arange arange.start arange.start_step", counted},
      {"clone contiguous reshape lift_fresh_copy _to_copy to.dtype to.device to.dtype_layout",
       copied},
      {"cat stack", joined}};
  std::map<std::string_view, ConstantRule> table;
  for (auto [names, evaluator] : families) {
    while (!names.empty()) {
      const size_t length = std::min(names.find(' '), names.size());
      table.emplace(names.substr(0, length), evaluator);
      names.remove_prefix(std::min(length + 1, names.size()));
    }
  }
  return table;
}

}  // namespace

bool is_tracked(DType dtype) {
  return dtype <= DType::int64 || dtype == DType::float32 || dtype == DType::float64;
}

std::optional<Argument> converted(const Argument& value, DType dtype) {
  if (value.is_symbolic_scalar()) {
    const bool is_exact = value.kind() == ArgumentKind::sym_int    ? dtype == DType::int64
                          : value.kind() == ArgumentKind::sym_bool ? dtype == DType::boolean
                                                                   : dtype == DType::float64;
    return is_exact ? std::optional(Argument::symbolic(value.kind(), value.expr(), Origin::none))
                    : std::nullopt;
  }
  const bool is_float = value.kind() == ArgumentKind::floating;
  if (!is_float && value.kind() != ArgumentKind::integer && value.kind() != ArgumentKind::boolean)
    return std::nullopt;
  if (dtype == DType::boolean) return is_float ? value.floating() != 0 : value.integer() != 0;
  if (dtype == DType::float64)
    return is_float ? value.floating() : static_cast<double>(value.integer());
  if (dtype == DType::float32) {
    return double{is_float ? static_cast<float>(value.floating())
                           : static_cast<float>(value.integer())};
  }
  if (is_float && !(std::abs(value.floating()) < 0x1p62)) return std::nullopt;
  const int64_t whole = is_float ? static_cast<int64_t>(value.floating()) : value.integer();
  const int unused_bits = 64 - 8 * element_bytes(dtype);
  const int64_t wrapped =
      dtype == DType::uint8
          ? whole & 0xff
          : static_cast<int64_t>(static_cast<uint64_t>(whole) << unused_bits) >> unused_bits;
  return is_float && wrapped != whole ? std::nullopt : std::optional<Argument>(wrapped);
}

std::optional<Elements> gathered(const Elements& storage, std::span<const int64_t> sizes,
                                 std::span<const int64_t> strides, int64_t offset) {
  Elements elements;
  for (size_t i = 0; i < element_count(sizes); ++i) {
    auto position = static_cast<size_t>(offset);
    for (size_t d = sizes.size(), rest = i; d-- > 0; rest /= sizes[d]) {
      position += rest % sizes[d] * std::min<size_t>(strides[d], storage.size());
    }
    if (position >= storage.size()) return std::nullopt;
    elements.push_back(storage[position]);
  }
  return elements;
}

ConstantRule find_constant_rule(const Operator& op) {
  static const auto* const table = new std::map(evaluators_by_name());
  constexpr std::string_view prefix = "aten.";
  if (!op.name().starts_with(prefix)) return nullptr;
  const auto found = table->find(op.name().substr(prefix.size()));
  return found == table->end() ? nullptr : found->second;
}

}  // namespace refold::detail
