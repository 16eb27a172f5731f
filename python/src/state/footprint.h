// The part of the Python heap that a call could have read or written.
//
// Invariant: if each followed place holds what it held before the trace, the call's Python would do
// the same again. So a place is followed, and its container copied, before any code can use it:
// attributes when their name is first used, and items as soon as their container is reached.
#pragma once

#include <tsl/robin_map.h>
#include <tsl/robin_set.h>

#include <deque>
#include <optional>

#include "layout.h"
#include "paths.h"

namespace refold::python::state {

class Guards;

class Footprint {
 public:
  /// `host` is a `Walk` of `_state/walk.py`. Past `limit` followed places, it is told to refuse.
  Footprint(nb::object host, size_t limit);

  // The walk. See footprint.cpp.
  /// Returns what the call is to be given: the object, or a stand-in.
  nb::object add_argument(nb::handle label, nb::handle object);
  /// An object that every call finds, by a way that needs no guard.
  void add_root(nb::handle label, nb::handle object, Use use);
  /// Each call asks `ask()` again, and its answer must match `answer`.
  void add_query(nb::handle label, nb::handle ask, nb::handle answer);
  void use_name(nb::handle name, Use use);
  /// The present source reads that name of this object, and so likely of others of its class.
  void note_reader(nb::handle name, nb::handle owner);
  /// Follows one name of globals, or of a module's attributes.
  void use_global(nb::handle names, nb::handle name, Use use);
  /// Follows all the attributes of an object, or of every instance if it is null.
  void open_attributes(nb::handle object);
  /// The object's address matters.
  void pin(nb::handle object);
  /// Names who reads or writes from now on. The host keeps the list that the number is for.
  void set_source(uint32_t source) { source_ = source; }

  NodeId find(nb::handle object) const;
  std::string path(NodeId node) const { return path_to(steps_.at(node), steps_); }
  std::string path_in(NodeId node, nb::handle key, bool is_field) const;
  Use use_of(nb::handle name) { return name_for(name).use; }
  /// The values in all places of that name.
  nb::list found_under(nb::handle name);
  /// Whether it has been reached, and has no record that would show a new attribute.
  bool is_closed(nb::handle object) const;
  /// Whether it is an item of a module's table of children, parameters or buffers.
  bool is_in_table(NodeId node) const;
  size_t size() const { return followed_; }

  // Who wrote what. See footprint_writes.cpp.
  /// Notes the changes to a node, or to all of them, since it was last looked at.
  void settle(NodeId node, bool is_own);
  void settle_all(bool is_own);
  /// For changes that no write was seen to make. The host says whose each is.
  void settle_unseen(NodeId node);
  void settle_all_unseen();
  /// For a store whose target is not known.
  void note_store_anywhere() { has_stored_anywhere_ = true; }
  size_t own_write_count() const { return own_write_count_; }
  /// A row for each container or field that the call has changed: see `Walk.changes`.
  nb::list changes() const;
  /// The path of something that the call may have read and that another writer has changed.
  std::optional<std::string> disturbed() const { return disturbed_; }

  /// The guards. They give the objects of `wanted`, and rely on `kept` to keep their constants.
  Guards seal(const std::vector<NodeId>& wanted, nb::list kept);
  void close();

 private:
  friend class Guards;
  Footprint() = default;

  /// How much of a dict is followed.
  enum class Breadth : uint8_t { listed_names, used_names, whole };

  struct Item {
    nb::object key, value;
    /// What stands in the place during the trace, if that is not `value`.
    nb::object stand_in{};
    NodeId key_node = no_node, node = no_node;
    Use use = Use::none;
    uint32_t reader = 0;
    /// Otherwise `reader` is only the first to have read the name, of whatever object.
    bool is_reader_sure = false;

    nb::handle shown() const { return stand_in.is_valid() ? stand_in : value; }
  };

  /// The contents of one container, or one field.
  struct Record {
    NodeId owner = no_node;
    const Field* field = nullptr;
    /// For a record without an owner: the query, or else null for a root.
    nb::object ask{}, label{};
    std::vector<Item> items{};
    std::vector<Item> absent{};

    /// The contents at the last look, once they differ from `items`.
    std::optional<std::vector<Entry>> seen{};
    /// The keys that the call has written, or the items that it has appended.
    std::vector<nb::object> own{};
    bool is_written = false, is_rewritten = false, has_other_writer = false;
    /// A store has gone to its owner, though perhaps of the very value that was there.
    bool is_store_target = false;
    uint32_t writer = 0;
  };

  struct Node {
    nb::object object;
    const Layout* layout = nullptr;
    uint32_t reader = 0;
    Use use = Use::none, opened_for = Use::none;
    Breadth breadth = Breadth::listed_names, opened_breadth = Breadth::listed_names;
    bool is_attributes = false, is_same_object = false, is_pinned = false, is_number = false;
    bool has_fields = false;
    int32_t contents = -1, first_field = -1;
    /// Its `__dict__`, or for such a dict its first owner.
    NodeId attributes = no_node, owner = no_node;
  };

  struct Name {
    Use use = Use::none;
    uint32_t reader = 0;
    std::vector<std::pair<uint32_t, uint32_t>> places{};
  };

  const Layout& layout_of(nb::handle object);
  Name& name_for(nb::handle name);
  uint32_t add_record(Record record);
  NodeId add_node(nb::handle object, const Layout& layout, Step step, uint32_t reader);
  NodeId reach(nb::handle object, Step step, Use use, uint32_t reader);
  NodeId reach_attributes(nb::handle dict, Step step, Breadth breadth, uint32_t reader);
  NodeId reach_tuple(Item& item, const Layout& layout, Step step, bool may_stand_in, int depth);
  void follow_value(Item& item, Step step, bool may_stand_in, int depth = 0);
  void follow(uint32_t record, uint32_t at, Use use, uint32_t reader);
  void follow_named(uint32_t record, uint32_t at, nb::handle name);
  void open(NodeId node);
  void open_fields(NodeId node);
  void open_contents(NodeId node);
  void read_once(NodeId node);
  void drain();
  Step step_to(const Record& record, size_t at) const;
  void count(size_t places, const Step& step);

  std::vector<Entry> read(const Record& record) const;
  static std::vector<Entry> last_seen(const Record& record);
  bool is_unchanged(const Record& record, const std::vector<Entry>& now) const;
  template <class Owns>
  void settle_node(NodeId node, Owns owns);
  bool is_own_unseen(uint32_t record, nb::handle value);
  template <class Owns>
  void settle(uint32_t record, Owns owns);
  void note_other_write(uint32_t record, nb::handle key, nb::handle value);
  bool is_read(const Record& record, nb::handle key);
  bool may_hide_a_write(const Record& record, const Item& item) const;
  void show_stand_in(uint32_t record, uint32_t at);

  nb::object host_, shield_class_, registry_;
  size_t limit_ = 0, followed_ = 0, own_write_count_ = 0;
  uint32_t source_ = 0;
  std::deque<Layout> layouts_;
  tsl::robin_map<PyObject*, const Layout*> class_layouts_;
  std::vector<nb::object> classes_;
  // Deques, since a reference must outlast the growth that following it causes.
  std::deque<Node> nodes_;
  std::deque<Record> records_;
  std::deque<Name> names_;
  std::deque<Item> arguments_;
  std::vector<nb::object> argument_labels_;
  std::vector<Step> steps_;
  tsl::robin_map<PyObject*, NodeId> by_address_;
  nb::dict name_numbers_;
  std::deque<NodeId> unopened_;
  bool opens_every_instance_ = false, has_stored_anywhere_ = false;
  std::optional<std::string> disturbed_;
};

}  // namespace refold::python::state
