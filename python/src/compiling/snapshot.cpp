// Whether a model's containers still hold the very objects that they held. It is asked at each call
// of a compiled model, which has some twenty thousand of them at 80 layers.
#include <vector>

#include "bindings.h"

namespace refold::python {
namespace {

namespace nb = nanobind;

PyTypeObject* deque_type = nullptr;

// Calls `visit` with each object that stands for the state of `watched`, until it answers false.
template <class Visit>
bool for_each_part(PyObject* watched, Visit visit) {
  const auto for_each_item = [&] {
    for (const nb::handle item : nb::handle(watched)) {
      if (!visit(item.ptr())) return false;
    }
    return true;
  };
  if (PyDict_Check(watched)) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(watched, &at, &key, &value) != 0;) {
      if (!visit(key) || !visit(value)) return false;
    }
    // An OrderedDict keeps its order apart from its table.
    return PyDict_CheckExact(watched) || PyDict_Size(watched) < 2 || for_each_item();
  }
  if (PyList_Check(watched) || PyAnySet_Check(watched) || PyObject_TypeCheck(watched, deque_type))
    return PyObject_Size(watched) == 0 || for_each_item();
  const nb::object attributes = nb::steal(PyObject_GenericGetDict(watched, nullptr));
  if (!attributes.is_valid()) throw nb::python_error();
  return visit(reinterpret_cast<PyObject*>(Py_TYPE(watched))) && visit(attributes.ptr());
}

// It owns no Python object, so it hides no cycle from the collector.
class Snapshot {
 public:
  // `watched` holds dicts, lists, deques, sets, and objects whose class and `__dict__` must stay.
  // The caller keeps it and `kept` alive, so that no address is used again.
  Snapshot(const nb::list& watched, nb::list kept) {
    for (const nb::handle container : watched) {
      for_each_part(container.ptr(), [&](PyObject* part) {
        parts_.push_back(part);
        kept.append(nb::handle(part));
        return true;
      });
      containers_.push_back({container.ptr(), parts_.size()});
    }
  }

  bool holds() const {
    size_t at = 0;
    for (const auto& [object, end] : containers_) {
      const auto is_same = [&, end = end](PyObject* part) {
        if (at == end) return false;
        return parts_[at++] == part;
      };
      if (!for_each_part(object, is_same) || at != end) return false;
    }
    return true;
  }

 private:
  struct Container {
    PyObject* object;
    size_t end_of_parts;
  };

  std::vector<Container> containers_;
  std::vector<PyObject*> parts_;
};

}  // namespace

void bind_snapshot(nb::module_& module) {
  nb::object deque = nb::module_::import_("collections").attr("deque");
  deque_type = reinterpret_cast<PyTypeObject*>(deque.release().ptr());
  nb::class_<Snapshot>(module, "Snapshot")
      .def(nb::init<const nb::list&, nb::list>())
      .def("holds", &Snapshot::holds);
}

}  // namespace refold::python
