#include "torch_constants.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <array>

#include "refold/logging/error.h"

namespace refold::python {

TorchConstants::TorchConstants(Context& context)
    : context_(context), torch_(nb::module_::import_("torch")) {}

std::optional<Argument> TorchConstants::argument(nb::handle value) {
  PyObject* const object = value.ptr();
  if (value.is_none()) return Argument();
  if (PyBool_Check(object)) return Argument(object == Py_True);
  if (PyLong_Check(object)) {
    int overflow = 0;
    const int64_t integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow == 0 ? std::optional(Argument(integer)) : std::nullopt;
  }
  if (PyFloat_Check(object)) return Argument(PyFloat_AsDouble(object));
  if (PyUnicode_Check(object)) return Argument(nb::cast<std::string_view>(value));
  if (PyComplex_Check(object)) {
    const std::array parts{PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object)};
    return context_.constant(context_.intern(Argument::complex(parts)));
  }
  if (PyObject* const id = PyDict_GetItemWithError(ids_.ptr(), object)) {
    return context_.constant(ConstantId{nb::cast<uint32_t>(nb::handle(id))});
  }
  // It may have no hash, as a symbolic size has none.
  PyErr_Clear();
  const std::optional<Argument> named = by_name(value);
  if (named) ids_[value] = static_cast<uint32_t>(context_.intern(*named));
  return named;
}

Argument TorchConstants::known(nb::handle value) {
  if (const std::optional<Argument> constant = argument(value)) return *constant;
  throw FormatError(std::string(nb::repr(value).c_str()) + " is not known to refold");
}

std::optional<Argument> TorchConstants::by_name(nb::handle value) const {
  const auto is = [&](const char* type) { return nb::isinstance(value, torch_.attr(type)); };
  const auto name = [&] {
    const std::string text = nb::str(value).c_str();
    return text.substr(text.find('.') + 1);
  };
  const auto found = [](const auto& parsed) {
    return parsed ? std::optional(Argument(*parsed)) : std::nullopt;
  };
  if (is("dtype")) return found(parse_dtype(name()));
  if (is("device")) return found(parse_device(name()));
  if (is("layout")) return found(parse_layout(name()));
  if (is("memory_format")) return found(parse_memory_format(name()));
  return std::nullopt;
}

nb::object TorchConstants::object(const Argument& constant) {
  switch (constant.kind()) {
    case ArgumentKind::none: return nb::none();
    case ArgumentKind::integer: return nb::int_(constant.integer());
    case ArgumentKind::floating: return nb::float_(constant.floating());
    case ArgumentKind::boolean: return nb::bool_(constant.boolean());
    case ArgumentKind::string: return nb::cast(constant.text());
    case ArgumentKind::complex:
      return nb::steal(
          PyComplex_FromDoubles(constant.complex_parts()[0], constant.complex_parts()[1]));
    case ArgumentKind::list: {
      nb::list items;
      for (const Argument& item : constant.items()) items.append(object(item));
      return items;
    }
    default: break;
  }
  // Interning may move the constant that the caller refers to.
  const Argument named = constant;
  nb::object& found = objects_[context_.intern(named)];
  if (found.is_valid()) return found;
  if (named.kind() == ArgumentKind::device) {
    return found = torch_.attr("device")(to_string(named.device()));
  }
  const std::string name(named.kind() == ArgumentKind::dtype    ? to_string(named.dtype())
                         : named.kind() == ArgumentKind::layout ? to_string(named.layout())
                                                                : to_string(named.memory_format()));
  return found = torch_.attr(name.c_str());
}

}  // namespace refold::python
