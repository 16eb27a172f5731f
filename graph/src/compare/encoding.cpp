#include "compare/encoding.h"

#include <bit>

namespace refold::detail {
namespace {

// Storage ids count up in twos, so this keeps neighbours close in the table.
uint64_t storage_key(StorageId id) { return static_cast<uint64_t>(id) >> 1; }

}  // namespace

uint32_t BodyShapes::number(const Program& program, GraphId body) {
  const Graph& graph = program.graph(body);
  if (const auto found = numbers_.find(&graph); found != numbers_.end()) return found->second;
  const std::vector<Argument> unknown(graph.value_count());
  Encoding encoding;
  RegionEncoder(*this, program, graph, unknown, nullptr).whole({}, encoding);
  return numbers_[&graph] = table_.intern(encoding.words);
}

std::vector<Argument> values_from_inputs(const Graph& graph, std::span<const Argument> inputs) {
  if (inputs.size() != graph.inputs().size())
    throw UsageError("a body needs one value for each of its inputs");
  std::vector<Argument> values(graph.value_count());
  for (size_t at = 0; at < inputs.size(); ++at) values[index(graph.inputs()[at])] = inputs[at];
  return values;
}

RegionEncoder::RegionEncoder(BodyShapes& shapes, const Program& program, const Graph& graph,
                             std::span<const Argument> values, const GraphFacts* facts,
                             Leeway leeway)
    : shapes_(shapes),
      program_(program),
      graph_(graph),
      values_(values),
      facts_(facts),
      leeway_(std::move(leeway)),
      patterns_(program.mode().shapes()) {
  entries_.reserve(values.size());
  if (facts != nullptr) storage_index_.reserve(values.size());
  for (const Argument& value : values) {
    uint32_t storage = no_storage;
    if (value.is_tensor()) {
      storage =
          storage_index_.try_emplace(storage_key(value.tensor().storage), storage_index_.size())
              .first->second;
    }
    const SymbolPattern* pattern = leeway_.renames_symbols ? patterns_.find(value) : nullptr;
    entries_.push_back(
        {pattern != nullptr ? word_of(pattern->text) : word_of(value), storage, {}, pattern});
  }
  if (leeway_.renames_symbols) symbol_numbers_.resize(program.mode().shapes().symbols().size());
  storage_numbers_.resize(storage_index_.size());
}

uint32_t RegionEncoder::storage(StorageId id) const {
  const auto found = storage_index_.find(storage_key(id));
  return found == storage_index_.end() ? no_storage : found->second;
}

uint64_t RegionEncoder::word_of(const Argument& value) const {
  if (value.is_none()) return 0;
  ShapeEnv& shapes = program_.mode().shapes();
  if (!value.is_tensor()) {
    return static_cast<uint32_t>(
        shapes.context().intern(value.is_symbolic_scalar() ? shapes.canonical(value) : value));
  }
  const MetaId meta = value.tensor().meta;
  return uint64_t{1} << 32 |
         static_cast<uint32_t>(is_symbolic(meta) ? shapes.canonical(meta) : meta);
}

void RegionEncoder::start(Encoding& out) {
  out.words.clear();
  out.inputs.clear();
  if (out.fields) out.fields->clear();
  out_ = &out;
  ++serial_;
  results_seen_ = storages_seen_ = symbols_seen_ = 0;
}

inline void RegionEncoder::put(const Field& field, uint64_t payload) {
  out_->words.push_back(payload << field_kind_bits | static_cast<uint64_t>(field.kind));
  if (out_->fields) [[unlikely]]
    out_->fields->push_back(field);
}

inline uint32_t RegionEncoder::local_storage(uint32_t storage) {
  if (storage == no_storage) return 0;
  Number& local = storage_numbers_[storage];
  if (local.serial != serial_) local = {serial_, ++storages_seen_};
  return local.number;
}

inline void RegionEncoder::put_value(const Field& field, const ValueEntry& entry) {
  put(field, entry.word);
  if (entry.pattern == nullptr) return;
  for (const uint32_t symbol : entry.pattern->symbols) {
    Number& local = symbol_numbers_[symbol];
    if (local.serial != serial_) local = {serial_, ++symbols_seen_};
    put({FieldKind::symbol, field.node, field.position, field.operand}, local.number);
  }
}

// Inputs have the odd numbers, and results the even ones.
void RegionEncoder::put_input(NodeId user, uint32_t position, ValueId input) {
  ValueEntry& entry = entries_[index(input)];
  entry.local = {serial_, static_cast<uint32_t>(2 * out_->inputs.size() + 1)};
  out_->inputs.push_back(input);
  put_value({FieldKind::input_value, user, position, input}, entry);
  put({FieldKind::input_storage, user, position, input}, local_storage(entry.storage));
}

inline void RegionEncoder::put_operand(NodeId id, uint32_t position, Operand operand) {
  switch (operand.kind()) {
    case Operand::Kind::constant:
      return put({FieldKind::constant, id, position, operand},
                 static_cast<uint32_t>(operand.constant()));
    case Operand::Kind::list:
      return put({FieldKind::list, id, position, operand}, operand.length());
    case Operand::Kind::graph:
      return put({FieldKind::body, id, position, operand},
                 shapes_.number(program_, operand.graph()));
    case Operand::Kind::value: break;
  }
  const Number local = entries_[index(operand.value())].local;
  const bool is_new = local.serial != serial_;
  put({FieldKind::wiring, id, position, operand},
      is_new ? 2 * out_->inputs.size() + 1 : local.number);
  if (is_new) put_input(id, position, operand.value());
}

void RegionEncoder::put_facts(NodeId id) {
  const Node& node = graph_.node(id);
  const NodeFacts& facts = facts_->node(id);
  for (uint32_t at = 0; at < node.result_count; ++at) {
    const ValueEntry& entry = entries_[index(node.result(at))];
    put_value({FieldKind::result_value, id, at, node.result(at)}, entry);
    put({FieldKind::result_storage, id, at, node.result(at)}, local_storage(entry.storage));
  }
  for (const StorageId written : facts_->written(id))
    put({FieldKind::write, id, 0, {}}, local_storage(storage(written)));
  put({FieldKind::effects, id, 0, {}},
      static_cast<uint64_t>(facts.effects) << 1 | uint64_t{facts.changed_metadata});
}

void RegionEncoder::put_node(NodeId id) {
  const Node& node = graph_.node(id);
  put({FieldKind::op, id, 0, {}}, std::bit_cast<uintptr_t>(node.op) >> 3);
  if (node.settings) put({FieldKind::settings, id, 0, {}}, static_cast<uint32_t>(*node.settings));
  if (node.annotation != ConstantId{})
    put({FieldKind::annotation, id, 0, node.annotation}, static_cast<uint32_t>(node.annotation));
  uint32_t position = 0;
  uint32_t items_left = 0;
  const uint32_t free_number = leeway_.free_numbers.empty() ? 0 : leeway_.free_numbers[index(id)];
  for (const Operand operand : graph_.operands(node)) {
    if (free_number != 0 && position == free_number) [[unlikely]] {
      put({FieldKind::constant, id, position, operand}, UINT32_MAX);
    } else {
      put_operand(id, position, operand);
    }
    items_left = operand.kind() == Operand::Kind::list ? operand.length()
                                                       : items_left - (items_left > 0 ? 1 : 0);
    if (items_left == 0) ++position;
  }
  put({FieldKind::result_count, id, 0, {}}, node.result_count);
  for (uint32_t at = 0; at < node.result_count; ++at) {
    const ValueId result = node.result(at);
    entries_[index(result)].local = {serial_, 2 * results_seen_++};
    // What was observed follows from the arguments, as a rule's results do.
    if (facts_ != nullptr || node.op->has_rule() || node.observation != nullptr) continue;
    const Argument* given = graph_.recorded(result);
    put({FieldKind::result_value, id, at, result}, given != nullptr ? word_of(*given) : 0);
  }
  if (facts_ != nullptr) put_facts(id);
}

void RegionEncoder::whole(SettingsId entry_settings, Encoding& out) {
  start(out);
  put({FieldKind::entry_settings, no_node, 0, {}}, static_cast<uint32_t>(entry_settings));
  put({FieldKind::input_count, no_node, 0, {}}, graph_.inputs().size());
  for (const ValueId input : graph_.inputs())
    put_input(no_node, static_cast<uint32_t>(out.inputs.size()), input);
  for (uint32_t node = 0; node < graph_.nodes().size(); ++node) put_node(NodeId{node});
  put({FieldKind::output_count, no_node, 0, {}}, graph_.outputs().size());
  uint32_t position = 0;
  for (const Operand output : graph_.outputs()) put_operand(no_node, position++, output);
}

void RegionEncoder::interval(uint32_t begin, uint32_t end, Encoding& out) {
  start(out);
  for (uint32_t node = begin; node < end; ++node) put_node(NodeId{node});
}

}  // namespace refold::detail
