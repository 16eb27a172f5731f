// A table whose keys are text that lasts longer than it does.
#pragma once

#include <tsl/robin_map.h>
#include <xxhash.h>

#include <string_view>

namespace refold::pt2 {

struct NameHash {
  size_t operator()(std::string_view name) const { return XXH3_64bits(name.data(), name.size()); }
};

template <class T>
using ByName = tsl::robin_map<std::string_view, T, NameHash, std::equal_to<>,
                              std::allocator<std::pair<std::string_view, T>>, true>;

}  // namespace refold::pt2
