// Tells the call's own writes from those of other threads and of signal handlers.
//
// A container is compared with its last copy just before each write of the call's, and just after.
// What differs at the first look is another's doing, and at the second the call's own.
#include <nanobind/stl/string.h>

#include <algorithm>

#include "footprint.h"

namespace refold::python::state {
namespace {

using Values = tsl::robin_map<PyObject*, PyObject*>;

Values by_key(const std::vector<Entry>& entries) {
  Values values(entries.size() * 2);
  for (const Entry& entry : entries) values.emplace(entry.key.ptr(), entry.value.ptr());
  return values;
}

PyObject* value_at(const Values& values, nb::handle key) {
  const auto found = values.find(key.ptr());
  return found == values.end() ? nullptr : found->second;
}

bool contains(const std::vector<nb::object>& objects, nb::handle object) {
  return std::ranges::any_of(objects, [&](const nb::object& it) { return it.is(object); });
}

}  // namespace

std::vector<Entry> Footprint::read(const Record& record) const {
  const Node& owner = nodes_[record.owner];
  if (record.field != nullptr) return {{{}, read_field(record.field->read, owner.object)}};
  std::vector<Entry> entries =
      read_contents(owner.layout->contents, owner.layout->iterate, owner.object);
  if (!owner.is_attributes) return entries;
  for (Entry& entry : entries) {
    if (!entry.value.type().is(shield_class_)) continue;
    entry.value = nb::getattr(entry.value, "shadowed", nb::handle());
  }
  std::erase_if(entries, [](const Entry& entry) { return !entry.value.is_valid(); });
  return entries;
}

std::vector<Entry> Footprint::last_seen(const Record& record) {
  if (record.seen) return *record.seen;
  std::vector<Entry> entries;
  entries.reserve(record.items.size());
  for (const Item& item : record.items) entries.push_back({item.key, nb::borrow(item.shown())});
  return entries;
}

bool Footprint::is_unchanged(const Record& record, const std::vector<Entry>& now) const {
  const auto is_same = [&](const Entry& entry, nb::handle key, nb::handle value) {
    // An array's contents are read as new bytes each time.
    const bool is_copy = record.field != nullptr && value.is_valid() && PyBytes_Check(value.ptr());
    return entry.key.is(key) &&
           (is_copy ? is_same_value(entry.value.ptr(), value.ptr()) : entry.value.is(value));
  };
  if (record.seen) {
    return std::ranges::equal(now, *record.seen, [&](const Entry& a, const Entry& b) {
      return is_same(a, b.key, b.value);
    });
  }
  return std::ranges::equal(now, record.items, [&](const Entry& a, const Item& b) {
    return is_same(a, b.key, b.shown());
  });
}

// A write of the value that was there shows no difference, so only a guard on that value covers it.
bool Footprint::may_hide_a_write(const Record& record, const Item& item) const {
  const bool is_seen =
      record.field != nullptr ? record.is_rewritten : contains(record.own, item.key);
  return item.use == Use::write && (record.is_store_target || has_stored_anywhere_) && !is_seen;
}

// If the call has written the place already, it can no longer read what was there.
void Footprint::show_stand_in(uint32_t number, uint32_t at) {
  Record& record = records_[number];
  const Item& item = record.items[at];
  const std::vector<Entry> now = read(record);
  const bool is_there = item.key.is_valid() ? value_at(by_key(now), item.key) == item.value.ptr()
                                            : at < now.size() && now[at].value.is(item.value);
  if (!is_there || record.is_rewritten || contains(record.own, item.key)) return;
  const Node& owner = nodes_[record.owner];
  host_.attr("show_stand_in")(
      owner.object, owner.owner == no_node ? nb::none() : nodes_[owner.owner].object,
      record.field != nullptr ? record.field->described : owner.layout->described,
      item.key.is_valid() ? item.key : nb::int_(at), item.value, item.stand_in);
  if (!record.seen) return;
  for (Entry& entry : *record.seen) {
    const bool is_item =
        item.key.is_valid() ? entry.key.is(item.key) : &entry == &(*record.seen)[at];
    if (is_item) entry.value = item.stand_in;
  }
}

bool Footprint::is_read(const Record& record, nb::handle key) {
  const Breadth breadth = nodes_[record.owner].breadth;
  const auto is_followed = [&](const Item& item) {
    return item.use > Use::write && is_same_value(item.key.ptr(), key.ptr());
  };
  if (breadth == Breadth::whole) return true;
  if (!PyUnicode_Check(key.ptr())) return false;
  return (breadth == Breadth::used_names && name_for(key).use > Use::write) ||
         std::ranges::any_of(record.items, is_followed) ||
         std::ranges::any_of(record.absent, is_followed);
}

// What has not been read yet takes the new value as its first.
void Footprint::note_other_write(uint32_t number, nb::handle key, nb::handle value) {
  Record& record = records_[number];
  const bool was_own =
      std::erase_if(record.own, [&](const nb::object& it) { return it.is(key); }) > 0;
  if (was_own || is_read(record, key)) {
    const Step::Style style =
        nodes_[record.owner].is_attributes ? Step::Style::attribute : Step::Style::item;
    disturbed_ = path_to(Step::to(record.owner, style, key), steps_);
    return;
  }
  const auto found =
      std::ranges::find(record.items, key.ptr(), [](const Item& item) { return item.key.ptr(); });
  if (found != record.items.end()) {
    found->value = nb::borrow(value);
    return;
  }
  record.items.push_back({nb::borrow(key), nb::borrow(value)});
  if (nodes_[record.owner].breadth == Breadth::used_names && PyUnicode_Check(key.ptr())) {
    follow_named(number, static_cast<uint32_t>(record.items.size() - 1), key);
  }
}

// `owns(value)` says whether the call has put that value there. A removed one is null.
template <class Owns>
void Footprint::settle(uint32_t number, Owns owns) {
  Record& record = records_[number];
  if (record.owner == no_node || (record.field != nullptr && !record.field->is_writable)) return;
  const Node& owner = nodes_[record.owner];
  if (record.field == nullptr && owner.layout->match == Match::tuple) return;
  std::vector<Entry> now = read(record);
  if (is_unchanged(record, now)) return;
  const std::vector<Entry> before = last_seen(record);
  const auto note = [&](bool is_own) {
    (is_own ? record.is_written : record.has_other_writer) = true;
    if (is_own) record.writer = source_;
    own_write_count_ += is_own;
    return is_own;
  };
  if (record.field != nullptr) {
    record.is_rewritten = note(owns(now[0].value));
    if (!record.is_rewritten && record.items[0].use > Use::write) {
      disturbed_ = path_to(step_to(record, 0), steps_);
    } else if (!record.is_rewritten) {
      record.items[0].value = now[0].value;
    }
  } else if (owner.layout->contents == Contents::sequence) {
    const bool has_grown = now.size() > before.size() &&
                           std::equal(before.begin(), before.end(), now.begin(),
                                      [](auto& a, auto& b) { return a.value.is(b.value); });
    for (size_t at = before.size(); has_grown && at < now.size(); ++at) {
      if (note(owns(now[at].value))) record.own.push_back(now[at].value);
    }
    if (!has_grown) {
      const auto is_own = [&](const Entry& entry) { return owns(entry.value); };
      record.is_rewritten |= note(owns({}) || std::ranges::any_of(now, is_own));
    }
    if (record.has_other_writer && owner.use != Use::append) disturbed_ = path(record.owner);
  } else {
    const Values old_values = by_key(before);
    const Values new_values = by_key(now);
    bool has_differed = false;
    const auto differs = [&](const nb::object& key, nb::handle value) {
      has_differed = true;
      if (!note(owns(value))) return note_other_write(number, key, value);
      if (!contains(record.own, key)) record.own.push_back(key);
    };
    for (const Entry& entry : before) {
      if (value_at(new_values, entry.key) == nullptr) differs(entry.key, {});
    }
    for (const Entry& entry : now) {
      if (value_at(old_values, entry.key) != entry.value.ptr()) differs(entry.key, entry.value);
    }
    if (!has_differed && !note(owns({})) && owner.breadth == Breadth::whole) {
      disturbed_ = path(record.owner);
    }
  }
  record.seen = std::move(now);
}

// `owns` takes a record's number too.
template <class Owns>
void Footprint::settle_node(NodeId id, Owns owns) {
  const Node& node = nodes_[id];
  const auto settle_one = [&](size_t number) {
    const auto record = static_cast<uint32_t>(number);
    records_[record].is_store_target = true;
    settle(record, [&](nb::handle value) { return owns(record, value); });
  };
  if (node.contents >= 0) settle_one(node.contents);
  for (size_t at = 0; node.has_fields && at < node.layout->fields.size(); ++at) {
    settle_one(node.first_field + at);
  }
  if (node.attributes != no_node) settle_node(node.attributes, owns);
}

bool Footprint::is_own_unseen(uint32_t record, nb::handle value) {
  return nb::cast<bool>(host_.attr("is_own_write")(nodes_[records_[record].owner].object,
                                                   value.is_valid() ? value : nb::none()));
}

void Footprint::settle(NodeId id, bool is_own) {
  settle_node(id, [is_own](uint32_t, nb::handle) { return is_own; });
}

void Footprint::settle_unseen(NodeId id) {
  settle_node(id,
              [this](uint32_t record, nb::handle value) { return is_own_unseen(record, value); });
}

void Footprint::settle_all(bool is_own) {
  for (uint32_t number = 0; number < records_.size(); ++number) {
    settle(number, [is_own](nb::handle) { return is_own; });
  }
}

void Footprint::settle_all_unseen() {
  for (uint32_t number = 0; number < records_.size(); ++number) {
    settle(number, [&](nb::handle value) { return is_own_unseen(number, value); });
  }
}

nb::list Footprint::changes() const {
  const nb::object missing = host_.attr("missing");
  const auto or_missing = [&](nb::handle it) { return it.is_valid() ? nb::borrow(it) : missing; };
  nb::list rows;
  for (const Record& record : records_) {
    if (!record.is_written) continue;
    const Node& node = nodes_[record.owner];
    nb::list before;
    nb::list after;
    nb::list own;
    for (const Item& item : record.items) {
      before.append(nb::make_tuple(or_missing(item.key), or_missing(item.value),
                                   or_missing(item.shown()), item.use > Use::write));
    }
    for (const Entry& entry : last_seen(record)) {
      after.append(nb::make_tuple(or_missing(entry.key), or_missing(entry.value)));
    }
    for (const nb::object& it : record.own) own.append(it);
    const Step& step = steps_[record.owner];
    // A module's table is a dict in the module's own dict.
    const NodeId owner = step.style == Step::Style::table ? nodes_[step.parent].owner : node.owner;
    rows.append(nb::make_tuple(
        record.owner, node.object, owner == no_node ? nb::none() : nodes_[owner].object,
        record.field != nullptr ? record.field->described : node.layout->described, before, after,
        own, record.is_rewritten, record.has_other_writer,
        node.breadth == Breadth::whole && node.use != Use::append, record.writer));
  }
  return rows;
}

}  // namespace refold::python::state
