// Questions about dtypes, and type promotion.
#pragma once

#include "refold/core/rule.h"

namespace refold::ops {

inline bool is_floating(DType dtype) { return category(dtype) == DTypeCategory::floating; }
inline bool is_complex(DType dtype) { return category(dtype) == DTypeCategory::complex; }
/// Floating-point or complex.
inline bool is_inexact(DType dtype) { return category(dtype) >= DTypeCategory::floating; }
/// An integer type; `bool` is not one.
inline bool is_integer(DType dtype) { return category(dtype) == DTypeCategory::integer; }
inline bool is_half_precision(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16;
}
/// Whether a result may be written to a tensor of dtype `to`.
inline bool can_cast(DType from, DType to) { return category(from) <= category(to); }

/// The dtype of the parts of a complex dtype; any other dtype is returned as it is.
DType to_real(DType dtype);
/// The complex dtype with parts of this dtype. Fails if there is none.
DType to_complex(RuleContext& rule, DType dtype);
/// The default dtype for an integer or boolean one; any other is returned as it is.
DType to_inexact(RuleContext& rule, DType dtype);

DType promote_types(RuleContext& rule, DType a, DType b);
/// As `torch.result_type`: within a category, tensors with dimensions outrank those without, and
/// those outrank numbers. Null operands are skipped.
DType result_type(RuleContext& rule, List<const Tensor*> operands);
/// A scalar as the tensor that PyTorch wraps it in.
Tensor number(RuleContext& rule, const Scalar& value);

void require_floating(RuleContext& rule, const Tensor& tensor);
void require_inexact(RuleContext& rule, const Tensor& tensor);
void require_real(RuleContext& rule, const Tensor& tensor);
void require_dtype(RuleContext& rule, const Tensor& tensor, DType dtype);

}  // namespace refold::ops
