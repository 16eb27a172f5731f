// What `refold.compile` needs of C++: the compile cache and the metrics.
#pragma once

#include <nanobind/nanobind.h>

namespace refold::python {

void bind_function_cache(nanobind::module_& module);
void bind_telemetry(nanobind::module_& module);

}  // namespace refold::python
