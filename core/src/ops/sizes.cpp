// Reading a tensor's sizes, Python's arithmetic on them, and asserts.
#include <algorithm>

#include "devices.h"
#include "ops/family.h"
#include "ops/strides.h"
#include "symbolic/scalar.h"

namespace refold::ops {
namespace {

using detail::Scalars;

template <Scalars::Binary operation>
Argument on_scalars(RuleContext& rule, const Scalar& a, const Scalar& b) {
  return (Scalars(rule.shapes()).*operation)(a, b);
}

template <Scalars::Unary operation>
Argument on_scalar(RuleContext& rule, const Scalar& a) {
  return (Scalars(rule.shapes()).*operation)(a);
}

Argument sum_of_scalars(RuleContext& rule) {
  Argument total = 0;
  for_each_leaf(rule.arguments(),
                [&](const Argument& term) { total = Scalars(rule.shapes()).add(total, term); });
  return total;
}

// An assert that is proved, or guarded on the inputs, leaves nothing to do when the program runs.
void assert_condition(RuleContext& rule, Condition condition, std::string_view message) {
  if (!condition.is_symbolic() || !rule.shapes().depends_on_data(condition.expr())) {
    rule.set_effects(Effects::none);
  }
  rule.require(condition, "the assert fails: {}", message);
}

void assert_scalar(RuleContext& rule, const Scalar& condition, std::string_view message) {
  assert_condition(rule, Scalars(rule.shapes()).truth(condition), message);
}

void constrain_range(RuleContext& rule, const Scalar& value, std::optional<Size> least,
                     std::optional<Size> most) {
  const Size size = Scalars(rule.shapes()).size(value);
  if (least) rule.require(size >= *least, "{} is below {}", size, *least);
  if (most) rule.require(size <= *most, "{} is above {}", size, *most);
}

void assert_metadata(RuleContext& rule, const Tensor& tensor, std::optional<List<Size>> sizes,
                     std::optional<List<Size>> strides, std::optional<DType> dtype,
                     std::optional<Device> device, std::optional<Layout> layout) {
  if (sizes) rule.require_shape(tensor, *sizes);
  if (strides) {
    const char* const message = "expected the strides {}, but got {}";
    rule.require(strides->size() == tensor.rank(), message, *strides, tensor.strides);
    for (int64_t d = 0; d < tensor.rank(); ++d) {
      if (is_one(tensor.size(d))) continue;
      rule.require_equal((*strides)[d], tensor.stride(d), message, *strides, tensor.strides);
    }
  }
  const char* const message = "expected {}, but got {}";
  if (dtype) rule.require(*dtype == tensor.dtype, message, *dtype, tensor.dtype);
  if (device) rule.require(device->kind == tensor.device.kind, message, *device, tensor.device);
  if (layout) {
    rule.require(*layout == tensor.layout, message, to_string(*layout), to_string(tensor.layout));
  }
}

void add_size_readers(Registry& registry) {
  registry.add(
      {"sym_size.int", "size.int"}, "(Tensor self, int dim) -> SymInt",
      [](RuleContext& rule, const Tensor& self, int64_t dim) {
        return self.size(rule.wrap_dim(dim, self.rank()));
      },
      Traits::any_layout);
  registry.add({"sym_stride.int", "stride.int"}, "(Tensor self, int dim) -> SymInt",
               [](RuleContext& rule, const Tensor& self, int64_t dim) {
                 return self.stride(rule.wrap_dim(dim, self.rank()));
               });
  registry.add(
      {"sym_numel", "numel"}, "(Tensor self) -> SymInt",
      [](RuleContext&, const Tensor& self) { return self.numel(); }, Traits::any_layout);
  registry.add("sym_storage_offset(Tensor self) -> SymInt",
               [](RuleContext&, const Tensor& self) { return self.offset; });
  registry.add(
      "sym_is_contiguous(Tensor self, MemoryFormat memory_format=contiguous_format) -> SymBool",
      [](RuleContext&, const Tensor& self, MemoryFormat format) {
        return Condition(is_contiguous(self, format));
      });
}

void add_scalar_arithmetic(Registry& registry) {
  const std::pair<const char*, Rule> binary[] = {
      {"_operator::add", on_scalars<&Scalars::add>},
      {"_operator::sub", on_scalars<&Scalars::subtract>},
      {"_operator::mul", on_scalars<&Scalars::multiply>},
      {"_operator::truediv", on_scalars<&Scalars::divide>},
      {"_operator::floordiv", on_scalars<&Scalars::floor_divide>},
      {"_operator::mod", on_scalars<&Scalars::modulo>},
      {"_operator::pow", on_scalars<&Scalars::power>},
      {"_operator::and_", on_scalars<&Scalars::bit_and>},
      {"_operator::or_", on_scalars<&Scalars::bit_or>},
      {"_operator::xor", on_scalars<&Scalars::bit_xor>},
      {"_operator::lshift", on_scalars<&Scalars::shift_left>},
      {"_operator::rshift", on_scalars<&Scalars::shift_right>},
      {"_operator::eq", on_scalars<&Scalars::equal>},
      {"_operator::ne", on_scalars<&Scalars::not_equal>},
      {"_operator::lt", on_scalars<&Scalars::less>},
      {"_operator::le", on_scalars<&Scalars::at_most>},
      {"_operator::gt", on_scalars<&Scalars::greater>},
      {"_operator::ge", on_scalars<&Scalars::at_least>},
      {"torch::sym_min", on_scalars<&Scalars::minimum>},
      {"torch::sym_max", on_scalars<&Scalars::maximum>}};
  for (const auto& [name, rule] : binary) {
    registry.add({name}, "(Scalar a, Scalar b) -> Scalar", rule);
  }
  const std::pair<const char*, Rule> unary[] = {
      {"_operator::neg", on_scalar<&Scalars::negate>},
      {"_operator::pos", [](RuleContext&, const Scalar& a) { return a; }},
      {"_operator::abs", on_scalar<&Scalars::absolute>},
      {"_operator::not_", on_scalar<&Scalars::invert>},
      {"torch::sym_not", on_scalar<&Scalars::invert>},
      {"torch::sym_float", on_scalar<&Scalars::to_float>},
      {"torch::sym_int", on_scalar<&Scalars::truncate>},
      {"torch::_sym_sqrt", on_scalar<&Scalars::square_root>},
      {"torch::sym_sqrt", on_scalar<&Scalars::square_root>},
      {"math::trunc", on_scalar<&Scalars::truncate>},
      {"math::floor", on_scalar<&Scalars::floor>},
      {"math::ceil", on_scalar<&Scalars::ceil>},
      {"builtins::round", on_scalar<&Scalars::round>}};
  for (const auto& [name, rule] : unary) registry.add({name}, "(Scalar a) -> Scalar", rule);
  registry.add("torch::sym_ite(Scalar b, Scalar t, Scalar f) -> Scalar",
               [](RuleContext& rule, const Scalar& condition, const Scalar& a, const Scalar& b) {
                 return Scalars(rule.shapes()).choose(condition, a, b);
               });
  registry.add("torch::sym_sum(Scalar[] args) -> Scalar", sum_of_scalars);
}

}  // namespace

void add_sizes(Registry& registry) {
  add_size_readers(registry);
  add_scalar_arithmetic(registry);
  registry.add("_assert_scalar(Scalar self, str assert_msg) -> ()", assert_scalar);
  registry.add("sym_constrain_range(Scalar size, *, int? min=None, int? max=None) -> ()",
               constrain_range);
  registry.add(
      "sym_constrain_range_for_size(Scalar size, *, int? min=None, int? max=None) -> ()",
      [](RuleContext& rule, const Scalar& value, std::optional<Size> least,
         std::optional<Size> most) { constrain_range(rule, value, least.value_or(0), most); });
  registry.add(
      "_assert_tensor_metadata(Tensor a, SymInt[]? size=None, SymInt[]? stride=None, ScalarType? "
      "dtype=None, *, Device? device=None, Layout? layout=None) -> ()",
      assert_metadata, Traits::any_layout);
  const Rule one_element = [](RuleContext& rule, const Tensor& self) {
    rule.require_equal(self.numel(), 1, "expected one element, but got {}", self);
  };
  registry.add("_assert_async(Tensor self) -> ()", one_element);
  registry.add("_assert_async.msg(Tensor self, str assert_msg) -> ()", one_element);
  registry.add("_print(str s) -> ()", [](RuleContext&) {});
}

}  // namespace refold::ops
