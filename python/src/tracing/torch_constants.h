// The constants of a call, as PyTorch's objects and as `Argument`s.
#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <optional>

#include "refold/core/context.h"

namespace refold::python {

namespace nb = nanobind;

/// Dtypes, devices, layouts and memory formats are known by their names, each looked up once.
class TorchConstants {
 public:
  explicit TorchConstants(Context& context);

  /// Empty for what is not a constant, or has no `Argument`. A string views `value`.
  std::optional<Argument> argument(nb::handle value);
  /// The same, with a `FormatError` in place of nothing.
  Argument known(nb::handle value);
  /// For any argument that holds no tensor and no symbol.
  nb::object object(const Argument& constant);

 private:
  std::optional<Argument> by_name(nb::handle value) const;

  Context& context_;
  nb::object torch_;
  // From each object that has been seen to its `ConstantId`, and back.
  nb::dict ids_;
  std::map<ConstantId, nb::object> objects_;
};

}  // namespace refold::python
