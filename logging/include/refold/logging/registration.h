// The handle by which a sink or a hook is removed.
#pragma once

#include <functional>
#include <utility>

namespace refold {

/// Keeps a callback registered until it is destroyed or `remove` is called. A call that another
/// thread has already begun may still finish after that.
class [[nodiscard]] Registration {
 public:
  /// Holds nothing.
  Registration() = default;
  /// `undo` runs once, on removal.
  explicit Registration(std::function<void()> undo) : undo_(std::move(undo)) {}
  Registration(Registration&& other) noexcept : undo_(std::exchange(other.undo_, nullptr)) {}
  Registration& operator=(Registration other) noexcept {
    undo_.swap(other.undo_);
    return *this;
  }
  ~Registration() { remove(); }

  /// Removes the callback now. Calling it again does nothing.
  void remove() {
    if (undo_) std::exchange(undo_, nullptr)();
  }

 private:
  std::function<void()> undo_;
};

}  // namespace refold
