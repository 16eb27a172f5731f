// A list of sinks or hooks that any thread can add to, remove from and call.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "refold/logging/error.h"
#include "refold/logging/registration.h"

namespace refold::detail {

/// There is one list for each signature.
template <class Signature>
class CallbackList {
 public:
  using Callback = std::shared_ptr<const std::function<Signature>>;

  // Never destroyed, so that a static `Registration` can outlive it in any order.
  static CallbackList& instance() {
    static auto* const list = new CallbackList;
    return *list;
  }

  Registration add(std::function<Signature> function) {
    if (!function) throw UsageError("a sink or hook must not be an empty function");
    const auto callback = std::make_shared<const std::function<Signature>>(std::move(function));
    const std::lock_guard lock(mutex_);
    callbacks_.push_back(callback);
    return Registration([this, callback] {
      const std::lock_guard removing(mutex_);
      std::erase(callbacks_, callback);
    });
  }

  /// A copy, so that callbacks run with no lock held and may change the list.
  std::vector<Callback> snapshot() {
    const std::lock_guard lock(mutex_);
    return callbacks_;
  }

 private:
  std::mutex mutex_;
  std::vector<Callback> callbacks_;
};

}  // namespace refold::detail
