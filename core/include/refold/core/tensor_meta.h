// What is known about a tensor without its data.
#pragma once

#include <cstdint>
#include <span>

#include "refold/core/dtype.h"
#include "refold/core/sym_int.h"

namespace refold {

/// Metadata interned in a `Context`. Bit 0 is set if a size, stride or the offset is symbolic.
enum class MetaId : uint32_t {};

constexpr bool is_symbolic(MetaId meta) { return (static_cast<uint32_t>(meta) & 1) != 0; }

/// Tensors alias when their storage ids are equal. In an id that a `FakeMode` made, bits 48-63
/// name the mode, bits 1-47 count, and bit 0 is set if the storage began as a known constant.
enum class StorageId : uint64_t {};

/// The spans do not own their sizes; those of interned metadata live as long as the `Context`.
struct TensorMeta {
  DType dtype = DType::float32;
  Device device{};
  Layout layout = Layout::strided;
  bool requires_grad = false;
  bool conjugate = false;
  bool negative = false;
  bool inference = false;
  std::span<const SymInt> sizes{};
  std::span<const SymInt> strides{};
  SymInt offset{};
};

/// A tensor without data: a plain value, valid as long as its `FakeMode`.
struct FakeTensor {
  MetaId meta{};
  StorageId storage{};
  friend constexpr bool operator==(FakeTensor, FakeTensor) = default;
};

}  // namespace refold
