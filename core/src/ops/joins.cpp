// Concatenation and its variants.
#include <algorithm>

#include "ops/broadcast.h"
#include "ops/copies.h"
#include "ops/family.h"
#include "ops/gradients.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "ops/views.h"
#include "refold/core/context.h"

namespace refold::ops {
namespace {

// A tensor of shape [0] joins any others.
bool is_skipped(const Tensor& tensor) { return tensor.rank() == 1 && tensor.sizes[0].is(0); }

template <class Change>
Tensors each(List<Tensor> tensors, const Change& change) {
  Tensors changed;
  changed.reserve(static_cast<size_t>(tensors.size()));
  for (const Tensor& tensor : tensors) changed.push_back(change(tensor));
  return changed;
}

template <int64_t rank, int64_t dim>
Tensor stack_at_rank(RuleContext& rule, List<Tensor> tensors) {
  const Tensors raised = each(tensors, [&](Tensor tensor) {
    while (tensor.rank() < rank) tensor = unsqueeze(rule, tensor, tensor.rank() == 2 ? 2 : 0);
    return tensor;
  });
  return cat(rule, raised, !raised.empty() && raised[0].rank() == 1 ? 0 : dim);
}

Tensor column_stack(RuleContext& rule, List<Tensor> tensors) {
  return cat(rule,
             each(tensors,
                  [&](const Tensor& tensor) {
                    return tensor.rank() <= 1 ? reshape(rule, tensor, {tensor.numel(), 1}) : tensor;
                  }),
             1);
}

DType joined_dtype(RuleContext& rule, List<Tensor> tensors) {
  rule.require(!tensors.empty(), "expected at least one tensor");
  DType dtype = tensors[0].dtype;
  for (const Tensor& tensor : tensors) dtype = promote_types(rule, dtype, tensor.dtype);
  return dtype;
}

Tensor block_diag(RuleContext& rule, List<Tensor> tensors) {
  if (tensors.empty()) return rule.contiguous({1, 0}, rule.settings().default_dtype);
  Size rows = 0;
  Size columns = 0;
  for (const Tensor& block : tensors) {
    rule.require_rank(block, 0, 2);
    rows += block.rank() == 2 ? block.size(0) : 1;
    columns += block.rank() > 0 ? block.size(-1) : 1;
  }
  return rule.contiguous({rows, columns}, joined_dtype(rule, tensors));
}

Tensor cartesian_prod(RuleContext& rule, List<Tensor> tensors) {
  Size count = 1;
  for (const Tensor& tensor : tensors) {
    rule.require_rank(tensor, 1);
    rule.same_dtype(tensors[0], tensor);
    count *= tensor.size(0);
  }
  return tensors.size() == 1 ? tensors[0]
                             : rule.contiguous({count, tensors.size()}, tensors[0].dtype);
}

Tensor diff(RuleContext& rule, const Tensor& self, int64_t order, int64_t dim, const Tensor* before,
            const Tensor* after) {
  rule.require(self.rank() > 0 && order >= 0, "cannot take differences of order {} of {}", order,
               self);
  if (order == 0) return with_grad_from(rule.like(self, self.dtype), {&self});
  Tensors parts;
  for (const Tensor* part : {before, &self, after}) {
    if (part == nullptr) continue;
    rule.require_rank(*part, self.rank());
    parts.push_back(*part);
  }
  Tensor result = parts.size() == 1 ? self : cat(rule, parts, dim);
  const Size length = result.size(rule.wrap_dim(dim, self.rank()));
  // Two rounds settle the layout.
  for (const int64_t done : {int64_t{1}, order}) {
    const Tensor shorter = narrow(rule, result, dim, 0, max(length - done, 0));
    result = arithmetic(rule, shorter, shorter);
    if (order == 1) break;
  }
  return result;
}

// Each tensor is padded to whole chunks along `dim`, and the chunks of one number are joined flat.
Tensor chunk_cat(RuleContext& rule, List<Tensor> tensors, int64_t dim, Size chunks) {
  rule.require(chunks > 0, "the number of chunks must be positive, but is {}", chunks);
  rule.require(!tensors.empty(), "expected at least one tensor");
  const Tensor& first = tensors[0];
  const int64_t along = rule.wrap_dim(dim, first.rank());
  Size length = 0;
  for (const Tensor& tensor : tensors) {
    rule.require_rank(tensor, along + 1, INT64_MAX);
    if (dim < 0) rule.require_rank(tensor, first.rank());
    rule.require(tensor.numel() > 0, "the tensor {} is empty", tensor);
    rule.same_dtype(first, tensor);
    for (int64_t d = 0; d < along; ++d) {
      rule.require_equal(first.size(d), tensor.size(d), "{} and {} differ before dimension {}",
                         first, tensor, along);
    }
    length += ceil_div(tensor.size(along), chunks) * product(tensor.sizes.drop_first(along + 1));
  }
  Sizes sizes = first.sizes.first(along);
  sizes.append({chunks, length});
  return rule.contiguous(sizes, first.dtype);
}

Tensor combinations(RuleContext& rule, const Tensor& self, int64_t length, bool repeats) {
  rule.require_rank(self, 1);
  rule.require(length >= 0, "r must not be negative, but is {}", length);
  if (length == 0) return without_grad(rule.contiguous({0}, self.dtype));
  // The kernel makes a grid with one dimension for each position.
  if (std::cmp_greater(length, Context::max_rank)) rule.unsupported("r is {}", length);
  const Size choices = self.size(0) + (repeats ? length - 1 : 0);
  Size count = 1;
  for (int64_t taken = 0; taken < length; ++taken)
    count = floor_div(count * (choices - taken), taken + 1);
  return rule.contiguous({count, length}, self.dtype);
}

}  // namespace

Tensor cat(RuleContext& rule, List<Tensor> tensors, int64_t dim) {
  const DType dtype = joined_dtype(rule, tensors);
  for (const Tensor& tensor : tensors) {
    rule.require(tensor.rank() > 0, "a tensor without dimensions cannot be concatenated");
  }
  const Tensor* first = std::ranges::find_if_not(tensors, is_skipped);
  if (first == tensors.end()) return rule.contiguous({0}, dtype);
  dim = rule.wrap_dim(dim, first->rank());
  Sizes sizes = first->sizes;
  sizes[dim] = 0;
  MemoryFormat format = suggest_memory_format(tensors[0]);
  for (const Tensor& tensor : tensors) {
    if (format != MemoryFormat::contiguous_format && suggest_memory_format(tensor) != format) {
      format = MemoryFormat::contiguous_format;
    }
    if (is_skipped(tensor)) continue;
    const char* const message = "{} and {} differ outside dimension {}";
    rule.require(tensor.rank() == first->rank(), message, *first, tensor, dim);
    for (int64_t d = 0; d < tensor.rank(); ++d) {
      if (d != dim) rule.require_equal(sizes[d], tensor.sizes[d], message, *first, tensor, dim);
    }
    sizes[dim] += tensor.sizes[dim];
  }
  return in_format(rule, sizes, dtype, format);
}

// Unless the new dimension is the last, the tensors are joined first and then viewed.
Tensor stack(RuleContext& rule, List<Tensor> tensors, int64_t dim) {
  rule.require(!tensors.empty(), "expected at least one tensor");
  for (const Tensor& tensor : tensors) rule.require_shape(tensor, tensors[0].sizes);
  dim = rule.wrap_dim(dim, tensors[0].rank() + 1);
  if (dim == tensors[0].rank()) {
    return cat(rule,
               each(tensors, [&](const Tensor& tensor) { return unsqueeze(rule, tensor, dim); }),
               dim);
  }
  Sizes sizes = tensors[0].sizes;
  sizes.insert(dim, tensors.size());
  return view(rule, cat(rule, tensors, dim), sizes);
}

void add_joins(Registry& registry) {
  const char* const along = "(Tensor[] tensors, int dim=0) -> Tensor";
  registry.add({"cat", "concat", "concatenate"}, along, cat);
  registry.add({"stack"}, along, stack);
  const char* const list = "(Tensor[] tensors) -> Tensor";
  registry.add({"hstack"}, list, stack_at_rank<1, 1>);
  registry.add({"vstack", "row_stack"}, list, stack_at_rank<2, 0>);
  registry.add({"dstack"}, list, stack_at_rank<3, 2>);
  registry.add({"column_stack"}, list, column_stack);
  registry.add({"block_diag"}, list, block_diag);
  registry.add({"cartesian_prod"}, list, cartesian_prod);
  registry.add(
      "diff(Tensor self, int n=1, int dim=-1, Tensor? prepend=None, Tensor? append=None) -> Tensor",
      diff);
  registry.add("_chunk_cat(Tensor[] tensors, int dim, int num_chunks) -> Tensor", chunk_cat);
  registry.add("combinations(Tensor self, int r=2, bool with_replacement=False) -> Tensor",
               combinations);
}

}  // namespace refold::ops
