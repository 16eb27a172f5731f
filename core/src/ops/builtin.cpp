// The list of built-in families. Each is defined in the file of its name.
#include "ops/family.h"

namespace refold::ops {

// clang-format off
#define REFOLD_FAMILIES(family) \
  family(activations) family(attention) family(calculus) family(contraction) \
  family(convolution) family(copies) family(data_dependent) family(distances) \
  family(embedding) family(factories) family(factorizations) family(higher_order) \
  family(histograms) family(indexing) family(joins) family(linalg) \
  family(losses) family(matmul) family(normalization) family(padding) \
  family(patches) family(pointwise) family(pooling) family(random) \
  family(rearrange) family(recurrent) family(reductions) family(reshape) \
  family(scatter) family(sizes) family(slices) family(softmax) \
  family(sorting) family(spectral) family(upsampling) family(views)
// clang-format on

#define REFOLD_DECLARE(name) void add_##name(Registry& registry);
REFOLD_FAMILIES(REFOLD_DECLARE)

void add_builtin_operators(Registry& registry) {
#define REFOLD_ADD(name) add_##name(registry);
  REFOLD_FAMILIES(REFOLD_ADD)
}

}  // namespace refold::ops
