#include "hooks.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "watcher.h"

namespace refold::python::state {
namespace {

constexpr size_t most_hooks = 24;

// A place keeps its slot for good, since a call may still be on its way through it.
struct Slot {
  void** place = nullptr;
  void* original = nullptr;
  PyObject* handler = nullptr;
  bool passes_self = false;
};

std::array<Slot, most_hooks> slots;

// Null with no error set means that the original is to run.
PyObject* intercept(const Slot& slot, PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                    PyObject* names, PyObject* keywords) noexcept {
  try {
    Watcher* const watcher = Watcher::current();
    if (watcher == nullptr || slot.handler == nullptr ||
        watcher->level_of_caller() == Watcher::Level::ours) {
      return nullptr;
    }
    nb::list positional;
    if (slot.passes_self) positional.append(nb::handle(self));
    for (Py_ssize_t at = 0; at < count; ++at) positional.append(nb::handle(arguments[at]));
    nb::dict named = keywords != nullptr ? nb::borrow<nb::dict>(keywords) : nb::dict();
    for (Py_ssize_t at = 0; names != nullptr && at < PyTuple_Size(names); ++at) {
      named[nb::handle(PyTuple_GetItem(names, at))] = nb::handle(arguments[count + at]);
    }
    nb::object result =
        nb::steal(PyObject_Call(slot.handler, nb::tuple(positional).ptr(), named.ptr()));
    return result.ptr() == Py_NotImplemented ? nullptr : result.release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyObject* intercept_tuple(const Slot& slot, PyObject* self, PyObject* tuple, PyObject* keywords) {
  if (Watcher::current() == nullptr) return nullptr;
  std::vector<PyObject*> arguments(PyTuple_Size(tuple));
  for (size_t at = 0; at < arguments.size(); ++at) {
    arguments[at] = PyTuple_GetItem(tuple, static_cast<Py_ssize_t>(at));
  }
  return intercept(slot, self, arguments.data(), std::ssize(arguments), nullptr, keywords);
}

template <class... Arguments>
PyObject* or_original(const Slot& slot, PyObject* result, Arguments... arguments) {
  if (result != nullptr || PyErr_Occurred() != nullptr) return result;
  return reinterpret_cast<PyObject* (*)(Arguments...)>(slot.original)(arguments...);
}

template <size_t number>
struct Trampolines {
  static PyObject* single(PyObject* self, PyObject* argument) {
    const Slot& slot = slots[number];
    const Py_ssize_t count = argument != nullptr ? 1 : 0;
    return or_original(slot, intercept(slot, self, &argument, count, nullptr, nullptr), self,
                       argument);
  }
  static PyObject* fast(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
    const Slot& slot = slots[number];
    return or_original(slot, intercept(slot, self, arguments, count, nullptr, nullptr), self,
                       arguments, count);
  }
  static PyObject* fast_named(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                              PyObject* names) {
    const Slot& slot = slots[number];
    return or_original(slot, intercept(slot, self, arguments, count, names, nullptr), self,
                       arguments, count, names);
  }
  static PyObject* tuple(PyObject* self, PyObject* arguments) {
    const Slot& slot = slots[number];
    return or_original(slot, intercept_tuple(slot, self, arguments, nullptr), self, arguments);
  }
  static PyObject* tuple_named(PyObject* self, PyObject* arguments, PyObject* keywords) {
    const Slot& slot = slots[number];
    return or_original(slot, intercept_tuple(slot, self, arguments, keywords), self, arguments,
                       keywords);
  }

  static void* for_flags(int flags) {
    const bool has_keywords = (flags & METH_KEYWORDS) != 0;
    if ((flags & METH_FASTCALL) != 0) {
      return has_keywords ? reinterpret_cast<void*>(&fast_named) : reinterpret_cast<void*>(&fast);
    }
    if ((flags & METH_VARARGS) == 0) return reinterpret_cast<void*>(&single);
    return has_keywords ? reinterpret_cast<void*>(&tuple_named) : reinterpret_cast<void*>(&tuple);
  }
};

void* trampoline(size_t number, int flags) {
  return [&]<size_t... numbers>(std::index_sequence<numbers...>) {
    return std::array{&Trampolines<numbers>::for_flags...}.at(number)(flags);
  }(std::make_index_sequence<most_hooks>());
}

// The stable ABI gives a slot's value, and not where in the class it lies.
void** place_of_call(nb::handle type) {
  void* const call = PyType_GetSlot(reinterpret_cast<PyTypeObject*>(type.ptr()), Py_tp_call);
  auto* const words = reinterpret_cast<void**>(type.ptr());
  const size_t count = nb::cast<size_t>(type.type().attr("__basicsize__")) / sizeof(void*);
  void** const found = std::find(words, words + count, call);
  if (call == nullptr || found == words + count) throw nb::value_error("no call to hook");
  return found;
}

std::pair<void**, int> place_of(nb::handle owner, const char* name) {
  if (std::strcmp(name, "__call__") == 0) {
    return {place_of_call(owner), METH_VARARGS | METH_KEYWORDS};
  }
  auto* method = PyType_Check(owner.ptr())
                     ? static_cast<PyMethodDef*>(PyType_GetSlot(
                           reinterpret_cast<PyTypeObject*>(owner.ptr()), Py_tp_methods))
                     : PyModule_GetDef(owner.ptr())->m_methods;
  for (; method != nullptr && method->ml_name != nullptr; ++method) {
    if (std::strcmp(method->ml_name, name) == 0) {
      return {reinterpret_cast<void**>(&method->ml_meth), method->ml_flags};
    }
  }
  throw nb::value_error(name);
}

}  // namespace

size_t hook(nb::handle owner, const char* name, nb::object handler) {
  const auto [place, flags] = place_of(owner, name);
  auto* const slot = std::ranges::find_if(
      slots, [place = place](const Slot& it) { return it.place == place || it.place == nullptr; });
  if (slot == slots.end() || slot->handler != nullptr) throw nb::value_error("no room for a hook");
  const auto number = static_cast<size_t>(slot - slots.begin());
  *slot = {place, *place, handler.release().ptr(), PyType_Check(owner.ptr()) != 0};
  *place = trampoline(number, flags);
  return number;
}

void unhook(size_t number) {
  Slot& slot = slots.at(number);
  if (slot.handler == nullptr) return;
  *slot.place = slot.original;
  nb::handle(std::exchange(slot.handler, nullptr)).dec_ref();
}

}  // namespace refold::python::state
