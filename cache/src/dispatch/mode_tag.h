// The 16 bits in each storage id that say which mode made it.
#pragma once

#include <cstdint>

#include "refold/core/tensor_meta.h"

namespace refold {
class Context;
}  // namespace refold

namespace refold::detail {

class ConstantStore;

/// Holds a tag that no other live mode in the process has.
class ModeTag {
 public:
  /// Throws `LimitError` if every tag is taken.
  ModeTag(const Context& context, ConstantStore& constants);
  ~ModeTag();
  ModeTag(const ModeTag&) = delete;
  ModeTag& operator=(const ModeTag&) = delete;

  /// In their place within a `StorageId`.
  uint64_t bits() const { return uint64_t{tag_} << 48; }
  bool made(StorageId storage) const { return static_cast<uint64_t>(storage) >> 48 == tag_; }

  /// The constants of the mode that made `storage`. Null unless that mode is alive and shares this
  /// one's `Context`.
  ConstantStore* sibling_constants(StorageId storage) const;

 private:
  const Context* context_;
  uint16_t tag_ = 0;
};

}  // namespace refold::detail
