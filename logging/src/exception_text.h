// An exception of any type, in words.
#pragma once

#include <exception>
#include <string>

namespace refold::detail {

struct ExceptionText {
  std::string type;
  std::string reason;
};

/// `error` must not be null.
ExceptionText exception_text(const std::exception_ptr& error);

}  // namespace refold::detail
