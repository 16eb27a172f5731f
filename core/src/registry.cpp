// The operator registry: a hash table whose chains only ever grow at the front, so that a lookup
// takes no lock and writes nothing. A built-in schema is parsed when it is first looked up.
#include "refold/core/registry.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <string>

#include "call.h"
#include "ops/family.h"
#include "refold/logging/error.h"
#include "refold/logging/printable.h"
#include "schema.h"

namespace refold {
namespace {

using detail::dotted_name;
using detail::Form;
using detail::TypeCode;
using detail::ValueType;

// What is known of an operator before its schema is parsed.
struct Registration {
  std::string name;
  std::string_view signature;
  Rule rule;
  Traits traits = Traits::none;
  Form form = Form::plain;
  HigherOrder higher_order = HigherOrder::no;
};

// An operator with all that it points to.
struct OwnedOperator {
  Operator op;
  detail::RuleEntry entry;
  detail::ParsedSchema parsed;
};

bool parameter_fits(TypeCode rule, TypeCode schema) {
  if (rule.value == ValueType::any) return true;
  // A rule for a list of integers also serves the overload that takes one.
  const bool same_depth =
      rule.list == schema.list || (rule.list && rule.value == ValueType::integer);
  return rule.value == schema.value && same_depth && (rule.optional || !schema.optional) &&
         (rule.optional_items || !schema.optional_items);
}

void require_rule_fits(const detail::Adapter& adapter, const detail::ParsedSchema& parsed) {
  const Schema& schema = parsed.schema;
  if (adapter.count > schema.parameters.size()) {
    throw UsageError("the rule of " + schema.name + " takes " + std::to_string(adapter.count) +
                     " arguments, but its schema has " + std::to_string(schema.parameters.size()));
  }
  for (size_t i = 0; i < adapter.count; ++i) {
    if (!parameter_fits(adapter.parameters[i], parsed.types[i])) {
      throw UsageError("the rule of " + schema.name + " has the wrong type for '" +
                       schema.parameters[i].type + ' ' + schema.parameters[i].name + "'");
    }
  }
}

// Changes the alias marks to those of the derived form.
Form derive_schema(Schema& schema, Form form) {
  if (form == Form::copy) {
    for (Return& result : schema.returns) result.alias_of = -1;
  } else if (form == Form::in_place) {
    REFOLD_CHECK(!schema.parameters.empty() && schema.returns.size() == 1);
    if (schema.returns[0].alias_of == 0) form = Form::in_place_view;
    schema.parameters[0].written = true;
    schema.returns[0].alias_of = 0;
  }
  return form;
}

std::unique_ptr<OwnedOperator> make_operator(const Registration& from, uint32_t index) {
  auto made = std::make_unique<OwnedOperator>();
  made->parsed = detail::parse_schema(from.name, from.signature);
  if (from.rule.adapter() != nullptr) {
    require_rule_fits(*from.rule.adapter(), made->parsed);
    made->op.rule = &made->entry;
  }
  made->op.index = index;
  made->op.schema = std::move(made->parsed.schema);
  made->entry = {from.rule, from.traits, derive_schema(made->op.schema, from.form),
                 std::move(made->parsed.types), detail::hidden_effects(from.name)};
  constexpr uint16_t effect_bits = static_cast<uint16_t>(Traits::uncacheable) - 1;
  made->op.effects = static_cast<Effects>(static_cast<uint16_t>(from.traits) & effect_bits);
  for (const detail::HiddenEffect& hidden : made->entry.hidden) made->op.effects |= hidden.effects;
  made->op.higher_order = from.higher_order;
  made->op.cacheable = !made->entry.has(Traits::uncacheable);
  return made;
}

}  // namespace

class detail::OperatorTable {
 public:
  // Never destroyed: operators are in use until the process ends.
  static OperatorTable& instance() {
    static OperatorTable* const table = [] {
      auto* built_in = new OperatorTable;
      ops::Registry registry(*built_in);
      ops::add_builtin_operators(registry);
      return built_in;
    }();
    return *table;
  }

  // Only while the table is being built, when no other thread can see it.
  void add_lazily(Registration registration) {
    require_free(registration.name);
    publish(entries_.emplace_back(std::move(registration), next_index()));
  }

  OpId add(Registration registration) {
    const std::lock_guard lock(changing_);
    require_free(registration.name);
    auto made = make_operator(registration, next_index());
    registration.signature = {};
    Entry& entry = entries_.emplace_back(std::move(registration), next_index());
    entry.op = &made->op;
    entry.owned = std::move(made);
    publish(entry);
    return &entry.owned->op;
  }

  OpId find(std::string_view name) {
    Entry* entry = find_entry(name);
    if (entry == nullptr) return nullptr;
    if (const OpId op = entry->op.load(std::memory_order_acquire)) return op;
    const std::lock_guard lock(changing_);
    return parsed(*entry);
  }

  std::vector<OpId> all() {
    const std::lock_guard lock(changing_);
    std::vector<OpId> operators;
    operators.reserve(entries_.size());
    for (Entry& entry : entries_) operators.push_back(parsed(entry));
    return operators;
  }

 private:
  struct Entry {
    Entry(Registration registration, uint32_t index)
        : registration(std::move(registration)), index(index) {}

    Registration registration;
    uint32_t index;
    Entry* next = nullptr;
    std::atomic<OpId> op = nullptr;
    std::unique_ptr<OwnedOperator> owned;
  };

  std::atomic<Entry*>& bucket(std::string_view name) {
    return buckets_[std::hash<std::string_view>()(name) % buckets_.size()];
  }

  Entry* find_entry(std::string_view name) {
    Entry* entry = bucket(name).load(std::memory_order_acquire);
    while (entry != nullptr && entry->registration.name != name) entry = entry->next;
    return entry;
  }

  void require_free(const std::string& name) {
    if (find_entry(name) != nullptr) throw UsageError(name + " is already registered");
  }

  uint32_t next_index() const {
    if (entries_.size() + 1 >= 1U << 24) throw LimitError("the limit is 2^24 operators");
    return static_cast<uint32_t>(entries_.size() + 1);
  }

  void publish(Entry& entry) {
    std::atomic<Entry*>& head = bucket(entry.registration.name);
    entry.next = head.load(std::memory_order_relaxed);
    head.store(&entry, std::memory_order_release);
  }

  // The caller holds `changing_`.
  static OpId parsed(Entry& entry) {
    if (!entry.owned) {
      entry.owned = make_operator(entry.registration, entry.index);
      entry.op.store(&entry.owned->op, std::memory_order_release);
    }
    return &entry.owned->op;
  }

  std::array<std::atomic<Entry*>, 4096> buckets_{};
  std::mutex changing_;
  std::deque<Entry> entries_;
};

namespace {

void add_built_in(detail::OperatorTable& table, std::string_view name, Registration entry,
                  ops::Also also) {
  const bool in_aten = name.find("::") == std::string_view::npos;
  const std::string full_name = in_aten ? std::string("aten.").append(name) : dotted_name(name);
  const size_t overload = full_name.size() - name.size() + std::min(name.find('.'), name.size());
  const auto add_form = [&](Form form, std::string_view suffix) {
    entry.name = full_name;
    if (!suffix.empty()) entry.name.insert(overload, suffix);
    entry.form = form;
    table.add_lazily(entry);
  };
  add_form(Form::plain, "");
  using enum ops::Also;
  if (also == in_place || also == in_place_and_copy) add_form(Form::in_place, "_");
  if (also == copy || also == in_place_and_copy) add_form(Form::copy, "_copy");
}

// The name and the signature.
std::pair<std::string_view, std::string_view> split_schema(std::string_view schema) {
  const size_t open = std::min(schema.find('('), schema.size());
  return {schema.substr(0, open), schema.substr(open)};
}

}  // namespace

void ops::Registry::add(const char* schema, Rule rule, Traits traits, Also also) {
  const auto [name, signature] = split_schema(schema);
  add_built_in(table_, name, {{}, signature, rule, traits}, also);
}

void ops::Registry::add(const char* schema, Rule rule, Also also) {
  add(schema, rule, Traits::none, also);
}

void ops::Registry::add(std::initializer_list<const char*> names, const char* signature, Rule rule,
                        Traits traits, Also also) {
  for (const char* name : names) add_built_in(table_, name, {{}, signature, rule, traits}, also);
}

void ops::Registry::add(std::initializer_list<const char*> names, const char* signature, Rule rule,
                        Also also) {
  add(names, signature, rule, Traits::none, also);
}

void ops::Registry::add_with_in_place(const std::string& name, const std::string& in_place_name,
                                      const char* signature, Rule rule) {
  table_.add_lazily({"aten." + name, signature, rule});
  add_in_place({in_place_name.c_str()}, signature, rule);
}

void ops::Registry::add_in_place(std::initializer_list<const char*> names, const char* signature,
                                 Rule rule) {
  for (const std::string name : names) {
    table_.add_lazily({"aten." + name, signature, rule, Traits::none, Form::in_place});
  }
}

void ops::Registry::add(const char* schema, HigherOrder kind) {
  const auto [name, signature] = split_schema(schema);
  add_built_in(table_, name, {.signature = signature, .higher_order = kind}, Also::none);
}

OpId register_operator(std::string_view schema, Rule rule, Traits traits) {
  const auto [written_name, signature] = split_schema(schema);
  const std::string name(detail::short_operator_name(dotted_name(written_name)));
  constexpr std::string_view letters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.";
  if (name.find('.') == std::string::npos || name.front() == '.' || name.back() == '.' ||
      name.find_first_not_of(letters) != std::string::npos) {
    throw UsageError("cannot register '" + printable(written_name) +
                     "': write a namespace and a name, as in mylib::gemm");
  }
  return detail::OperatorTable::instance().add({name, signature, rule, traits});
}

OpId find_operator(std::string_view name) {
  detail::OperatorTable& table = detail::OperatorTable::instance();
  if (const OpId op = table.find(detail::short_operator_name(name))) return op;
  if (name.find("::") != std::string_view::npos) {
    const std::string dotted = dotted_name(name);
    return dotted.find("::") == std::string::npos ? find_operator(dotted) : nullptr;
  }
  if (name.ends_with(".default")) return nullptr;
  return table.find(std::string(detail::short_operator_name(name)) + ".Tensor");
}

OpId get_operator(std::string_view name) {
  if (const OpId op = find_operator(name)) return op;
  throw NoRuleError(printable(detail::short_operator_name(name)) +
                    ": no such operator is registered; add it with refold::register_operator "
                    "(see docs/operators.md)");
}

std::vector<OpId> all_operators() {
  std::vector<OpId> operators = detail::OperatorTable::instance().all();
  std::ranges::sort(operators, {}, &Operator::name);
  return operators;
}

}  // namespace refold
