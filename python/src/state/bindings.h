// What `refold._state` needs of C++: the walk, the guards, the replay and the watcher.
#pragma once

#include <nanobind/nanobind.h>

namespace refold::python {

void bind_state(nanobind::module_& module);

}  // namespace refold::python
