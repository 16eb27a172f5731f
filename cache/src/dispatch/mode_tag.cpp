#include "dispatch/mode_tag.h"

#include <array>
#include <atomic>

#include "refold/logging/error.h"

namespace refold::detail {
namespace {

struct TagOwner {
  // Null while the tag is free.
  std::atomic<const Context*> context;
  // Read only by the thread that has the context.
  ConstantStore* constants;
};

// Tag 0 is never given out, so a default `FakeTensor` belongs to no mode.
constinit std::array<TagOwner, size_t{1} << 16> tag_owners{};
// Tags go round, so that a tensor which outlived its mode is rarely taken for a newer mode's.
constinit std::atomic<uint16_t> last_tag{0};

}  // namespace

ModeTag::ModeTag(const Context& context, ConstantStore& constants) : context_(&context) {
  for (size_t tried = 0; tried < tag_owners.size(); ++tried) {
    tag_ = ++last_tag;
    const Context* free = nullptr;
    if (tag_ != 0 && tag_owners[tag_].context.compare_exchange_strong(free, &context)) {
      tag_owners[tag_].constants = &constants;
      return;
    }
  }
  throw LimitError("more than 65535 FakeModes are alive at once");
}

ModeTag::~ModeTag() { tag_owners[tag_].context = nullptr; }

ConstantStore* ModeTag::sibling_constants(StorageId storage) const {
  const TagOwner& owner = tag_owners[static_cast<uint64_t>(storage) >> 48];
  return owner.context == context_ ? owner.constants : nullptr;
}

}  // namespace refold::detail
