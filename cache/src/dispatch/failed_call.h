// What happens when a call fails: the `ShapeEnv` goes back, and the error gains a source line.
#pragma once

#include <span>
#include <string_view>
#include <utility>

#include "refold/cache/fake_mode.h"

namespace refold::detail {

/// Gives a variable a value until the end of the scope.
template <class T>
class Restore {
 public:
  Restore(T& variable, T value) : variable_(variable), before_(std::exchange(variable, value)) {}
  ~Restore() { variable_ = before_; }
  Restore(const Restore&) = delete;
  Restore& operator=(const Restore&) = delete;

 private:
  T& variable_;
  T before_;
};

/// Rethrows the error in flight as the same type, with the source line if it does not have it yet.
[[noreturn]] void rethrow_at(const Location& location);

[[noreturn]] void throw_no_rule(std::string_view op);

/// Throws `ShapeError` if `op`, which changes the metadata of its first argument, was given one of
/// the inputs of the body that it is in. The caller would not see the change.
void refuse_change_to_body_input(const Operator& op, std::span<const Argument> arguments,
                                 std::span<const Argument> body_inputs);

/// Runs `work` with new guards attributed to this call, and undoes them if it throws.
template <class Work>
void with_rollback(FakeMode& mode, const Operator& op, Work&& work) {
  ShapeEnv& shapes = mode.shapes();
  const ShapeEnv::Checkpoint checkpoint = shapes.checkpoint();
  const ShapeEnv::Site outer = shapes.site();
  shapes.set_site({op.name(), &mode.location()});
  try {
    work();
  } catch (...) {
    shapes.set_site(outer);
    shapes.roll_back(checkpoint);
    rethrow_at(mode.location());
  }
  shapes.set_site(outer);
}

}  // namespace refold::detail
