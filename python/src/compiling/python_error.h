// Python's exceptions pass through a compile's metrics under their own names.
#pragma once

#include <nanobind/nanobind.h>

#include "refold/logging/foreign_error.h"

namespace refold::python {

namespace nb = nanobind;

/// Python gets `exception` back, with its traceback.
struct PythonError : detail::ForeignError {
  explicit PythonError(const nb::python_error& error)
      : ForeignError(nb::type_name(error.type()).c_str(), nb::str(error.value()).c_str()),
        exception(nb::borrow(error.value())) {}

  nb::object exception;
};

template <class... Args>
nb::object call_in_compile(nb::handle function, Args&&... arguments) {
  try {
    return function(std::forward<Args>(arguments)...);
  } catch (const nb::python_error& error) {
    throw PythonError(error);
  }
}

}  // namespace refold::python
