// The lists of a `CallResult`, which are used as spans.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

namespace refold::detail {

/// A span whose copies own their items, so that they outlast the buffer that the original views.
/// Copying a few items does not allocate.
template <class T>
class KeptSpan : public std::span<const T> {
 public:
  using View = std::span<const T>;
  using View::View;

  KeptSpan() = default;
  KeptSpan(View items) : View(items) {}
  KeptSpan(const KeptSpan& other) : View() { keep(other); }
  KeptSpan& operator=(const KeptSpan& other) {
    if (this != &other) keep(other);
    return *this;
  }
  ~KeptSpan() = default;

  /// Views `items`, without a copy.
  void view(View items) { View::operator=(items); }

 private:
  // The items may be part of this span's own.
  void keep(View items) {
    if (items.size() > few_.size()) return view(many_ = std::vector<T>(items.begin(), items.end()));
    for (size_t at = 0; at < items.size(); ++at) few_[at] = items[at];
    view({few_.data(), items.size()});
  }

  std::array<T, 4> few_{};
  std::vector<T> many_;
};

}  // namespace refold::detail
