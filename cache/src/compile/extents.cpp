// Lists an input's extents, and finds the strides that follow from its sizes.
#include "compile/extents.h"

#include <fmt/format.h>

#include <algorithm>

#include "refold/logging/error.h"
#include "refold/logging/printable.h"

namespace refold::detail {
namespace {

// Dimensions are ordered from the innermost out: by stride, and the later one first in a tie. A
// stride may follow only from a dimension before it in that order, and takes the nearest.
std::optional<size_t> dimension_spanned_by(const TensorMeta& meta, size_t outer) {
  const auto position = [&](size_t dim) { return std::pair(meta.strides[dim].integer(), ~dim); };
  std::optional<size_t> nearest;
  for (size_t dim = 0; dim < meta.strides.size(); ++dim) {
    int64_t span = 0;
    if (position(dim) >= position(outer) ||
        __builtin_mul_overflow(meta.strides[dim].integer(), meta.sizes[dim].integer(), &span) ||
        span != meta.strides[outer].integer()) {
      continue;
    }
    if (!nearest || position(dim) > position(*nearest)) nearest = dim;
  }
  return nearest;
}

std::string_view fault_in_input(const CallInput& input) {
  if (input.kind == CallInput::Kind::size) {
    return input.value.kind() == ArgumentKind::integer ? "" : "a size must be a plain integer";
  }
  if (input.kind == CallInput::Kind::constant) {
    bool plain = true;
    for_each_leaf({&input.value, 1}, [&](const Argument& leaf) {
      plain &=
          !leaf.is_tensor() && !leaf.is_symbolic_scalar() && leaf.kind() != ArgumentKind::subgraph;
    });
    return plain ? "" : "a constant must hold no tensor, symbol or subgraph";
  }
  const TensorMeta& meta = input.meta;
  if (meta.strides.size() != meta.sizes.size() &&
      (meta.layout == Layout::strided || !meta.strides.empty())) {
    return "a tensor must have one stride for each size";
  }
  const auto unreal = [](SymInt value) { return value.is_symbolic() || value.integer() < 0; };
  if (std::ranges::any_of(meta.sizes, unreal) || std::ranges::any_of(meta.strides, unreal) ||
      unreal(meta.offset)) {
    return "sizes, strides and the offset must be plain integers that are not negative";
  }
  return "";
}

}  // namespace

std::string input_label(std::string_view name, size_t index) {
  return name.empty() ? fmt::format("input{}", index) : printable(name);
}

std::vector<Extent> extents_of(const CallInput& input, size_t index) {
  if (input.kind == CallInput::Kind::constant) return {};
  const std::string label = input_label(input.name, index);
  if (input.kind == CallInput::Kind::size) return {{"value", label, input.value.integer()}};

  std::vector<Extent> extents;
  const auto add = [&](const std::string& field, SymInt value) -> Extent& {
    return extents.emplace_back(Extent{field, label + '.' + field, value.integer()});
  };
  const TensorMeta& meta = input.meta;
  for (size_t dim = 0; dim < meta.sizes.size(); ++dim) {
    add(fmt::format("size({})", dim), meta.sizes[dim]);
  }
  for (size_t dim = 0; dim < meta.strides.size(); ++dim) {
    add(fmt::format("stride({})", dim), meta.strides[dim]).spans_dimension =
        dimension_spanned_by(meta, dim);
  }
  add("storage_offset()", meta.offset).least_symbolic = 0;
  return extents;
}

void require_real_inputs(const CallInputs& call) {
  for (size_t index = 0; index < call.inputs.size(); ++index) {
    const CallInput& input = call.inputs[index];
    if (const std::string_view fault = fault_in_input(input); !fault.empty()) {
      throw UsageError(fmt::format("input {}: {}", input_label(input.name, index), fault));
    }
  }
}

}  // namespace refold::detail
