// Where an object keeps its state, and how to read it. `_state/layouts.py` describes each class.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>
#include <vector>

namespace refold::python::state {

namespace nb = nanobind;

/// What a later call's object must have in common with the traced one.
enum class Match : uint8_t { value, identity, structure, tuple };
enum class Contents : uint8_t { none, dict, ordered_dict, sequence, set };

/// How code has used what it found in a place. Each use needs all that the earlier ones need.
enum class Use : uint8_t {
  none,
  write,
  qualifier,  ///< A Python module, of which only the next name is read.
  append,
  append_to_items,
  attributes,
  any,
};

/// A place that is read by a function: a slot, a cell's contents, an object's `__dict__`.
struct Field {
  enum class Role : uint8_t {
    plain,
    attributes,  ///< It holds a dict that is followed by name.
    globals,     ///< It holds a dict that must be the very same one.
    forwards,    ///< It is used as its owner is.
  };

  nb::object described;
  nb::object label;
  /// The name that makes the walk follow it, or None for always.
  nb::object trigger;
  /// None stands for the object's `__dict__`.
  nb::object read;
  Role role = Role::plain;
  bool is_writable = false;
};

struct Layout {
  explicit Layout(nb::object described);

  nb::object described;
  Match match;
  Contents contents;
  /// Gives an iterator over the contents, past any override of a subclass.
  nb::object iterate;
  std::vector<Field> fields;
  /// Why it cannot be guarded, if it cannot.
  std::string obstacle;
  /// Native code reads all its attributes, as for a `SimpleNamespace`'s text.
  bool is_transparent;
  /// Each object of the class has a layout of its own.
  bool is_per_object;
};

/// Only a mapping's entries have both. A set's have a key, and a sequence's a value.
struct Entry {
  nb::object key, value;
};

std::vector<Entry> read_contents(Contents contents, nb::handle iterate, nb::handle object);
/// Past any override of a subclass.
size_t size_of_contents(PyObject* container);
/// Null if the place is empty. Without an owner, `read` is called with no argument.
nb::object read_field(nb::handle read, nb::handle owner);
/// The getter or member of a native class whose `__get__` is `read`, or null. `read` keeps it
/// alive.
PyObject* native_descriptor_of(nb::handle read);
/// As `read_field`, without making a call of Python's.
nb::object read_descriptor(PyObject* descriptor, PyObject* owner);
/// Whether no program could tell the two plain values apart, but by their addresses.
bool is_same_value(PyObject* a, PyObject* b);

}  // namespace refold::python::state
