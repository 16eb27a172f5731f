// The Python view of `FxProgram`, of targets and of plans.
#pragma once

#include <nanobind/nanobind.h>

namespace refold::python {

namespace nb = nanobind;

void bind_fx_program(nb::module_& module);
void bind_plans(nb::module_& module);

}  // namespace refold::python
