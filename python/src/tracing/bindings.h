// The classes of `refold._core` that trace a running module.
#pragma once

#include <nanobind/nanobind.h>

namespace refold::python {

void bind_tracing(nanobind::module_& module);

}  // namespace refold::python
