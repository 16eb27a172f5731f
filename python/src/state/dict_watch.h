// Tells that a dict is as it was, without reading it, by CPython's dict watchers.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

namespace refold::python::state {

class DictWatch {
 public:
  DictWatch() = default;
  /// It never holds where this Python does not report every write.
  explicit DictWatch(PyObject* dict);

  /// Whether the dict is alive, and has had the same entries since the watch was made. The order of
  /// an `OrderedDict` is not watched.
  bool holds() const { return is_unchanged_ && *is_unchanged_; }

 private:
  std::shared_ptr<const bool> is_unchanged_;
};

}  // namespace refold::python::state
