// Reads the JSON of an `ExportedProgram` (torch/_export/serde/schema.py) into a `Program`.
//
// Recorded results are read at once only where no rule will apply, and otherwise when a rule has
// declined. The names and identifiers of bodies are not trusted: two copies become one graph only
// if they also read the same.
#include <fmt/format.h>

#include <algorithm>

#include "formats/pt2/constants.h"
#include "formats/pt2/metadata.h"
#include "formats/pt2/records.h"
#include "formats/pt2/references.h"
#include "formats/pt2/skeleton.h"
#include "formats/reading.h"
#include "ir/main_module.h"
#include "refold/graph/graph_writer.h"
#include "refold/graph/limits.h"
#include "refold/graph/verify.h"

namespace refold::pt2 {
namespace {

using detail::shown;

constexpr int64_t schema_major_version = 8;

bool read_alike(const Graph& a, const Graph& b) {
  const auto same_node = [&](const Node& x, const Node& y) {
    return x.op == y.op && x.result_count == y.result_count && x.annotation == y.annotation &&
           std::ranges::equal(a.operands(x), b.operands(y));
  };
  if (!std::ranges::equal(a.inputs(), b.inputs()) ||
      !std::ranges::equal(a.outputs(), b.outputs()) ||
      !std::ranges::equal(a.nodes(), b.nodes(), same_node)) {
    return false;
  }
  for (uint32_t value = 0; value < a.value_count(); ++value) {
    const Argument* x = a.recorded(ValueId{value});
    const Argument* y = b.recorded(ValueId{value});
    if (x == nullptr || y == nullptr       ? x != y
        : x->is_tensor() && y->is_tensor() ? x->tensor().meta != y->tensor().meta
                                           : *x != *y) {
      return false;
    }
  }
  return true;
}

std::string_view without_body_hash(std::string_view name) {
  const size_t last = name.find_last_not_of("0123456789abcdef");
  const bool has_hash = last != std::string_view::npos && name[last] == '_' &&
                        name.size() - last - 1 == body_hash_digits;
  return has_hash ? name.substr(0, last) : name;
}

/// What the graphs of one file share.
struct FileState {
  Program program;
  detail::ProgramSource& source;
  std::shared_ptr<RecordReader> records;
  LocationReader locations;
  ByName<OpId> operators;
  /// By the body's name and the records of its inputs.
  std::map<std::string, GraphId> bodies;
  std::string_view last_body_module;
  /// Set where rules often decline, so that the text form has the records too: under autocast, and
  /// with tensors that are not strided or are on a device that rules know little of.
  bool reads_all_records = false;
};

class GraphReader {
 public:
  /// `cut` has what was cut out of `json`.
  GraphReader(FileState& file, JsonObject json, size_t depth, const Skeleton& cut)
      : file_(file),
        context_(file.program.context()),
        json_(json),
        depth_(depth),
        cut_nodes_(cut.nodes),
        binder_(context_) {
    if (depth > Program::max_nesting) {
      detail::throw_past_limit("the nesting of bodies", Program::max_nesting, "max_nesting");
    }
    for (size_t kind = 0; kind < table_keys.size(); ++kind) {
      add_cut_records(cut.tables[kind], tables_[kind]);
      const std::optional<Json> table = find_field(json, table_keys[kind]);
      if (!table) continue;
      const auto entries = as<JsonObject>(*table, table_keys[kind]);
      tables_[kind].reserve(tables_[kind].size() + entries.size());
      for (const auto [name, record] : entries) tables_[kind].emplace(name, record);
    }
  }

  GraphId read(std::string_view name) && {
    graph_.set_name(file_.program.keep(name));
    const auto nodes = field<JsonArray>(json_, "nodes");
    const auto inputs = field<JsonArray>(json_, "inputs");
    const size_t node_count = cut_nodes_.size() + nodes.size();
    values_.reserve(node_count + inputs.size());
    graph_.reserve(node_count, node_count + inputs.size(), 3 * node_count);
    out_.facts.nodes.reserve(node_count);
    out_.facts.values.reserve(node_count + inputs.size());
    if (depth_ == 0) {
      file_.source.nodes.reserve(node_count);
      file_.source.values.reserve(node_count + inputs.size());
    }
    read_inputs(inputs);
    for (const std::string_view node : cut_nodes_) {
      read_node(node);
      if (std::exchange(is_node_viewed_, false))
        file_.source.documents.push_back(parser_.release());
    }
    for (const Json node : nodes) read_node(node);
    std::vector<Operand> outputs;
    try {
      for (const Json output : field<JsonArray>(json_, "outputs"))
        outputs.push_back(item(chosen(output, "an output")));
    } catch (const Error&) {
      detail::rethrow_at("the graph's outputs");
    }
    if (depth_ == 0) add_values_of_signatures(outputs);
    graph_.set_outputs(std::move(outputs));
    return add_to_program();
  }

 private:
  // Few records will be read, but none may be malformed. Most have the text of an earlier one.
  void add_cut_records(std::span<const Skeleton::Record> records, ByName<JsonPiece>& table) {
    ByName<bool> checked;
    table.reserve(records.size());
    for (const auto& [name, text] : records) {
      if (checked.emplace(text, true).second) parser_.parse(text);
      table.emplace(name, text);
    }
  }

  // A preserved module signature names values that must stay in the root, as outputs do. The writer
  // leaves these out again.
  void add_values_of_signatures(std::vector<Operand>& outputs) const {
    JsonArray modules;
    if (file_.source.exported.at_pointer("/graph_module/module_call_graph").get(modules) !=
        simdjson::SUCCESS)
      return;
    for (const Json module : modules) {
      for (const char* side : {"/signature/inputs", "/signature/outputs"}) {
        JsonArray arguments;
        if (module.at_pointer(side).get(arguments) != simdjson::SUCCESS) continue;
        for (const Json argument : arguments) {
          const Entry entry = chosen(argument, "a module's signature");
          const std::optional<Reference> reference = as_reference(entry.key, entry.value);
          if (reference && values_.contains(reference->name))
            outputs.emplace_back(values_.at(reference->name));
        }
      }
    }
  }

  GraphId add_to_program() {
    file_.last_body_module =
        detail::main_module(graph_, 0, static_cast<uint32_t>(graph_.nodes().size()));
    std::string key(graph_.name());
    for (const ValueId input : depth_ == 0 ? std::span<const ValueId>() : graph_.inputs()) {
      const std::optional<JsonPiece>& record = source_of(input).record;
      key += '\0' + (record ? simdjson::minify(parser_.parse(*record)) : "");
    }
    const auto earlier = file_.bodies.find(key);
    if (depth_ > 0 && earlier != file_.bodies.end() &&
        read_alike(file_.program.graph(earlier->second), graph_)) {
      return earlier->second;
    }
    const GraphId id = file_.program.add_graph(std::move(graph_));
    const Graph& added = file_.program.graph(id);
    for (uint32_t node = 0; node < added.nodes().size(); ++node) {
      file_.source.nodes[added.label(NodeId{node}).tag].graph = id;
    }
    return file_.bodies[key] = id;
  }

  Label new_label(std::string_view name, const SourceValue& value) {
    file_.source.values.push_back(value);
    return {file_.program.keep(name), file_.source.values.size() - 1};
  }

  Label new_label(const Reference& value) {
    if (value.name.empty()) throw FormatError("a value has an empty name");
    const ByName<JsonPiece>& table = tables_[static_cast<size_t>(value.kind)];
    const auto record = table.find(value.name);
    return new_label(
        value.name,
        {value.kind, record == table.end() ? std::nullopt : std::optional(record->second)});
  }

  void define(ValueId value) {
    const std::string_view name = graph_.label(value).name;
    if (!values_.emplace(name, value).second)
      throw FormatError(fmt::format("{} is defined twice", shown(name)));
  }

  const SourceValue& source_of(ValueId value) const {
    return file_.source.values[graph_.label(value).tag];
  }

  void read_record(ValueId value) {
    const SourceValue& source = source_of(value);
    if (source.record && source.kind != ValueKind::literal)
      graph_.record(value, file_.records->read(source));
  }

  template <class Read>
  void for_each_input(const Read& read) {
    for (const ValueId input : graph_.inputs()) {
      try {
        read(input);
      } catch (const Error&) {
        detail::rethrow_at("input " + shown(graph_.label(input).name));
      }
    }
  }

  void read_inputs(JsonArray inputs) {
    for (const Json input : inputs) {
      const Entry entry = chosen(input, "an input");
      if (const auto reference = as_reference(entry.key, entry.value)) {
        define(out_.add_input({new_label(*reference)}));
      } else {
        const Argument example = context_.constant(read_constant(entry, context_));
        out_.add_input({.label = new_label("", {ValueKind::literal, input}), .record = example});
      }
    }
    if (depth_ > 0) return;
    for_each_input([&](ValueId input) {
      if (!source_of(input).record) throw FormatError("the file does not record its metadata");
      file_.records->note_hints(source_of(input));
    });
    for_each_input([&](ValueId input) {
      read_record(input);
      const Argument& example = *graph_.recorded(input);
      if (!example.is_tensor()) return;
      const TensorMeta& meta = context_.meta(example.tensor().meta);
      file_.reads_all_records |=
          meta.layout != Layout::strided || meta.device.kind > DeviceKind::meta;
    });
  }

  Operand item(const Entry& entry) {
    if (const auto reference = as_reference(entry.key, entry.value)) {
      const auto found = values_.find(reference->name);
      if (found != values_.end()) return found->second;
      if (reference->kind != ValueKind::custom_obj)
        throw FormatError(fmt::format("{} is not defined before its use", shown(reference->name)));
      // An object that is no value is a pickled constant. Only its name says which one.
      file_.source.pickled_arguments.emplace_back(reference->name);
    }
    if (entry.key.starts_with("as_sym_") || entry.key == "as_optional_tensor")
      return item(chosen(entry.value, entry.key));
    if (entry.key != "as_graph") {
      const ConstantId constant = read_constant(entry, context_);
      has_wide_integer_ |= is_wide_integer(context_.constant(constant));
      return constant;
    }
    const auto fields = as<JsonObject>(entry.value, entry.key);
    const auto name = field<std::string_view>(fields, "name");
    is_node_viewed_ = true;
    try {
      return GraphReader(file_, field<JsonObject>(fields, "graph"), depth_ + 1, {})
          .read(without_body_hash(name));
    } catch (const FormatError&) {
      detail::rethrow_at("graph " + shown(name));
    }
  }

  // False if the argument is one item. What is nested is laid out flat, with its keys and lengths.
  bool append_items(const Entry& entry, size_t nesting) {
    if (nesting > limits::max_list_nesting) {
      detail::throw_past_limit("the nesting of an argument", limits::max_list_nesting,
                               "max_list_nesting");
    }
    const auto append_nested = [&](std::string_view label, const Entry& nested) {
      items_.emplace_back(context_.intern(Argument::bytes(label)));
      if (!append_items(nested, nesting + 1)) items_.push_back(item(nested));
      items_.emplace_back(context_.intern(Argument::bytes(nested.key)));
    };
    if (const std::string_view key = item_key(entry.key); !key.empty()) {
      for (const Json value : as<JsonArray>(entry.value, entry.key))
        items_.push_back(item(Entry{key, value}));
    } else if (entry.key == "as_nested_tensors") {
      for (const Json list : as<JsonArray>(entry.value, entry.key))
        append_nested("", Entry{"as_tensors", list});
    } else if (entry.key == "as_string_to_argument") {
      for (const auto [name, value] : as<JsonObject>(entry.value, entry.key))
        append_nested(name, chosen(value, name));
    } else {
      return false;
    }
    return true;
  }

  OpId find_target(std::string_view target) {
    const auto found = file_.operators.find(target);
    if (found != file_.operators.end()) return found->second;
    // A file spells every overload out, so `aten.add` must not be taken for `aten.add.Tensor`.
    const OpId op = find_operator(target);
    return file_.operators[file_.program.keep(target)] =
               op != nullptr && target.find(op->name()) != std::string_view::npos ? op : nullptr;
  }

  OpId read_call(JsonObject node) {
    const auto target = field<std::string_view>(node, "target");
    const OpId op = find_target(target);
    const HigherOrder kind = op != nullptr ? op->higher_order : HigherOrder::no;
    const bool outer_setting = file_.reads_all_records;
    file_.reads_all_records |= kind == HigherOrder::autocast;
    OpId with_effects = nullptr;
    binder_.clear();
    has_wide_integer_ = false;
    size_t position = 0;
    for (const Json input : field<JsonArray>(node, "inputs")) {
      const auto fields = as<JsonObject>(input, "an argument");
      const Entry entry = chosen(field<Json>(fields, "arg"), "arg");
      const bool is_second = position++ == 1;
      if (is_second && kind == HigherOrder::with_effects)
        with_effects = find_target(as<std::string_view>(entry.value, entry.key));
      if (is_second && kind == HigherOrder::invoke_subgraph &&
          (entry.key == "as_string" || entry.key == "as_none"))
        continue;
      // Python's own functions have no schema, so the names that they are given mean nothing.
      const bool is_by_position = op != nullptr && !target.starts_with("torch.ops.") &&
                                  field_or<int64_t>(fields, "kind", 1) != 2;
      const std::string_view name =
          is_by_position ? "" : field_or<std::string_view>(fields, "name", "");
      items_.clear();
      if (!append_items(entry, 0)) {
        binder_.add(name, item(entry));
      } else if (kind == HigherOrder::invoke_subgraph) {
        for (const Operand operand : items_) binder_.add("", operand);
      } else {
        binder_.add_list(name, items_);
      }
    }
    file_.reads_all_records = outer_setting;
    // No rule can take an integer that does not fit 64 bits, so the record must do.
    if (op == nullptr || (kind == HigherOrder::with_effects && with_effects == nullptr) ||
        (has_wide_integer_ && (kind == HigherOrder::no || kind == HigherOrder::with_effects))) {
      return binder_.bind_unknown(target);
    }
    binder_.bind(with_effects != nullptr ? *with_effects : *op, with_effects != nullptr ? 2 : 0);
    return op;
  }

  void read_result(const Entry& entry, Json whole) {
    if (const auto reference = as_reference(entry.key, entry.value)) {
      results_.push_back({new_label(*reference)});
    } else if (const std::string_view key = item_key(entry.key); !key.empty()) {
      for (const Json value : as<JsonArray>(entry.value, entry.key))
        read_result(Entry{key, value}, value);
    } else if (entry.key == "as_optional_tensor") {
      read_result(chosen(entry.value, entry.key), whole);
    } else {
      is_node_viewed_ = true;
      results_.push_back({new_label("", {ValueKind::literal, whole})});
    }
  }

  static std::string name_for_errors(JsonObject node, size_t position) {
    std::string_view name;
    std::string_view target;
    std::ignore = node["target"].get(target);
    for (const char* place :
         {"/name", "/outputs/0/as_tensor/name", "/outputs/0/as_sym_int/as_name"}) {
      if (node.at_pointer(place).get(name) == simdjson::SUCCESS)
        return fmt::format("node {} ({})", shown(name), target);
    }
    return fmt::format("node {} ({})", position, target);
  }

  // A marked call is made outside the module that it runs, and only its own copy of the body tells.
  void name_call_after_body(Graph::NewNode& node) {
    if (file_.last_body_module.empty() ||
        (node.location != nullptr && !node.location->module.empty()))
      return;
    Location location = node.location != nullptr ? *node.location : Location();
    location.module = file_.last_body_module;
    node.location = file_.program.keep(location);
  }

  void read_node(const JsonPiece& piece) {
    const auto json = as<JsonObject>(parser_.parse(piece), "a node");
    if (file_.source.nodes.size() == limits::max_nodes) {
      detail::throw_past_limit("the number of nodes", limits::max_nodes, "max_nodes");
    }
    const size_t position = graph_.nodes().size();
    try {
      Graph::NewNode node{.op = read_call(json), .operands = binder_.operands()};
      node.label.tag = file_.source.nodes.size();
      file_.source.nodes.push_back({piece, {}, NodeId{static_cast<uint32_t>(position)}});
      const auto outputs = field<JsonArray>(json, "outputs");
      if (outputs.size() != 1 || node.op->higher_order != HigherOrder::no) {
        node.label.name = file_.program.keep(field_or<std::string_view>(json, "name", ""));
      }
      if (const auto metadata = find_field(json, "metadata"))
        node.location = file_.locations.read(as<JsonObject>(*metadata, "metadata"), file_.program);
      if (const std::string annotation = read_annotation(json); !annotation.empty())
        node.annotation = context_.intern(std::string_view(annotation));
      if (node.op->higher_order == HigherOrder::invoke_subgraph) name_call_after_body(node);
      results_.clear();
      for (const Json output : outputs) read_result(chosen(output, "a result"), output);
      const Node& added = out_.append(node, results_);

      const bool needs_record = !node.op->has_rule() || open_scopes_ > 0 || file_.reads_all_records;
      for (uint32_t at = 0; at < added.result_count; ++at) {
        const ValueId result = added.result(at);
        if (!graph_.label(result).name.empty()) define(result);
        // A size that is made from such an integer may not fit either, so it is read late.
        if (needs_record && (!has_wide_integer_ || source_of(result).kind == ValueKind::tensor))
          read_record(result);
      }
      if (has(node.op->effects, Effects::opens_scope)) ++open_scopes_;
      if (has(node.op->effects, Effects::closes_scope) && open_scopes_ > 0) --open_scopes_;
    } catch (const Error&) {
      detail::rethrow_at(name_for_errors(json, position));
    }
  }

  FileState& file_;
  Context& context_;
  JsonObject json_;
  size_t depth_;
  std::span<const std::string_view> cut_nodes_;
  JsonParser parser_;
  // The source has a part of the node that is being read, which must therefore stay parsed.
  bool is_node_viewed_ = false;
  detail::CallBinder binder_;
  detail::GraphWriter out_;
  Graph& graph_ = out_.graph;
  std::vector<detail::GraphWriter::NewValue> results_;
  std::array<ByName<JsonPiece>, table_keys.size()> tables_;
  ByName<ValueId> values_;
  std::vector<Operand> items_;
  int open_scopes_ = 0;
  // Among the arguments of the node that is being read.
  bool has_wide_integer_ = false;
};

void check_schema_version(JsonObject exported) {
  // The first exports have one number for it.
  int64_t major = 0;
  std::string stated;
  if (exported["schema_version"].get(major) == simdjson::SUCCESS) {
    stated = std::to_string(major);
  } else {
    const auto version = field<JsonObject>(exported, "schema_version");
    major = field<int64_t>(version, "major");
    stated = fmt::format("{}.{}", major, field_or<int64_t>(version, "minor", 0));
  }
  if (major == schema_major_version) return;
  const bool is_new = major > schema_major_version;
  throw FormatError(fmt::format(
      "schema version {} is too {}: this refold reads version {}; {}", stated,
      is_new ? "new" : "old", schema_major_version,
      is_new ? "upgrade refold, or export the model again with an earlier PyTorch, such as 2.14"
             : "export the model again with PyTorch 2.10 or later"));
}

}  // namespace

Program read_json(PaddedText text, FakeMode& mode, std::shared_ptr<detail::ProgramSource> source) {
  const std::string_view whole =
      detail::without_byte_order_mark(source->text.emplace(std::move(text)).view());
  const std::optional<Skeleton> skeleton = skeleton_of(whole);
  JsonParser parser;
  const Json root =
      skeleton ? parser.parse(PaddedText(skeleton->rest).view()) : parser.parse(whole);
  source->documents.push_back(parser.release());
  if (root.get(source->exported) != simdjson::SUCCESS ||
      !(find_field(source->exported, "graph_module") ||
        find_field(source->exported, "schema_version"))) {
    throw FormatError("this JSON is not an exported program; save one with torch.export.save");
  }
  check_schema_version(source->exported);
  return detail::read_or_roll_back(mode, [&] {
    FileState file{
        Program(mode), *source,
        std::make_shared<RecordReader>(mode, find_field(source->exported, "range_constraints"))};
    const auto graph =
        field<JsonObject>(field<JsonObject>(source->exported, "graph_module"), "graph");
    const Skeleton nothing;
    file.program.set_root(GraphReader(file, graph, 0, skeleton ? *skeleton : nothing).read(""));
    verify(file.program);
    file.program.set_late_records(
        [source, records = file.records](Tag tag) -> std::optional<Argument> {
          if (tag >= source->values.size() || !source->values[tag].record) return std::nullopt;
          return records->read_late(source->values[tag]);
        });
    file.program.set_source(std::move(source));
    return file.program;
  });
}

}  // namespace refold::pt2
