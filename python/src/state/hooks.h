// Lets a trace see the arguments of a few native functions, which no event of CPython's shows.
//
// It swaps the C function behind the callable. So every reference to the callable is covered, and
// no Python object changes: `builtins.max` stays the object that it was. Any thread but a tracing
// one goes straight on to the original.
#pragma once

#include <nanobind/nanobind.h>

namespace refold::python::state {

namespace nb = nanobind;

/// Hooks the function or method `name` of a native module or class, or with `__call__` the class's
/// instances. The handler gets the frame's arguments, with `self` first for a class, and returns
/// the result, or `NotImplemented` to have the original called. Returns a number for `unhook`.
size_t hook(nb::handle owner, const char* name, nb::object handler);
void unhook(size_t number);

}  // namespace refold::python::state
