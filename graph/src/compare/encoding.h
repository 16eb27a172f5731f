// The one encoding of a region, from which its hash, its comparison and its mismatches all come.
//
// A region is a sequence of fields, each one word. Values and storages are numbered in the order in
// which the region first meets them, so names and positions drop out, and two regions are equal
// exactly when their words are.
#pragma once

#include <tsl/robin_map.h>

#include <map>
#include <optional>

#include "compare/symbol_patterns.h"
#include "compare/word_table.h"
#include "refold/graph/observation.h"
#include "refold/graph/propagate.h"

namespace refold::detail {

enum class FieldKind : uint8_t {
  entry_settings,
  input_count,
  input_value,
  input_storage,
  op,
  settings,
  annotation,
  constant,
  list,
  wiring,
  body,
  result_count,
  result_value,
  result_storage,
  /// Follows a value whose symbols may be renamed, once for each.
  symbol,
  write,
  effects,
  /// Ends the nodes of a whole graph.
  output_count,
};

/// A word has its field's kind in this many low bits, and the payload above them.
inline constexpr int field_kind_bits = 5;

/// What a word stands for.
struct Field {
  FieldKind kind;
  /// `no_node` for a whole graph's inputs and outputs.
  NodeId node;
  /// Of the argument, result or output.
  uint32_t position;
  Operand operand;
};

struct Encoding {
  Words words;
  /// One for each word, if they are wanted.
  std::optional<std::vector<Field>> fields;
  /// The values that come from outside, in the order of their numbers.
  std::vector<ValueId> inputs;
};

/// Gives bodies one number if they are equal in all but what they are called with.
class BodyShapes {
 public:
  uint32_t number(const Program& program, GraphId body);

 private:
  std::map<const Graph*, uint32_t> numbers_;
  WordTable table_;
};

/// The values of a graph that is known only by its inputs; the rest are none.
std::vector<Argument> values_from_inputs(const Graph& graph, std::span<const Argument> inputs);

/// The differences that an encoding leaves out.
struct Leeway {
  /// Symbols are numbered in the order in which the region first meets them.
  bool renames_symbols = false;
  /// By node, the position of an operand that may be any number, or 0. Empty if none may.
  std::vector<uint8_t> free_numbers;
};

/// Encodes regions of one graph. All that it is given must outlive it.
class RegionEncoder {
 public:
  /// `values` is by `ValueId`. With `facts`, each node's results, writes and effects are fields
  /// too; without, they are taken to follow from its operator and arguments.
  RegionEncoder(BodyShapes& shapes, const Program& program, const Graph& graph,
                std::span<const Argument> values, const GraphFacts* facts, Leeway leeway = {});

  void whole(SettingsId entry_settings, Encoding& out);
  /// The nodes from `begin` up to `end`, with the inputs that they use and without outputs.
  void interval(uint32_t begin, uint32_t end, Encoding& out);

  const Program& program() const { return program_; }
  const Graph& graph() const { return graph_; }
  const GraphFacts* facts() const { return facts_; }
  const Leeway& leeway() const { return leeway_; }
  /// With replaced symbols substituted.
  Argument value(ValueId id) const {
    return program_.mode().shapes().canonical(values_[index(id)]);
  }
  /// The graph's storages are numbered from zero. `no_storage` for a value that is not a tensor.
  uint32_t storage(ValueId id) const { return entries_[index(id)].storage; }
  uint32_t storage(StorageId id) const;
  uint32_t storage_count() const { return static_cast<uint32_t>(storage_numbers_.size()); }

  static constexpr uint32_t no_storage = UINT32_MAX;

 private:
  /// A number that holds only during the encoding that has this serial.
  struct Number {
    uint32_t serial = 0;
    uint32_t number = 0;
  };
  struct ValueEntry {
    uint64_t word;
    uint32_t storage;
    Number local;
    const SymbolPattern* pattern = nullptr;
  };

  uint64_t word_of(const Argument& value) const;
  void start(Encoding& out);
  void put(const Field& field, uint64_t payload);
  void put_value(const Field& field, const ValueEntry& entry);
  void put_node(NodeId id);
  void put_operand(NodeId id, uint32_t position, Operand operand);
  void put_input(NodeId user, uint32_t position, ValueId input);
  void put_facts(NodeId id);
  uint32_t local_storage(uint32_t storage);

  BodyShapes& shapes_;
  const Program& program_;
  const Graph& graph_;
  std::span<const Argument> values_;
  const GraphFacts* facts_;
  Leeway leeway_;
  SymbolPatterns patterns_;
  std::vector<Number> symbol_numbers_;
  std::vector<ValueEntry> entries_;
  tsl::robin_map<uint64_t, uint32_t> storage_index_;
  std::vector<Number> storage_numbers_;

  Encoding* out_ = nullptr;
  uint32_t serial_ = 0;
  uint32_t results_seen_ = 0;
  uint32_t storages_seen_ = 0;
  uint32_t symbols_seen_ = 0;
};

}  // namespace refold::detail
