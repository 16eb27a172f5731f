// Checks that a later call finds in a footprint what the traced one did.
//
// It holds no object that is compared by structure, so it keeps no model or cache alive. Its
// constants are borrowed from a list of the caller's, so it hides no cycle from the collector.
#pragma once

#include <tsl/robin_map.h>

#include "dict_watch.h"
#include "footprint.h"

namespace refold::python::state {

class Guards {
 public:
  Guards(const Footprint& footprint, const std::vector<NodeId>& wanted, nb::list& kept);

  /// The wanted objects of this call, or None.
  nb::object check(const nb::tuple& arguments);
  /// None, or `(share of the guards that hold, path, reader, what differs, old, new)`.
  nb::object explain(const nb::tuple& arguments, nb::handle missing);
  size_t size() const { return items_.size(); }

 private:
  struct Expected {
    PyObject* type = nullptr;
    /// Its address, if that matters.
    PyObject* same = nullptr;
    /// No other node may be the same object.
    bool is_distinct = false;
    /// A dict with nothing in it, as most of a module's hook tables are. It has no record.
    bool is_empty_dict = false;
  };

  struct Item {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    NodeId key_node = no_node, node = no_node;
    uint32_t reader = 0;
    bool is_followed = false;
  };

  struct Record {
    enum class Kind : uint8_t { arguments, root, field, listed, named, dict, iterated };
    Kind kind;
    Contents contents;
    NodeId owner;
    uint32_t begin, end, reader;
    /// What reads a field, asks a query or iterates.
    PyObject* read;
    /// The step to a field or a root.
    uint32_t step;
    /// If `read` is the `__get__` of this native descriptor, its slot is called directly.
    PyObject* descriptor = nullptr;
  };

  /// An object that a dict held when its record last passed.
  struct Held {
    PyObject* object;
    NodeId node;
    uint32_t item;
    /// Only for an empty dict, which then need not be read either.
    DictWatch emptiness;
  };

  /// While `watch` holds, the dict of a record is not read again.
  struct Memo {
    PyObject* dict = nullptr;
    DictWatch watch{};
    std::vector<Held> held{};
  };

  class Check;

  void add_record(const Footprint& footprint, const Footprint::Record& record, nb::list& kept);
  void add_item(const Footprint::Item& item, bool is_followed, nb::list& kept);

  std::vector<Expected> expected_;
  /// By node, the object if it is a class. An object's class is found in no place.
  std::vector<PyObject*> classes_;
  std::vector<Item> items_;
  std::vector<Record> records_;
  /// By record.
  std::vector<Memo> memos_;
  std::vector<NodeId> wanted_;
  std::vector<Step> steps_;
  std::vector<nb::object> argument_labels_;
  std::vector<bool> has_attributes_;
  PyObject* read_names_ = nullptr;

  // The addresses of the last call that passed. They are known to differ, and are never followed.
  std::vector<PyObject*> last_;
  tsl::robin_map<PyObject*, NodeId> last_nodes_;
};

}  // namespace refold::python::state
