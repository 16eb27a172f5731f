// Operators whose sizes or scalar results depend on data. Each call makes symbols of its own.
#include "ops/data_dependent.h"

#include "call.h"
#include "ops/broadcast.h"
#include "ops/family.h"
#include "ops/options.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "ops/views.h"
#include "refold/core/constant_store.h"
#include "refold/core/shape_env.h"

namespace refold::ops {
namespace {

void require_data_dependence_allowed(RuleContext& rule) {
  rule.require(rule.settings().allow_data_dependent_sizes,
               "the result depends on data, and allow_data_dependent_sizes is off");
}

Argument item(RuleContext& rule, const Tensor& self) {
  rule.require_equal(self.numel(), 1, "expected one element, but got {}", self);
  detail::Call& call = rule.call();
  if (rule.settings().evaluate_constants && detail::began_as_constant(self.storage) &&
      !self.offset.is_symbolic()) {
    call.outcome.used_constants = true;
    const auto known_value = call.environment.constants.element(
        self.storage, self.negative ? std::nullopt : std::optional(self.dtype),
        self.offset.integer());
    if (known_value) return rule.shapes().canonical(*known_value);
  }
  if (is_complex(self.dtype)) rule.unsupported("a complex number cannot be symbolic");
  require_data_dependence_allowed(rule);
  if (self.dtype == DType::boolean) return rule.shapes().create_data_dependent_bool();
  if (is_floating(self.dtype)) return rule.shapes().create_data_dependent_float();
  return rule.shapes().create_data_dependent(INT64_MIN, INT64_MAX).sym_int();
}

Argument truth_from_data(RuleContext& rule) {
  require_data_dependence_allowed(rule);
  return rule.shapes().create_data_dependent_bool();
}

// The kernels fill one column after another, and PyTorch's tracing records that layout.
Tensor nonzero(RuleContext& rule, const Tensor& self) {
  const Size count = size_from_data(rule, self.numel());
  return rule.strided({count, self.rank()}, {1, count}, DType::int64);
}

Tensors nonzero_as_tuple(RuleContext& rule, const Tensor& self) {
  const Tensor positions = nonzero(rule, self.rank() == 0 ? unsqueeze(rule, self, 0) : self);
  Tensors columns;
  for (int64_t d = 0; d < positions.size(1).integer(); ++d) {
    columns.push_back(select(rule, positions, 1, d));
  }
  return columns;
}

Tensor nonzero_static(RuleContext& rule, const Tensor& self, Size size) {
  return rule.contiguous({size, self.rank()}, DType::int64);
}

Tensor masked_select(RuleContext& rule, const Tensor& self, const Tensor& mask) {
  require_dtype(rule, mask, DType::boolean);
  const Size most = product(broadcast(rule, self.sizes, mask.sizes));
  return rule.contiguous({size_from_data(rule, most)}, self.dtype);
}

TensorTriple unique(RuleContext& rule, const Tensor& self, std::optional<int64_t> dim,
                    bool has_inverse, bool has_counts) {
  const Size most = dim ? self.size(rule.wrap_dim(*dim, self.rank())) : self.numel();
  const Size count = size_from_data(rule, most);
  const Tensor values = rule.contiguous({count}, self.dtype);
  // Along a dimension, and when it counts, the CPU kernel computes what was not asked for too.
  const bool on_cpu = rule.device().kind == DeviceKind::cpu;
  has_counts = has_counts || (on_cpu && dim);
  has_inverse = has_inverse || (on_cpu && dim);
  TensorTriple results{values,
                       rule.contiguous(!has_inverse ? Sizes{0}
                                       : dim        ? Sizes{most}
                                                    : self.sizes,
                                       DType::int64),
                       rule.contiguous({has_counts ? count : 0}, DType::int64)};
  if (dim) {
    Sizes sizes = self.sizes;
    const int64_t along = rule.wrap_dim(*dim, self.rank());
    // The distinct slices are stacked, and that dimension is then moved back.
    sizes.erase(along);
    sizes.insert(0, count);
    results[0] = movedim(rule, rule.contiguous(sizes, self.dtype), {0}, {along});
  }
  return results;
}

Tensor repeat_positions(RuleContext& rule, const Tensor& repeats, std::optional<Size> total) {
  rule.require_rank(repeats, 1);
  rule.require(repeats.dtype == DType::int64 || repeats.dtype == DType::int32,
               "repeats must be int64 or int32, but got {}", repeats.dtype);
  if (known(repeats.size(0) == 0)) return rule.contiguous({0}, repeats.dtype);
  return rule.contiguous({total ? *total : size_from_data(rule, std::nullopt)}, repeats.dtype);
}

Tensor repeat_by_tensor(RuleContext& rule, const Tensor& self, const Tensor& repeats,
                        std::optional<int64_t> dim, std::optional<Size> total) {
  rule.require_rank(repeats, 0, 1);
  Sizes sizes = dim ? self.sizes : Sizes{self.numel()};
  Size& size = sizes[rule.wrap_dim(dim.value_or(0), sizes.size())];
  if (!is_one(repeats.numel())) {
    rule.require_equal(repeats.size(0), size, "repeats {} do not match {}", repeats, self);
  }
  size = repeat_positions(rule, rule.contiguous({size}, repeats.dtype), total).size(0);
  Tensor result = rule.contiguous(sizes, self.dtype);
  result.conjugate = self.conjugate;
  result.negative = self.negative;
  return result;
}

Tensor bincount(RuleContext& rule, const Tensor& self, const Tensor* weights, Size least) {
  rule.require_rank(self, 1);
  rule.require(is_integer(self.dtype), "expected integers, but got {}", self.dtype);
  require_at_least(rule, "minlength", 0);
  DType dtype = DType::int64;
  if (weights != nullptr) {
    rule.require_shape(*weights, self.sizes);
    dtype = weights->dtype == DType::float32 ? DType::float32 : DType::float64;
  }
  const Size bins = size_from_data(rule, std::nullopt);
  rule.require(bins >= least, "there are fewer than {} bins", least);
  return rule.contiguous({bins}, dtype);
}

}  // namespace

Size size_from_data(RuleContext& rule, std::optional<Size> most) {
  if (most && most->is(0)) return 0;
  require_data_dependence_allowed(rule);
  return rule.shapes().create_data_dependent(0, most ? rule.shapes().range(*most).max : INT64_MAX);
}

void add_data_dependent(Registry& registry) {
  registry.add({"item", "_local_scalar_dense"}, "(Tensor self) -> Scalar", item);
  registry.add("is_nonzero(Tensor self) -> bool", [](RuleContext& rule, const Tensor& self) {
    rule.require_equal(self.numel(), 1, "expected one element, but got {}", self);
    return truth_from_data(rule);
  });
  registry.add("equal(Tensor self, Tensor other) -> bool", truth_from_data);
  registry.add({"nonzero", "argwhere"}, "(Tensor self) -> Tensor", nonzero);
  registry.add("nonzero_numpy(Tensor self) -> Tensor[]", nonzero_as_tuple);
  registry.add("where(Tensor condition) -> Tensor[]", nonzero_as_tuple);
  registry.add("nonzero_static(Tensor self, *, SymInt size, int fill_value=-1) -> Tensor",
               nonzero_static);
  registry.add("masked_select(Tensor self, Tensor mask) -> Tensor", masked_select);
  registry.add(
      "_unique(Tensor self, bool sorted=True, bool return_inverse=False) -> (Tensor, Tensor)",
      [](RuleContext& rule, const Tensor& self, Unused, bool inverse) {
        const TensorTriple all = unique(rule, self, std::nullopt, inverse, false);
        return TensorPair{all[0], all[1]};
      });
  registry.add(
      "_unique2(Tensor self, bool sorted=True, bool return_inverse=False, bool "
      "return_counts=False) -> (Tensor, Tensor, Tensor)",
      [](RuleContext& rule, const Tensor& self, Unused, bool inverse, bool counts) {
        return unique(rule, self, std::nullopt, inverse, counts);
      });
  registry.add(
      "unique_dim(Tensor self, int dim, bool sorted=True, bool return_inverse=False, bool "
      "return_counts=False) -> (Tensor, Tensor, Tensor)",
      [](RuleContext& rule, const Tensor& self, int64_t dim, Unused, bool inverse, bool counts) {
        return unique(rule, self, dim, inverse, counts);
      });
  registry.add(
      "unique_consecutive(Tensor self, bool return_inverse=False, bool return_counts=False, int? "
      "dim=None) -> (Tensor, Tensor, Tensor)",
      [](RuleContext& rule, const Tensor& self, bool inverse, bool counts,
         std::optional<int64_t> dim) {
        if (dim && self.rank() == 1 && *dim == 0) dim.reset();
        return unique(rule, self, dim, inverse, counts);
      });
  registry.add("repeat_interleave.Tensor(Tensor repeats, *, SymInt? output_size=None) -> Tensor",
               repeat_positions);
  registry.add(
      "repeat_interleave.self_Tensor(Tensor self, Tensor repeats, int? dim=None, *, SymInt? "
      "output_size=None) -> Tensor",
      repeat_by_tensor);
  registry.add("bincount(Tensor self, Tensor? weights=None, SymInt minlength=0) -> Tensor",
               bincount);
}

}  // namespace refold::ops
