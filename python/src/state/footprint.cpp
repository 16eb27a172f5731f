// The walk. It goes breadth first, so that each object has its shortest path and depth is no limit.
#include "footprint.h"

#include <fmt/format.h>
#include <nanobind/stl/string.h>

#include <algorithm>

namespace refold::python::state {
namespace {

using Style = Step::Style;

// Equal tuples are alike to a program, so a short one is compared wherever it is met.
constexpr size_t longest_tuple_without_identity = 16;
constexpr int deepest_tuple_without_identity = 32;

bool is_number(nb::handle object) {
  return PyLong_CheckExact(object.ptr()) || PyFloat_Check(object.ptr());
}

}  // namespace

Footprint::Footprint(nb::object host, size_t limit)
    : host_(std::move(host)),
      shield_class_(host_.attr("shield_class")),
      registry_(host_.attr("registry")),
      limit_(limit) {}

void Footprint::close() { *this = Footprint(); }

const Layout& Footprint::layout_of(nb::handle object) {
  const nb::handle type = object.type();
  auto known = class_layouts_.find(type.ptr());
  if (known == class_layouts_.end()) {
    const Layout* const made = &layouts_.emplace_back(host_.attr("layout_of_class")(type));
    classes_.push_back(nb::borrow(type));
    known = class_layouts_.emplace(type.ptr(), made).first;
  }
  if (!known->second->is_per_object) return *known->second;
  return layouts_.emplace_back(host_.attr("layout_of_object")(object));
}

Footprint::Name& Footprint::name_for(nb::handle name) {
  if (PyObject* const number = PyDict_GetItem(name_numbers_.ptr(), name.ptr())) {
    return names_[PyLong_AsSize_t(number)];
  }
  name_numbers_[name] = names_.size();
  return names_.emplace_back();
}

NodeId Footprint::find(nb::handle object) const {
  const auto found = by_address_.find(object.ptr());
  return found == by_address_.end() ? no_node : found->second;
}

std::string Footprint::path_in(NodeId node, nb::handle key, bool is_field) const {
  const bool is_attribute = is_field || nodes_.at(node).is_attributes;
  return path_to(Step::to(node, is_attribute ? Style::attribute : Style::item, key), steps_);
}

nb::list Footprint::found_under(nb::handle name) {
  nb::list values;
  for (const auto& [record, at] : name_for(name).places) {
    if (const nb::object& value = records_[record].items[at].value) values.append(value);
  }
  return values;
}

bool Footprint::is_closed(nb::handle object) const {
  const NodeId id = find(object);
  return id != no_node && nodes_[id].layout->match == Match::identity &&
         nodes_[id].layout->fields.empty();
}

bool Footprint::is_in_table(NodeId node) const {
  const Step& step = steps_.at(node);
  return step.style == Style::item && steps_[step.parent].style == Style::table;
}

uint32_t Footprint::add_record(Record record) {
  records_.push_back(std::move(record));
  return static_cast<uint32_t>(records_.size() - 1);
}

void Footprint::count(size_t places, const Step& step) {
  if (followed_ + places <= limit_) return;
  host_.attr("refuse")(
      fmt::format("more than {} places of Python state, as in {}", limit_, path_to(step, steps_)));
}

NodeId Footprint::add_node(nb::handle object, const Layout& layout, Step step, uint32_t reader) {
  nodes_.push_back({.object = nb::borrow(object), .layout = &layout, .reader = reader});
  steps_.push_back(std::move(step));
  return static_cast<NodeId>(nodes_.size() - 1);
}

NodeId Footprint::reach(nb::handle object, Step step, Use use, uint32_t reader) {
  NodeId id = find(object);
  if (id == no_node) {
    if (PyType_Check(object.ptr())) step = Step::to(no_node, Style::root, object.attr("__name__"));
    id = add_node(object, layout_of(object), std::move(step), reader);
    by_address_.emplace(object.ptr(), id);
  }
  Node& node = nodes_[id];
  // To anything else, what an append does may depend on what is there, as to a bounded deque.
  const bool is_container = node.layout->contents != Contents::none;
  if (use == Use::append && is_container && !PyList_CheckExact(object.ptr())) use = Use::attributes;
  if (use > node.use) {
    node.use = use;
    node.reader = reader;
    if (use > Use::write) {
      node.breadth = object.is(registry_) ? Breadth::used_names : Breadth::whole;
    }
    unopened_.push_back(id);
  }
  return id;
}

NodeId Footprint::reach_attributes(nb::handle dict, Step step, Breadth breadth, uint32_t reader) {
  const NodeId id = reach(dict, std::move(step), Use::none, reader);
  Node& node = nodes_[id];
  node.is_attributes = true;
  read_once(id);
  if (breadth > node.breadth) {
    node.breadth = breadth;
    unopened_.push_back(id);
  }
  return id;
}

// A tuple cannot be written, so one that holds a stand-in is itself stood in for.
NodeId Footprint::reach_tuple(Item& item, const Layout& layout, Step step, bool may_stand_in,
                              int depth) {
  const NodeId id = add_node(item.value, layout, std::move(step), item.reader);
  by_address_.emplace(item.value.ptr(), id);
  nodes_[id].use = nodes_[id].opened_for = Use::any;
  nodes_[id].breadth = nodes_[id].opened_breadth = Breadth::whole;
  reach(item.value.type(), {}, Use::any, item.reader);
  open_fields(id);
  read_once(id);
  Record& record = records_[nodes_[id].contents];
  nb::list shown;
  bool has_stand_in = false;
  for (size_t at = 0; at < record.items.size(); ++at) {
    Item& inner = record.items[at];
    inner.use = Use::any;
    inner.reader = item.reader;
    follow_value(inner, step_to(record, at), may_stand_in, depth + 1);
    shown.append(inner.shown());
    has_stand_in |= inner.stand_in.is_valid();
  }
  if (has_stand_in) {
    item.stand_in = host_.attr("tuple_like")(item.value, shown);
    for (Item& inner : record.items) inner.stand_in.reset();
  }
  return id;
}

void Footprint::follow_value(Item& item, Step step, bool may_stand_in, int depth) {
  if (!item.value.is_valid()) return;
  if (item.node != no_node) {
    if (!nodes_[item.node].is_number && nodes_[item.node].layout->match != Match::tuple) {
      reach(item.value, {}, item.use, item.reader);
    }
    return;
  }
  count(1, step);
  ++followed_;
  const NodeId known = find(item.value);
  const Layout& layout = known != no_node ? *nodes_[known].layout : layout_of(item.value);
  if (layout.match == Match::value) {
    if (!may_stand_in || !is_number(item.value)) return;
    const NodeId next = static_cast<NodeId>(nodes_.size());
    nb::object made = host_.attr("stand_in")(path_to(step, steps_), item.value, next);
    if (made.is_none()) return;
    item.stand_in = std::move(made);
    item.node = add_node(item.value, layout, std::move(step), item.reader);
    nodes_[item.node].is_number = true;
  } else if (layout.match == Match::tuple && depth < deepest_tuple_without_identity &&
             static_cast<size_t>(PyTuple_Size(item.value.ptr())) <=
                 longest_tuple_without_identity) {
    item.node = reach_tuple(item, layout, std::move(step), may_stand_in, depth);
  } else {
    if (known == no_node && !PyType_Check(item.value.ptr())) {
      by_address_.emplace(item.value.ptr(), add_node(item.value, layout, step, item.reader));
    }
    item.node = reach(item.value, std::move(step), item.use, item.reader);
  }
}

Step Footprint::step_to(const Record& record, size_t at) const {
  if (record.owner == no_node) return Step::to(no_node, Style::root, record.label);
  if (record.field != nullptr) {
    const nb::handle label = record.field->label;
    // A closure's variable is known by its own name.
    if (PyTuple_Check(record.field->trigger.ptr())) return Step::to(no_node, Style::root, label);
    return Step::to(record.owner, label.is_none() ? Style::hidden : Style::attribute, label);
  }
  const nb::object& key = record.items[at].key;
  return Step::to(record.owner, nodes_[record.owner].is_attributes ? Style::attribute : Style::item,
                  key.is_valid() ? key : nb::int_(at));
}

void Footprint::follow(uint32_t number, uint32_t at, Use use, uint32_t reader) {
  Record& record = records_[number];
  if (use <= record.items[at].use) return;
  const Field* const field = record.field;
  const bool is_first_read = record.items[at].use <= Use::write;
  if (is_first_read && field != nullptr && !field->is_writable) {
    record.items[at].value = read_field(field->read, nodes_[record.owner].object);
  }
  Item& item = record.items[at];
  const bool may_vary =
      is_first_read && !record.has_other_writer && !may_hide_a_write(record, item);
  item.use = use;
  if (is_first_read) item.reader = reader;
  Step step = step_to(record, at);
  if (field != nullptr && field->role == Field::Role::globals) {
    item.node = reach_attributes(item.value, Step::to(no_node, Style::root, nb::str("")),
                                 Breadth::listed_names, reader);
    nodes_[item.node].is_same_object = true;
    return;
  }
  // What is only written needs no guard, unless the write turns out to change nothing.
  const bool is_cell = item.value.is_valid() && field != nullptr && !field->is_writable;
  if (use == Use::write && !is_cell) return;
  const bool is_mutable =
      record.owner != no_node &&
      (field != nullptr ? field->is_writable
                        : nodes_[record.owner].layout->match != Match::tuple &&
                              nodes_[record.owner].layout->contents != Contents::set);
  const bool had_stand_in = item.stand_in.is_valid();
  follow_value(item, std::move(step), is_mutable && may_vary);
  if (item.stand_in.is_valid() && !had_stand_in) show_stand_in(number, at);
}

void Footprint::follow_named(uint32_t record, uint32_t at, nb::handle name) {
  Name& known = name_for(name);
  known.places.emplace_back(record, at);
  follow(record, at, known.use, known.reader);
}

void Footprint::read_once(NodeId id) {
  Node& node = nodes_[id];
  if (node.contents >= 0) return;
  PyObject* const object = node.object.ptr();
  if (node.use != Use::append) count(size_of_contents(object), steps_[id]);
  Record record{.owner = id};
  std::vector<Entry> entries = read(record);
  record.items.reserve(entries.size());
  for (Entry& entry : entries) {
    record.items.push_back({std::move(entry.key), std::move(entry.value)});
  }
  node.contents = static_cast<int32_t>(add_record(std::move(record)));
}

void Footprint::open_contents(NodeId id) {
  read_once(id);
  const Node& node = nodes_[id];
  const auto number = static_cast<uint32_t>(node.contents);
  Record& record = records_[number];
  if (node.use == Use::append && node.layout->contents == Contents::sequence) return;
  if (node.breadth == Breadth::whole) count(record.items.size(), steps_[id]);
  for (uint32_t at = 0; at < record.items.size(); ++at) {
    if (node.breadth == Breadth::used_names) {
      if (PyUnicode_Check(record.items[at].key.ptr()))
        follow_named(number, at, record.items[at].key);
    } else if (node.breadth == Breadth::whole) {
      Item& item = record.items[at];
      if (item.key.is_valid() && item.key_node == no_node &&
          !PyUnicode_CheckExact(item.key.ptr())) {
        Item key{.key = {}, .value = item.key, .use = Use::any, .reader = node.reader};
        follow_value(key, Step::to(id, Style::item, {}), false);
        item.key_node = key.node;
      }
      follow(number, at, node.use == Use::append_to_items ? Use::append : Use::any, node.reader);
    }
  }
}

void Footprint::open_fields(NodeId id) {
  Node& node = nodes_[id];
  const bool is_first = !std::exchange(node.has_fields, true);
  if (is_first) {
    node.first_field = static_cast<int32_t>(records_.size());
    for (const Field& field : node.layout->fields) {
      const bool is_read_now = field.is_writable || field.role == Field::Role::attributes;
      add_record(
          {.owner = id,
           .field = &field,
           .items = {{{}, is_read_now ? read_field(field.read, node.object) : nb::object()}}});
    }
  }
  auto number = static_cast<uint32_t>(node.first_field);
  for (const Field& field : node.layout->fields) {
    Item& item = records_[number].items.front();
    if (field.role == Field::Role::attributes && item.value.is_valid()) {
      const bool is_whole = (node.layout->is_transparent && node.use == Use::any) ||
                            (opens_every_instance_ && node.layout->match == Match::structure);
      const Breadth breadth = is_whole                     ? Breadth::whole
                              : node.use == Use::qualifier ? Breadth::listed_names
                                                           : Breadth::used_names;
      item.use = Use::any;
      item.node = reach_attributes(item.value, {id, Style::hidden, {}}, breadth, node.reader);
      node.attributes = item.node;
      if (nodes_[item.node].owner == no_node) nodes_[item.node].owner = id;
    } else if (field.role == Field::Role::forwards) {
      follow(number, 0, node.use, node.reader);
    } else if (field.trigger.is_none()) {
      follow(number, 0, Use::any, node.reader);
    } else if (is_first) {
      follow_named(number, 0, field.trigger);
    }
    ++number;
  }
}

void Footprint::open(NodeId id) {
  Node& node = nodes_[id];
  if (node.use == node.opened_for && node.breadth == node.opened_breadth) return;
  node.opened_for = node.use;
  node.opened_breadth = node.breadth;
  const Layout& layout = *node.layout;
  const bool is_cell = !layout.fields.empty() && layout.fields[0].role == Field::Role::forwards;
  if (node.use == Use::write && !is_cell && !node.is_attributes) return;
  if (!layout.obstacle.empty()) {
    host_.attr("meet_opaque")(path(id), layout.obstacle, node.reader);
  }
  if (!node.has_fields) reach(node.object.type(), {}, Use::any, node.reader);
  open_fields(id);
  if (layout.contents != Contents::none) open_contents(id);
}

void Footprint::drain() {
  while (!unopened_.empty()) {
    const NodeId next = unopened_.front();
    unopened_.pop_front();
    open(next);
  }
}

nb::object Footprint::add_argument(nb::handle label, nb::handle object) {
  Item& item = arguments_.emplace_back(Item{{}, nb::borrow(object)});
  argument_labels_.push_back(nb::borrow(label));
  item.use = Use::any;
  item.reader = source_;
  follow_value(item, Step::to(no_node, Style::root, label), true);
  drain();
  return nb::borrow(item.shown());
}

void Footprint::add_root(nb::handle label, nb::handle object, Use use) {
  const NodeId known = find(object);
  if (known != no_node && nodes_[known].is_same_object && nodes_[known].use >= use) return;
  const uint32_t record =
      add_record({.label = nb::borrow(label), .items = {{{}, nb::borrow(object)}}});
  follow(record, 0, use, source_);
  if (const NodeId id = records_[record].items[0].node; id != no_node) {
    nodes_[id].is_same_object = true;
  }
  drain();
}

void Footprint::add_query(nb::handle label, nb::handle ask, nb::handle answer) {
  follow(add_record({.ask = nb::borrow(ask),
                     .label = nb::borrow(label),
                     .items = {{{}, nb::borrow(answer)}}}),
         0, Use::any, source_);
  drain();
}

void Footprint::use_name(nb::handle name, Use use) {
  Name& known = name_for(name);
  if (use <= known.use) return;
  if (known.use <= Use::write) known.reader = source_;
  known.use = use;
  for (const auto& [record, at] : std::vector(known.places)) follow(record, at, use, source_);
  drain();
}

void Footprint::note_reader(nb::handle name, nb::handle owner) {
  for (const auto& [record, at] : name_for(name).places) {
    const Node& holder = nodes_[records_[record].owner];
    const nb::object& object =
        holder.owner == no_node ? holder.object : nodes_[holder.owner].object;
    Item& item = records_[record].items[at];
    if (!object.type().is(owner.type()) || std::exchange(item.is_reader_sure, true)) continue;
    item.reader = source_;
    if (item.node != no_node) nodes_[item.node].reader = source_;
  }
}

void Footprint::use_global(nb::handle names, nb::handle name, Use use) {
  NodeId id = find(names);
  if (id == no_node || !nodes_[id].is_attributes) {
    const nb::str label("");
    const uint32_t root = add_record({.label = label, .items = {{{}, nb::borrow(names)}}});
    id = reach_attributes(names, Step::to(no_node, Style::root, label), Breadth::listed_names, 0);
    records_[root].items[0].node = id;
    records_[root].items[0].use = Use::any;
  }
  nodes_[id].is_same_object = true;
  const auto number = static_cast<uint32_t>(nodes_[id].contents);
  Record& record = records_[number];
  const auto position = [&] {
    const auto same = std::ranges::find(record.items, name.ptr(),
                                        [](const Item& item) { return item.key.ptr(); });
    if (same != record.items.end()) return same;
    return std::ranges::find_if(
        record.items, [&](const Item& item) { return is_same_value(item.key.ptr(), name.ptr()); });
  };
  auto found = position();
  // An import may have added or replaced it since the dict was read.
  PyObject* const now = PyDict_GetItem(names.ptr(), name.ptr());
  if (now != (found == record.items.end() ? nullptr : found->shown().ptr())) {
    settle_unseen(id);
    found = position();
  }
  if (found != record.items.end()) {
    follow(number, static_cast<uint32_t>(found - record.items.begin()), use, source_);
  } else if (use > Use::write && std::ranges::none_of(record.absent, [&](const Item& item) {
               return item.key.is(name);
             })) {
    record.absent.push_back({.key = nb::borrow(name), .value = {}, .use = use, .reader = source_});
  }
  drain();
}

void Footprint::open_attributes(nb::handle object) {
  const auto open_one = [&](const Node& node) {
    const NodeId dict = node.is_attributes ? find(node.object) : node.attributes;
    if (dict != no_node) {
      nodes_[dict].reader = source_;
      reach_attributes(nodes_[dict].object, {}, Breadth::whole, source_);
    }
    for (size_t at = 0; node.has_fields && at < node.layout->fields.size(); ++at) {
      if (node.layout->fields[at].is_writable) follow(node.first_field + at, 0, Use::any, source_);
    }
  };
  if (!object.is_valid()) {
    opens_every_instance_ = true;
    for (size_t id = 0; id < nodes_.size(); ++id) {
      if (nodes_[id].layout->match == Match::structure && !nodes_[id].is_attributes) {
        open_one(nodes_[id]);
      }
    }
  } else if (const NodeId id = find(object); id != no_node) {
    open_one(nodes_[id]);
  }
  drain();
}

void Footprint::pin(nb::handle object) {
  if (const NodeId id = find(object); id != no_node) nodes_[id].is_pinned = true;
}

}  // namespace refold::python::state
