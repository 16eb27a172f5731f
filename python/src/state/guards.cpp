// The records are checked in the order in which the walk made them, so each one's owner has been
// found by then.
#include "guards.h"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <span>

namespace refold::python::state {

Guards Footprint::seal(const std::vector<NodeId>& wanted, nb::list kept) {
  // A write of the value that was there left no trace, so that value must be there again.
  for (size_t number = 0; number < records_.size(); ++number) {
    Record& record = records_[number];
    const std::vector<Entry> now = record.is_written ? last_seen(record) : std::vector<Entry>();
    for (size_t at = 0; at < record.items.size(); ++at) {
      Item& item = record.items[at];
      if (item.use != Use::write || item.node != no_node) continue;
      const bool is_as_before =
          !record.is_written || std::ranges::any_of(now, [&](const Entry& entry) {
            return entry.key.is(item.key) && entry.value.is(item.value);
          });
      if (is_as_before) {
        follow_value(item, step_to(record, at), false);
      } else {
        item.use = Use::none;
      }
    }
  }
  drain();
  return {*this, wanted, kept};
}

Guards::Guards(const Footprint& footprint, const std::vector<NodeId>& wanted, nb::list& kept)
    : wanted_(wanted), steps_(footprint.steps_), argument_labels_(footprint.argument_labels_) {
  for (const nb::object& type : footprint.classes_) kept.append(type);
  for (const Footprint::Node& node : footprint.nodes_) {
    const Match match = node.layout->match;
    const bool is_kept = match == Match::identity || node.is_same_object;
    if (is_kept) kept.append(node.object);
    const Contents contents = node.layout->contents;
    const bool is_empty = node.contents >= 0 && footprint.records_[node.contents].items.empty() &&
                          node.breadth == Footprint::Breadth::whole &&
                          node.layout->fields.empty() &&
                          (contents == Contents::dict || contents == Contents::ordered_dict);
    expected_.push_back({node.object.type().ptr(),
                         is_kept || node.is_pinned ? node.object.ptr() : nullptr,
                         !node.is_number && match != Match::tuple, is_empty});
    has_attributes_.push_back(node.is_attributes);
    classes_.push_back(is_kept && PyType_Check(node.object.ptr()) ? node.object.ptr() : nullptr);
  }
  for (const NodeId node : wanted) expected_.at(node).is_empty_dict = false;
  nb::set names;
  for (const auto [name, number] : footprint.name_numbers_) {
    if (footprint.names_[nb::cast<size_t>(number)].use > Use::write) names.add(name);
  }
  kept.append(names);
  read_names_ = names.ptr();

  for (const Footprint::Item& item : footprint.arguments_) add_item(item, true, kept);
  records_.push_back({Record::Kind::arguments, Contents::none, no_node, 0,
                      static_cast<uint32_t>(items_.size()), 0, nullptr, 0});
  for (const Footprint::Record& record : footprint.records_) add_record(footprint, record, kept);
  last_.resize(expected_.size());
  memos_.resize(records_.size());
}

void Guards::add_item(const Footprint::Item& item, bool is_followed, nb::list& kept) {
  const auto keep = [&](const nb::object& object, bool is_needed) -> PyObject* {
    if (!is_needed || !object.is_valid()) return nullptr;
    kept.append(object);
    return object.ptr();
  };
  items_.push_back({keep(item.key, item.key_node == no_node),
                    keep(item.value, is_followed && item.node == no_node), item.key_node, item.node,
                    item.reader, is_followed});
}

void Guards::add_record(const Footprint& footprint, const Footprint::Record& record,
                        nb::list& kept) {
  using Breadth = Footprint::Breadth;
  const Footprint::Node* const owner =
      record.owner == no_node ? nullptr : &footprint.nodes_[record.owner];
  auto begin = static_cast<uint32_t>(items_.size());
  const auto finish = [&](Record::Kind kind, nb::handle read, uint32_t step = 0) {
    if (read.is_valid()) kept.append(read);
    const auto end = static_cast<uint32_t>(items_.size());
    records_.push_back({kind, owner != nullptr ? owner->layout->contents : Contents::none,
                        record.owner, std::exchange(begin, end), end,
                        owner != nullptr ? owner->reader : 0, read.ptr(), step});
  };
  if (owner == nullptr || record.field != nullptr) {
    if (record.items[0].use == Use::none) return;
    add_item(record.items[0], true, kept);
    steps_.push_back(footprint.step_to(record, 0));
    const auto step = static_cast<uint32_t>(steps_.size() - 1);
    if (owner != nullptr) {
      finish(Record::Kind::field, record.field->read, step);
      records_.back().descriptor = native_descriptor_of(record.field->read);
      return;
    }
    if (record.ask.is_valid()) return finish(Record::Kind::field, record.ask, step);
    return finish(Record::Kind::root, record.items[0].value, step);
  }
  const Contents contents = owner->layout->contents;
  if (expected_[record.owner].is_empty_dict) return;
  if (owner->use == Use::append && contents == Contents::sequence) return;
  if (owner->breadth != Breadth::listed_names) {
    for (const Footprint::Item& item : record.items) {
      if (item.value.is_valid()) add_item(item, item.use != Use::none, kept);
    }
    if (owner->breadth == Breadth::whole) {
      return finish(contents == Contents::dict ? Record::Kind::dict : Record::Kind::iterated,
                    owner->layout->iterate);
    }
    finish(Record::Kind::named, {});
  } else {
    for (const Footprint::Item& item : record.items) {
      if (item.use != Use::none) add_item(item, true, kept);
    }
  }
  for (const Footprint::Item& item : record.absent) add_item(item, true, kept);
  if (begin != items_.size()) finish(Record::Kind::listed, {});
}

class Guards::Check {
 public:
  struct Failure {
    const char* what = "";
    nb::object old_value, new_value;
    const Record* record = nullptr;
    const Item* item = nullptr;
    nb::object key;
    NodeId node = no_node;
  };

  explicit Check(Guards& guards) : guards_(guards), now_(guards.classes_) {
    held_.reserve(now_.size());
  }

  bool run(const nb::tuple& arguments) {
    for (const Record& record : guards_.records_) {
      failure.record = &record;
      if (!holds(record, arguments)) return false;
    }
    return are_distinct();
  }

  nb::list wanted() const {
    nb::list objects;
    for (const NodeId node : guards_.wanted_) objects.append(nb::handle(now_[node]));
    return objects;
  }

  Failure failure;

 private:
  bool fail(const char* what, nb::handle old_value, nb::handle new_value, const Item* item) {
    failure.what = what;
    failure.old_value = nb::borrow(old_value);
    failure.new_value = nb::borrow(new_value);
    failure.item = item;
    return false;
  }

  bool bind(NodeId node, PyObject* found, const Item& item) {
    const Expected& expected = guards_.expected_[node];
    if (found == nullptr || reinterpret_cast<PyObject*>(Py_TYPE(found)) != expected.type) {
      return fail("class", expected.type, found, &item);
    }
    if (now_[node] != nullptr) {
      if (now_[node] == found) return true;
      failure.node = node;
      return fail(expected.same != nullptr ? "identity" : "alias", expected.type, found, &item);
    }
    if (expected.same != nullptr && expected.same != found) {
      return fail("identity", expected.type, found, &item);
    }
    now_[node] = found;
    if (!expected.is_empty_dict) {
      // A query may let another thread run, which could free it.
      if (expected.same == nullptr) held_.push_back(nb::borrow(found));
    } else if (const Py_ssize_t size = PyDict_Size(found); size != 0) {
      return fail("length", nb::int_(0), nb::int_(size), &item);
    }
    return true;
  }

  bool value_holds(const Item& item, PyObject* found) {
    if (item.node != no_node) return bind(item.node, found, item);
    return item.value == found || is_same_value(item.value, found) ||
           fail("value", item.value, found, &item);
  }

  bool entry_holds(const Item& item, PyObject* key, PyObject* value) {
    if (item.key_node != no_node) return bind(item.key_node, key, item) && value_holds(item, value);
    if (item.key != key && !is_same_value(item.key, key))
      return fail("key", item.key, key, nullptr);
    return value_holds(item, value);
  }

  bool length_holds(size_t expected, size_t found) {
    return expected == found || fail("length", nb::int_(expected), nb::int_(found), nullptr);
  }

  bool listed_hold(std::span<const Item> items, PyObject* dict) {
    return std::ranges::all_of(items, [&](const Item& item) {
      return !item.is_followed || value_holds(item, PyDict_GetItem(dict, item.key));
    });
  }

  bool named_hold(std::span<const Item> items, PyObject* dict) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    Py_ssize_t at = 0;
    auto next = items.begin();
    if (PyDict_Size(dict) == std::ssize(items)) {
      for (; next != items.end() && PyDict_Next(dict, &at, &key, &value) != 0 && key == next->key;
           ++next) {
        if (next->is_followed && !value_holds(*next, value)) return false;
      }
      if (next == items.end()) return true;
    }
    // The names are others, or in another order. None of the new ones may be one that was read.
    if (!listed_hold(items, dict)) return false;
    for (at = 0; PyDict_Next(dict, &at, &key, &value) != 0;) {
      if (!PyUnicode_Check(key) || PySet_Contains(guards_.read_names_, key) == 0) continue;
      const auto is_it = [&](const Item& item) { return is_same_value(item.key, key); };
      if (std::ranges::find(items, key, &Item::key) != items.end()) continue;
      if (std::ranges::any_of(items, is_it)) continue;
      failure.key = nb::borrow(key);
      return fail("value", {}, value, nullptr);
    }
    return true;
  }

  bool dict_holds(std::span<const Item> items, PyObject* dict) {
    if (!length_holds(items.size(), PyDict_Size(dict))) return false;
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    Py_ssize_t at = 0;
    return std::ranges::all_of(items, [&](const Item& item) {
      return PyDict_Next(dict, &at, &key, &value) != 0 && entry_holds(item, key, value);
    });
  }

  bool iterated_hold(const Record& record, std::span<const Item> items, PyObject* owner) {
    if (!length_holds(items.size(), size_of_contents(owner))) return false;
    if (PyTuple_Check(owner) || PyList_Check(owner)) {
      const auto item_at = PyTuple_Check(owner) ? PyTuple_GetItem : PyList_GetItem;
      Py_ssize_t at = 0;
      return std::ranges::all_of(
          items, [&](const Item& item) { return value_holds(item, item_at(owner, at++)); });
    }
    if (items.empty()) return true;
    const std::vector<Entry> entries = read_contents(record.contents, record.read, owner);
    return length_holds(items.size(), entries.size()) &&
           std::ranges::equal(items, entries, [&](const Item& item, const Entry& entry) {
             return entry_holds(item, entry.key.ptr(), entry.value.ptr());
           });
  }

  bool entries_hold(Record::Kind kind, std::span<const Item> items, PyObject* dict) {
    if (kind == Record::Kind::listed) return listed_hold(items, dict);
    return kind == Record::Kind::named ? named_hold(items, dict) : dict_holds(items, dict);
  }

  // The dict's values are the same objects. An instance may have been given another class.
  bool bind_again(const Memo& memo) {
    for (const Held& held : memo.held) {
      if (held.emptiness.holds() && now_[held.node] == nullptr) {
        now_[held.node] = held.object;
      } else if (!bind(held.node, held.object, guards_.items_[held.item])) {
        return false;
      }
    }
    return true;
  }

  void remember(Memo& memo, const Record& record) const {
    memo.held.clear();
    for (uint32_t at = record.begin; at < record.end; ++at) {
      const Item& item = guards_.items_[at];
      for (const NodeId node : {item.key_node, item.node}) {
        if (node == no_node || (!item.is_followed && node == item.node)) continue;
        const bool is_empty = guards_.expected_[node].is_empty_dict && PyDict_Size(now_[node]) == 0;
        memo.held.push_back({now_[node], node, at, is_empty ? DictWatch(now_[node]) : DictWatch()});
      }
    }
  }

  bool holds_or_is_unchanged(const Record& record, std::span<const Item> items, PyObject* dict) {
    Memo& memo = guards_.memos_[&record - guards_.records_.data()];
    const bool is_same_dict = std::exchange(memo.dict, dict) == dict;
    if (is_same_dict && memo.watch.holds()) return bind_again(memo);
    memo.watch = {};
    // A dict that is new in each call is not worth a watch.
    const DictWatch watch = is_same_dict ? DictWatch(dict) : DictWatch();
    if (!entries_hold(record.kind, items, dict)) return false;
    if (watch.holds() && memo.dict == dict) {
      remember(memo, record);
      memo.watch = watch;
    }
    return true;
  }

  bool holds(const Record& record, const nb::tuple& arguments) {
    const auto items =
        std::span<const Item>(guards_.items_).first(record.end).subspan(record.begin);
    PyObject* const owner = record.owner == no_node ? nullptr : now_[record.owner];
    switch (record.kind) {
      case Record::Kind::arguments: return iterated_hold(record, items, arguments.ptr());
      case Record::Kind::root: return value_holds(items[0], record.read);
      case Record::Kind::field: {
        const nb::object& found = held_.emplace_back(record.descriptor != nullptr
                                                         ? read_descriptor(record.descriptor, owner)
                                                         : read_field(record.read, owner));
        return value_holds(items[0], found.ptr());
      }
      case Record::Kind::listed:
      case Record::Kind::named:
      case Record::Kind::dict: return holds_or_is_unchanged(record, items, owner);
      case Record::Kind::iterated: return iterated_hold(record, items, owner);
    }
    return false;
  }

  // Only the addresses that are new since the last call need looking up.
  bool are_distinct() {
    std::vector<NodeId> moved;
    for (size_t node = 0; node < now_.size(); ++node) {
      if (now_[node] == guards_.last_[node] || !guards_.expected_[node].is_distinct) continue;
      moved.push_back(static_cast<NodeId>(node));
      guards_.last_nodes_.erase(std::exchange(guards_.last_[node], nullptr));
    }
    for (const NodeId node : moved) {
      if (now_[node] == nullptr) continue;
      const auto [other, is_new] = guards_.last_nodes_.emplace(now_[node], node);
      if (!is_new) {
        failure.node = node;
        return fail("same", {}, nb::cast(path_to(guards_.steps_[other->second], guards_.steps_)),
                    nullptr);
      }
      guards_.last_[node] = now_[node];
    }
    return true;
  }

  Guards& guards_;
  std::vector<PyObject*> now_;
  std::vector<nb::object> held_;
};

nb::object Guards::check(const nb::tuple& arguments) {
  Check check(*this);
  return check.run(arguments) ? nb::object(check.wanted()) : nb::none();
}

nb::object Guards::explain(const nb::tuple& arguments, nb::handle missing) {
  Check check(*this);
  if (check.run(arguments)) return nb::none();
  Check::Failure& failure = check.failure;
  const Record& record = *failure.record;
  const std::string_view what = failure.what;
  const size_t at = failure.item != nullptr ? failure.item - &items_[record.begin] : 0;
  Step step = Step::to(no_node, Step::Style::root, nb::str("the arguments"));
  if (what == "same") {
    step = steps_[failure.node];
  } else if (record.kind == Record::Kind::arguments) {
    if (failure.item != nullptr) step.key = argument_labels_[at];
  } else if (record.kind == Record::Kind::root || record.kind == Record::Kind::field) {
    step = steps_[record.step];
  } else if (failure.item == nullptr && !failure.key.is_valid()) {
    step = steps_[record.owner];
  } else {
    const bool is_sequence = record.contents == Contents::sequence;
    const nb::object key = failure.item == nullptr ? failure.key
                           : is_sequence           ? nb::int_(at)
                                                   : nb::borrow(failure.item->key);
    step =
        Step::to(record.owner,
                 has_attributes_[record.owner] ? Step::Style::attribute : Step::Style::item, key);
  }
  if (what == "alias") failure.old_value = nb::cast(path_to(steps_[failure.node], steps_));
  const auto or_missing = [&](const nb::object& it) {
    return it.is_valid() ? it : nb::borrow(missing);
  };
  return nb::make_tuple(
      static_cast<double>(&record - records_.data()) / static_cast<double>(records_.size()),
      path_to(step, steps_), failure.item != nullptr ? failure.item->reader : record.reader,
      failure.what, or_missing(failure.old_value), or_missing(failure.new_value));
}

}  // namespace refold::python::state
