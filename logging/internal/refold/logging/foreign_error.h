// An error of another language, on its way through a compile.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace refold::detail {

/// The metrics record it under `type`, and not under its C++ type.
struct ForeignError : std::runtime_error {
  ForeignError(std::string type_name, const std::string& reason)
      : std::runtime_error(reason), type(std::move(type_name)) {}

  std::string type;
};

}  // namespace refold::detail
