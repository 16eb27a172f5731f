#include "layout.h"

#include <nanobind/stl/string.h>

#include <bit>

namespace refold::python::state {
namespace {

template <class Enum>
Enum member(nb::handle row, const char* name) {
  return static_cast<Enum>(nb::cast<int>(row.attr(name)));
}

bool has_same_bits(double a, double b) {
  return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b);
}

nb::object or_empty(PyObject* found) {
  if (found == nullptr) {
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
    PyErr_Clear();
  }
  return nb::steal(found);
}

}  // namespace

Layout::Layout(nb::object row)
    : described(std::move(row)),
      match(member<Match>(described, "match")),
      contents(member<Contents>(described, "contents")),
      iterate(described.attr("iterate")),
      obstacle(nb::cast<std::string>(described.attr("obstacle"))),
      is_transparent(nb::cast<bool>(described.attr("is_transparent"))),
      is_per_object(nb::cast<bool>(described.attr("is_per_object"))) {
  for (const nb::handle field : described.attr("fields")) {
    fields.push_back({nb::borrow(field), field.attr("label"), field.attr("trigger"),
                      field.attr("read"), member<Field::Role>(field, "role"),
                      !field.attr("write").is_none()});
  }
}

std::vector<Entry> read_contents(Contents contents, nb::handle iterate, nb::handle object) {
  std::vector<Entry> entries;
  const bool is_dict = contents == Contents::dict || contents == Contents::ordered_dict;
  // An OrderedDict keeps its order apart from its table.
  if (contents == Contents::dict || (is_dict && PyDict_Size(object.ptr()) < 2)) {
    entries.reserve(PyDict_Size(object.ptr()));
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(object.ptr(), &at, &key, &value) != 0;) {
      entries.push_back({nb::borrow(key), nb::borrow(value)});
    }
    return entries;
  }
  for (const nb::handle item : iterate(object)) {
    if (is_dict) {
      entries.push_back({item[0], item[1]});
    } else if (contents == Contents::set) {
      entries.push_back({nb::borrow(item), nb::none()});
    } else {
      entries.push_back({{}, nb::borrow(item)});
    }
  }
  return entries;
}

size_t size_of_contents(PyObject* container) {
  if (PyDict_Check(container)) return PyDict_Size(container);
  if (PyList_Check(container)) return PyList_Size(container);
  if (PyTuple_Check(container)) return PyTuple_Size(container);
  return PyAnySet_Check(container) ? PySet_Size(container) : nb::len(container);
}

nb::object read_field(nb::handle read, nb::handle owner) {
  return or_empty(read.is_none() ? PyObject_GenericGetDict(owner.ptr(), nullptr)
                                 : PyObject_CallFunctionObjArgs(read.ptr(), owner.ptr(), nullptr));
}

PyObject* native_descriptor_of(nb::handle read) {
  const nb::object self = nb::getattr(read, "__self__", nb::none());
  const PyTypeObject* const type = Py_TYPE(self.ptr());
  const bool is_native = type == &PyGetSetDescr_Type || type == &PyMemberDescr_Type;
  return is_native && read.equal(nb::object(self.attr("__get__"))) ? self.ptr() : nullptr;
}

nb::object read_descriptor(PyObject* descriptor, PyObject* owner) {
  const auto get =
      reinterpret_cast<descrgetfunc>(PyType_GetSlot(Py_TYPE(descriptor), Py_tp_descr_get));
  return or_empty(get(descriptor, owner, nullptr));
}

bool is_same_value(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (a == nullptr || b == nullptr || Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_Check(a)) return has_same_bits(PyFloat_AsDouble(a), PyFloat_AsDouble(b));
  if (PyUnicode_Check(a)) return PyUnicode_Compare(a, b) == 0;
  if (PyLong_CheckExact(a) || PyBytes_CheckExact(a)) return nb::handle(a).equal(nb::handle(b));
  // The text tells signed zeros apart, and equality tells apart what prints alike.
  return nb::handle(a).equal(nb::handle(b)) &&
         nb::repr(nb::handle(a)).equal(nb::repr(nb::handle(b)));
}

}  // namespace refold::python::state
