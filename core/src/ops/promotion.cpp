// PyTorch's type promotion.
#include "ops/promotion.h"

#include <algorithm>
#include <array>
#include <optional>

#include "call.h"

namespace refold::ops {
namespace {

bool is_wide_unsigned(DType dtype) { return dtype >= DType::uint16 && dtype <= DType::uint64; }

bool promotes_only_with_itself(DType dtype) {
  return (dtype >= DType::float8_e4m3fn && dtype <= DType::float8_e8m0fnu) ||
         dtype > DType::complex128;
}

// The dtype of `higher` stands unless `lower`, which counts less, is of a later category.
std::optional<DType> combine_ranks(RuleContext& rule, std::optional<DType> higher,
                                   std::optional<DType> lower) {
  if (!higher || !lower) return higher ? higher : lower;
  if (category(*lower) <= category(*higher)) return higher;
  if (is_complex(*lower)) return is_floating(*higher) ? to_complex(rule, *higher) : *lower;
  return promote_types(rule, *higher, *lower);
}

}  // namespace

DType to_real(DType dtype) {
  switch (dtype) {
    case DType::complex32: return DType::float16;
    case DType::complex64: return DType::float32;
    case DType::complex128: return DType::float64;
    default: return dtype;
  }
}

DType to_complex(RuleContext& rule, DType dtype) {
  switch (to_real(dtype)) {
    case DType::float16: return DType::complex32;
    case DType::bfloat16:
    case DType::float32: return DType::complex64;
    case DType::float64: return DType::complex128;
    default: rule.fail("no complex dtype has parts of {}", dtype);
  }
}

DType to_inexact(RuleContext& rule, DType dtype) {
  return is_inexact(dtype) ? dtype : rule.settings().default_dtype;
}

DType promote_types(RuleContext& rule, DType a, DType b) {
  if (a == b) return a;
  const bool unsigned_misfit =
      (is_wide_unsigned(a) && !is_floating(b)) || (is_wide_unsigned(b) && !is_floating(a));
  rule.require(!promotes_only_with_itself(a) && !promotes_only_with_itself(b) && !unsigned_misfit,
               "{} and {} have no common dtype", a, b);
  // What is left is declared in the order of promotion, but for the two pairs below.
  const DType low = std::min(a, b);
  const DType high = std::max(a, b);
  if (low == DType::uint8 && high == DType::int8) return DType::int16;
  if (low == DType::float16 && high == DType::bfloat16) return DType::float32;
  if (is_complex(high) && is_floating(low)) {
    return to_complex(rule, promote_types(rule, low, to_real(high)));
  }
  return high;
}

DType result_type(RuleContext& rule, List<const Tensor*> operands) {
  // Tensors with dimensions, tensors without, and numbers.
  std::array<std::optional<DType>, 3> ranks;
  for (const Tensor* operand : operands) {
    if (operand == nullptr) continue;
    DType dtype = operand->dtype;
    if (operand->is_number && is_inexact(dtype)) {
      const DType floating = rule.settings().default_dtype;
      dtype = is_complex(dtype) ? to_complex(rule, floating) : floating;
    }
    std::optional<DType>& rank = ranks[operand->rank() > 0 ? 0 : operand->is_number ? 2 : 1];
    rank = rank ? promote_types(rule, *rank, dtype) : dtype;
  }
  const auto result = combine_ranks(rule, ranks[0], combine_ranks(rule, ranks[1], ranks[2]));
  rule.require(result.has_value(), "expected at least one tensor");
  return *result;
}

Tensor number(RuleContext& rule, const Scalar& value) {
  Tensor tensor;
  tensor.is_number = true;
  tensor.storage = rule.call().environment.storages.fresh();
  switch (value.kind()) {
    case ArgumentKind::boolean:
    case ArgumentKind::sym_bool: tensor.dtype = DType::boolean; break;
    case ArgumentKind::integer:
    case ArgumentKind::sym_int: tensor.dtype = DType::int64; break;
    case ArgumentKind::floating:
    case ArgumentKind::sym_float: tensor.dtype = DType::float64; break;
    case ArgumentKind::complex: tensor.dtype = DType::complex128; break;
    default: rule.fail("expected a number, but got {}", value);
  }
  return tensor;
}

void require_floating(RuleContext& rule, const Tensor& tensor) {
  rule.require(is_floating(tensor.dtype), "expected a floating-point dtype, but got {}",
               tensor.dtype);
}

void require_inexact(RuleContext& rule, const Tensor& tensor) {
  rule.require(is_inexact(tensor.dtype), "expected a floating-point or complex dtype, but got {}",
               tensor.dtype);
}

void require_real(RuleContext& rule, const Tensor& tensor) {
  rule.require(!is_complex(tensor.dtype), "expected a real dtype, but got {}", tensor.dtype);
}

void require_dtype(RuleContext& rule, const Tensor& tensor, DType dtype) {
  rule.require(tensor.dtype == dtype, "expected the dtype {}, but got {}", dtype, tensor.dtype);
}

}  // namespace refold::ops
