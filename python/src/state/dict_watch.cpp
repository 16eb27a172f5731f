// The watchers are no part of the stable ABI, so they are looked up by name, and only in the
// versions whose source shows an event before each write. 3.13.0 misses stores of attributes.
#include "dict_watch.h"

#include <dlfcn.h>
#include <tsl/robin_map.h>

namespace refold::python::state {
namespace {

// Dicts lie 64 bytes apart or more, so the low bits of an address would all collide.
struct HashOfDict {
  size_t operator()(const PyObject* dict) const {
    return (reinterpret_cast<uintptr_t>(dict) * 0x9E3779B97F4A7C15U) >> 32U;
  }
};

// It is never destroyed, since dicts are freed until the process ends. The GIL guards it.
auto& unchanged_dicts() {
  static auto& dicts = *new tsl::robin_map<PyObject*, std::shared_ptr<bool>, HashOfDict>();
  return dicts;
}

int on_dict_event(int /*event*/, PyObject* dict, PyObject* /*key*/, PyObject* /*value*/) {
  auto& dicts = unchanged_dicts();
  if (const auto found = dicts.find(dict); found != dicts.end()) {
    *found->second = false;
    dicts.erase(found);
  }
  return 0;
}

struct DictWatcher {
  int number = -1;
  int (*watch)(int, PyObject*) = nullptr;
};

template <class Function>
Function* python_symbol(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

DictWatcher add_dict_watcher() {
  const auto* const version = python_symbol<const unsigned long>("Py_Version");
  const unsigned long micro = version == nullptr ? 0 : *version >> 8U;
  if (micro < 0x030C00 || micro == 0x030D00 || micro >= 0x030E00) return {};
  const int number =
      python_symbol<int(decltype(&on_dict_event))>("PyDict_AddWatcher")(on_dict_event);
  // Others have taken all the numbers.
  if (number < 0) PyErr_Clear();
  return {number, python_symbol<int(int, PyObject*)>("PyDict_Watch")};
}

}  // namespace

DictWatch::DictWatch(PyObject* dict) {
  static const DictWatcher watcher = add_dict_watcher();
  if (watcher.number < 0) return;
  if (watcher.watch(watcher.number, dict) != 0) throw nanobind::python_error();
  std::shared_ptr<bool>& flag = unchanged_dicts()[dict];
  if (!flag) flag = std::make_shared<bool>(true);
  is_unchanged_ = flag;
}

}  // namespace refold::python::state
