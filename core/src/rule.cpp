// What a running rule can do: make tensors, record writes, give results and refuse arguments.
#include "refold/core/rule.h"

#include <algorithm>
#include <string>

#include "call.h"
#include "devices.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "refold/core/context.h"
#include "refold/core/shape_env.h"
#include "refold/logging/error.h"
#include "refold/logging/printable.h"

namespace refold {
namespace {

using detail::Shown;

std::string shown_size(Size size, const ShapeEnv& shapes) {
  return size.is_symbolic() ? shapes.to_string(size.expr()) : std::to_string(size.integer());
}

template <class T>
std::string shown_list(const Shown& list, const ShapeEnv& shapes) {
  std::string text = "[";
  for (int64_t i = 0; i < list.size.integer(); ++i) {
    if (i > 0) text += ", ";
    text += shown_size(static_cast<const T*>(list.data)[i], shapes);
  }
  return text + ']';
}

std::string shown_value(const Shown& value, const ShapeEnv& shapes) {
  switch (value.kind) {
    case Shown::Kind::size: return shown_size(value.size, shapes);
    case Shown::Kind::floating: return to_string(*static_cast<const double*>(value.data), shapes);
    case Shown::Kind::text:
      return printable(
          {static_cast<const char*>(value.data), static_cast<size_t>(value.size.integer())});
    case Shown::Kind::dtype: return std::string(to_string(*static_cast<const DType*>(value.data)));
    case Shown::Kind::device: return to_string(*static_cast<const Device*>(value.data));
    case Shown::Kind::sizes: return shown_list<Size>(value, shapes);
    case Shown::Kind::dims: return shown_list<int64_t>(value, shapes);
    case Shown::Kind::argument: break;
  }
  return to_string(*static_cast<const Argument*>(value.data), shapes);
}

std::string filled_message(std::string_view message, List<Shown> values, const ShapeEnv& shapes) {
  std::string text;
  for (const Shown& value : values) {
    const size_t gap = message.find("{}");
    if (gap == std::string_view::npos) break;
    text.append(message.substr(0, gap)).append(shown_value(value, shapes));
    message.remove_prefix(gap + 2);
  }
  return text.append(message);
}

void require_rank_within_limit(int64_t rank) {
  if (std::cmp_greater(rank, Context::max_rank)) {
    throw LimitError("a tensor of rank " + std::to_string(rank) + " is past the limit of " +
                     std::to_string(Context::max_rank));
  }
}

// A new tensor that still lacks its strides.
void start_tensor(RuleContext& rule, Tensor& tensor, List<Size> sizes, DType dtype) {
  require_rank_within_limit(sizes.size());
  for (const Size size : sizes) rule.require(size >= 0, "the shape {} has a negative size", sizes);
  const detail::Call& call = rule.call();
  tensor.dtype = dtype;
  tensor.device = call.device;
  tensor.requires_grad = call.records_grad && ops::is_inexact(dtype);
  tensor.inference = call.environment.settings.inference_mode;
  tensor.storage = call.environment.storages.fresh();
  tensor.sizes.append(sizes);
}

FakeTensor interned(const Tensor& tensor, detail::Call& call) {
  const auto stored = [&](const Sizes& values) {
    auto* items = call.arena.allocate<SymInt>(static_cast<size_t>(values.size()));
    size_t count = 0;
    for (const Size value : values) std::construct_at(items + count++, value.sym_int());
    return std::span<const SymInt>(items, count);
  };
  const TensorMeta meta{.dtype = tensor.dtype,
                        .device = tensor.device,
                        .layout = tensor.layout,
                        .requires_grad = tensor.requires_grad && ops::is_inexact(tensor.dtype),
                        .conjugate = tensor.conjugate,
                        .negative = tensor.negative,
                        .inference = tensor.inference,
                        .sizes = stored(tensor.sizes),
                        .strides = stored(tensor.strides),
                        .offset = tensor.offset.sym_int()};
  ShapeEnv& shapes = call.environment.shapes;
  const MetaId id = shapes.context().intern(meta);
  // A guard may have replaced a symbol while the rule ran.
  const bool is_stale = is_symbolic(id) && shapes.epoch() != call.epoch;
  return {is_stale ? shapes.canonical(id) : id, tensor.storage};
}

// These kernels do not refuse an expanded tensor, as others do.
bool writes_despite_overlap(const Operator& op) {
  constexpr std::string_view prefixes[] = {"aten._index_put_impl_",
                                           "aten.addmv_",
                                           "aten.baddbmm_",
                                           "aten.embedding_renorm_",
                                           "aten.index_fill_",
                                           "aten.index_put_",
                                           "aten.masked_fill_",
                                           "aten.threshold_",
                                           "aten.tril_",
                                           "aten.triu_"};
  return std::ranges::any_of(
      prefixes, [&](std::string_view prefix) { return op.name().starts_with(prefix); });
}

// The first argument after `result` has been stored in it.
Tensor stored_in_place(RuleContext& rule, const Tensor& result) {
  const Tensor& self = rule.tensors()[0];
  if (result.storage == self.storage) return self;
  const char* const misfit = "the result {} does not fit the tensor {} that it is written to";
  rule.require(result.rank() == self.rank(), misfit, result, self);
  for (int64_t d = 0; d < self.rank(); ++d) {
    rule.require_equal(result.sizes[d], self.sizes[d], misfit, result, self);
  }
  rule.require(ops::can_cast(result.dtype, self.dtype), misfit, result.dtype, self.dtype);
  rule.require(detail::same_device(result.device, self.device), misfit, result.device, self.device);
  rule.require(!ops::has_internal_overlap(self) || writes_despite_overlap(rule.call().op),
               "cannot write to {} with strides {}: its elements share memory", self, self.strides);
  return rule.write(self);
}

}  // namespace

Size Tensor::numel() const { return ops::product(sizes); }

ShapeEnv& RuleContext::shapes() const { return call_.environment.shapes; }
const Settings& RuleContext::settings() const { return call_.environment.settings; }
Device RuleContext::device() const { return call_.device; }
std::span<const Argument> RuleContext::arguments() const { return call_.arguments; }

List<Tensor> RuleContext::tensors() const {
  return {call_.tensors.data, static_cast<int64_t>(call_.tensors.count)};
}

Tensor RuleContext::contiguous(List<Size> sizes, DType dtype) {
  Tensor tensor;
  start_tensor(*this, tensor, sizes, dtype);
  tensor.strides = ops::contiguous_strides(sizes);
  return tensor;
}

Tensor RuleContext::strided(List<Size> sizes, List<Size> strides, DType dtype) {
  require(sizes.size() == strides.size(), "the shape {} and the strides {} differ in length", sizes,
          strides);
  Tensor tensor;
  start_tensor(*this, tensor, sizes, dtype);
  tensor.strides.append(strides);
  return tensor;
}

Tensor RuleContext::like(const Tensor& tensor, DType dtype) {
  if (ops::is_known_dense(tensor)) return strided(tensor.sizes, tensor.strides, dtype);
  const Dims order = ops::iteration_order(tensor.sizes, {&tensor});
  return strided(tensor.sizes, ops::strides_in_order(tensor.sizes, order), dtype);
}

Tensor RuleContext::write(const Tensor& tensor) {
  require(!tensor.is_number, "cannot write to a number");
  require(!tensor.inference || settings().inference_mode,
          "cannot write to an inference tensor outside inference mode");
  std::vector<StorageId>& written = call_.outcome.written;
  if (std::ranges::find(written, tensor.storage) == written.end()) {
    written.push_back(tensor.storage);
  }
  Tensor after = tensor;
  after.requires_grad = tensor.requires_grad || call_.records_grad;
  return after;
}

void RuleContext::set_effects(Effects effects) { call_.outcome.effects = effects; }

void RuleContext::emit(const Tensor& result) {
  std::vector<Argument>& results = call_.outcome.results;
  if (result.is_absent()) {
    results.emplace_back();
  } else if (call_.op.rule->form == detail::Form::in_place) {
    results.emplace_back(interned(stored_in_place(*this, result), call_));
  } else if (call_.op.rule->form == detail::Form::copy) {
    results.emplace_back(interned(contiguous(result.sizes, result.dtype), call_));
  } else {
    results.emplace_back(interned(result, call_));
  }
}

void RuleContext::emit(List<Tensor> results) {
  for (const Tensor& result : results) emit(result);
}

void RuleContext::emit(Size result) {
  emit(result.is_symbolic() ? Argument(result.sym_int()) : Argument(result.integer()));
}

void RuleContext::emit(Condition result) {
  emit(result.is_symbolic() ? Argument(SymBool{result.expr()}) : Argument(result.boolean()));
}

void RuleContext::emit(const Argument& result) { call_.outcome.results.push_back(result); }

void RuleContext::require_rank(const Tensor& tensor, int64_t rank) const {
  require(tensor.rank() == rank, "expected a tensor of rank {}, but got {}", rank, tensor);
}

void RuleContext::require_rank(const Tensor& tensor, int64_t least, int64_t most) const {
  if (tensor.rank() >= least && tensor.rank() <= most) return;
  if (std::cmp_greater_equal(most, Context::max_rank)) {
    fail("expected a tensor of rank {} or more, but got {}", least, tensor);
  }
  fail("expected a tensor of rank {} to {}, but got {}", least, most, tensor);
}

void RuleContext::require_shape(const Tensor& tensor, List<Size> sizes) const {
  const char* const message = "expected the shape {}, but got {}";
  require(tensor.rank() == sizes.size(), message, sizes, tensor);
  for (int64_t d = 0; d < sizes.size(); ++d) {
    require_equal(tensor.sizes[d], sizes[d], message, sizes, tensor);
  }
}

DType RuleContext::same_dtype(const Tensor& a, const Tensor& b) const {
  require(a.dtype == b.dtype, "dtypes differ: {} and {}", a.dtype, b.dtype);
  return a.dtype;
}

int64_t RuleContext::wrap_dim(int64_t dim, int64_t rank) const {
  const int64_t count = std::max<int64_t>(rank, 1);
  require(dim >= -count && dim < count, "dimension {} is out of range: expected {} to {}", dim,
          -count, count - 1);
  return dim < 0 ? dim + count : dim;
}

void RuleContext::raise_invalid(const char* message, ShownList values) const {
  throw ShapeError(filled_message(message, values, shapes()));
}

void RuleContext::raise_unsupported(const char* message, ShownList values) const {
  throw NoRuleError(filled_message(message, values, shapes()));
}

}  // namespace refold
