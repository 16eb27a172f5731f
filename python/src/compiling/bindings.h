// What `refold.compile` needs of C++: the compile cache, a check of a model, and the metrics.
#pragma once

#include <nanobind/nanobind.h>

namespace refold::python {

void bind_function_cache(nanobind::module_& module);
void bind_snapshot(nanobind::module_& module);
void bind_telemetry(nanobind::module_& module);

}  // namespace refold::python
