#include "compare/difference.h"

#include <fmt/format.h>

#include <algorithm>

#include "refold/graph/compare.h"

namespace refold::detail {
namespace {

struct NamedProperty {
  std::string name;
  std::string value;
  Property property = Property::other;

  bool operator==(const NamedProperty&) const = default;
};
using Properties = std::vector<NamedProperty>;

std::string python_bool(bool value) { return value ? "True" : "False"; }

Properties properties(const Settings& settings) {
  const auto lower = [](std::optional<DType> dtype) {
    return dtype ? std::string(to_string(*dtype)) : "off";
  };
  return {{"grad_enabled", python_bool(settings.grad_enabled)},
          {"inference_mode", python_bool(settings.inference_mode)},
          {"autocast_cpu", lower(settings.autocast_cpu)},
          {"autocast_cuda", lower(settings.autocast_cuda)},
          {"default_dtype", std::string(to_string(settings.default_dtype))},
          {"default_device", to_string(settings.default_device)},
          {"allow_data_dependent_sizes", python_bool(settings.allow_data_dependent_sizes)},
          {"evaluate_constants", python_bool(settings.evaluate_constants)}};
}

Properties properties(const TensorMeta& meta, const ShapeEnv& shapes) {
  Properties all{{"dtype", std::string(to_string(meta.dtype)), Property::dtype},
                 {"device", to_string(meta.device), Property::device},
                 {"layout", std::string(to_string(meta.layout))},
                 {"rank", std::to_string(meta.sizes.size()), Property::size}};
  for (size_t d = 0; d < meta.sizes.size(); ++d)
    all.push_back({fmt::format("size {}", d), shapes.to_string(meta.sizes[d]), Property::size});
  for (size_t d = 0; d < meta.sizes.size(); ++d)
    all.push_back(
        {fmt::format("stride {}", d), shapes.to_string(meta.strides[d]), Property::strides});
  all.insert(all.end(),
             {{"offset", shapes.to_string(meta.offset), Property::offset},
              {"requires_grad", python_bool(meta.requires_grad), Property::requires_grad},
              {"conjugate", python_bool(meta.conjugate)},
              {"negative", python_bool(meta.negative)},
              {"inference", python_bool(meta.inference)}});
  return all;
}

/// One side of a difference.
class FieldView {
 public:
  FieldView(const DescribedRegion& region, size_t at)
      : region_(region),
        graph_(region.encoder.graph()),
        at_(at),
        field_((*region.encoding.fields)[at]) {}

  const Field& field() const { return field_; }
  FieldKind kind() const { return field_.kind; }
  const Program& program() const { return region_.encoder.program(); }
  const ShapeEnv& shapes() const { return program().mode().shapes(); }
  uint64_t payload() const { return region_.encoding.words[at_] >> field_kind_bits; }
  bool is_operand() const { return kind() >= FieldKind::constant && kind() <= FieldKind::body; }
  bool is_input() const {
    return kind() == FieldKind::input_value || kind() == FieldKind::input_storage ||
           (kind() == FieldKind::symbol && graph_.producer(field_.operand.value()) != field_.node);
  }

  MismatchSide side() const {
    MismatchSide side = side_of(graph_, nearest_node());
    if (is_input()) {
      side.node = name(field_.operand.value());
      side.tag = graph_.label(field_.operand.value()).tag;
    }
    return side;
  }

  std::string op_name() const {
    return field_.node == no_node ? "the end of the region"
                                  : std::string(graph_.node(field_.node).op->name());
  }

  std::string argument_path() const {
    if (field_.node == no_node) return fmt::format("output {}", field_.position);
    const std::vector<Parameter>& parameters = graph_.node(field_.node).op->schema.parameters;
    const bool is_named =
        field_.position < parameters.size() && !parameters[field_.position].name.empty();
    return fmt::format(
        "{}, argument {}", op_name(),
        is_named ? parameters[field_.position].name : std::to_string(field_.position));
  }

  std::string operand_text() const {
    const Operand operand = field_.operand;
    switch (kind()) {
      case FieldKind::constant:
        return to_string(program().context().constant(operand.constant()), shapes());
      case FieldKind::list: return fmt::format("a list of {}", operand.length());
      case FieldKind::body:
        return fmt::format("the body {}", program().graph(operand.graph()).name());
      case FieldKind::wiring:
        return fmt::format("{} ({} {})", name(operand.value()),
                           payload() % 2 == 1 ? "input" : "result", payload() / 2);
      default: return "absent";
    }
  }

  std::string annotation_text() const {
    const Argument annotation = kind() == FieldKind::annotation
                                    ? program().context().constant(field_.operand.constant())
                                    : Argument();
    return annotation.kind() == ArgumentKind::string ? std::string(annotation.text())
                                                     : to_string(annotation, shapes());
  }

  Argument value() const {
    const ValueId id = field_.operand.value();
    if (kind() == FieldKind::input_value || region_.encoder.facts() != nullptr)
      return region_.encoder.value(id);
    return graph_.recorded(id) != nullptr ? *graph_.recorded(id) : Argument();
  }

  // Of a tensor. A size that depends on data has none.
  std::vector<std::optional<int64_t>> example_sizes() const {
    ShapeEnv& own = program().mode().shapes();
    std::vector<std::optional<int64_t>> sizes;
    for (const SymInt size : program().context().meta(value().tensor().meta).sizes)
      sizes.push_back(own.hint(own.size(size)));
    return sizes;
  }

  std::string storage_text() const {
    const std::vector<Field>& fields = *region_.encoding.fields;
    for (size_t earlier = 0; earlier < at_; ++earlier) {
      const bool is_storage = fields[earlier].kind == FieldKind::input_storage ||
                              fields[earlier].kind == FieldKind::result_storage;
      if (is_storage && region_.encoding.words[earlier] >> field_kind_bits == payload()) {
        return "shared with " + name(fields[earlier].operand.value());
      }
    }
    return "its own";
  }

  std::string effects_text() const {
    if (kind() == FieldKind::write) return "writes the storage " + storage_text();
    std::string text;
    uint64_t bits = payload();
    for (const char* effect :
         {"changes metadata", "random", "ordered", "opens a scope", "closes a scope", "unknown"}) {
      if ((bits & 1) != 0) text += (text.empty() ? "" : ", ") + std::string(effect);
      bits >>= 1;
    }
    return text.empty() ? "none" : text;
  }

  // A node without settings of its own has those that its region was entered with.
  Settings settings() const {
    const bool has_own = kind() == FieldKind::settings || kind() == FieldKind::entry_settings;
    if (!has_own && region_.encoder.facts() != nullptr) {
      return program().context().settings(region_.encoder.facts()->node(field_.node).settings);
    }
    return program().context().settings(
        SettingsId(has_own ? payload() : region_.encoding.words[0] >> field_kind_bits));
  }

 private:
  std::string name(ValueId value) const {
    const std::string_view given = graph_.label(value).name;
    return given.empty() ? fmt::format("%{}", index(value)) : std::string(given);
  }

  // For an input or output of a whole graph, the node that first uses or makes it.
  NodeId nearest_node() const {
    if (field_.node != no_node || graph_.nodes().empty()) return field_.node;
    if (kind() < FieldKind::op) {
      for (const Field& use : *region_.encoding.fields) {
        if (use.kind == FieldKind::wiring && use.operand == field_.operand && use.node != no_node)
          return use.node;
      }
      return NodeId{0};
    }
    const NodeId producer =
        field_.operand.is_value() ? graph_.producer(field_.operand.value()) : no_node;
    return producer != no_node ? producer
                               : NodeId{static_cast<uint32_t>(graph_.nodes().size() - 1)};
  }

  const DescribedRegion& region_;
  const Graph& graph_;
  size_t at_;
  Field field_;
};

class FieldPair {
 public:
  FieldPair(FieldView left, FieldView right) : left_(left), right_(right) {}

  Difference explain() const {
    using enum FieldKind;
    if (either(settings))
      return by_property(MismatchKind::settings, left_.op_name() + ", ",
                         properties(left_.settings()), properties(right_.settings()));
    if (either(annotation))
      return made(MismatchKind::settings, left_.op_name() + ", annotation",
                  &FieldView::annotation_text);
    if (left_.kind() == body && right_.kind() == body) return in_bodies();
    if (left_.is_operand() || right_.is_operand()) {
      const bool is_constant = left_.kind() == constant && right_.kind() == constant;
      return made(is_constant ? MismatchKind::constant : MismatchKind::wiring,
                  (left_.is_operand() ? left_ : right_).argument_path(), &FieldView::operand_text);
    }
    if (either(op)) return made(MismatchKind::op, "operator", &FieldView::op_name);
    if (either(write) || either(effects))
      return made(MismatchKind::effects, left_.op_name() + ", effects", &FieldView::effects_text);
    switch (left_.kind()) {
      case entry_settings:
        return by_property(MismatchKind::settings, "settings, ", properties(left_.settings()),
                           properties(right_.settings()));
      case input_count: return counts("number of inputs");
      case result_count: return counts(left_.op_name() + ", number of results");
      case input_value:
      case symbol:
      case result_value: return in_values();
      case input_storage:
      case result_storage:
        return made(MismatchKind::aliasing, value_path() + ", storage", &FieldView::storage_text);
      default: return counts("number of outputs");
    }
  }

 private:
  bool either(FieldKind kind) const { return left_.kind() == kind || right_.kind() == kind; }

  Difference made(MismatchKind kind, std::string path, std::string left, std::string right) const {
    Difference mismatch{{kind, std::move(path), left_.side(), right_.side()}};
    mismatch.left.value = std::move(left);
    mismatch.right.value = std::move(right);
    return mismatch;
  }
  Difference made(MismatchKind kind, std::string path,
                  std::string (FieldView::*text)() const) const {
    return made(kind, std::move(path), (left_.*text)(), (right_.*text)());
  }

  Difference counts(std::string path) const {
    return made(MismatchKind::wiring, std::move(path), std::to_string(left_.payload()),
                std::to_string(right_.payload()));
  }

  Difference by_property(MismatchKind kind, const std::string& path, const Properties& left,
                         const Properties& right) const {
    const auto [a, b] = std::ranges::mismatch(left, right);
    if (a == left.end() || b == right.end())
      return made(kind, path + "origin", "as entered", "set again");
    Difference difference = made(kind, path + a->name, a->value, b->value);
    difference.property = a->property;
    return difference;
  }

  std::string value_path() const {
    if (left_.is_input()) return "input " + left_.side().node;
    return fmt::format("{}, result {}", left_.op_name(), left_.field().position);
  }

  Difference in_values() const {
    const Argument a = left_.value();
    const Argument b = right_.value();
    if (!a.is_tensor() || !b.is_tensor()) {
      return made(MismatchKind::metadata, value_path() + ", value", to_string(a, left_.shapes()),
                  to_string(b, right_.shapes()));
    }
    // Symbols are compared by their place among the declarations, so one side names both.
    const Context& context = left_.program().context();
    const Properties left = properties(context.meta(a.tensor().meta), left_.shapes());
    const Properties right = properties(context.meta(b.tensor().meta), right_.shapes());
    Difference difference =
        left != right ? by_property(MismatchKind::metadata, value_path() + ", ", left, right)
                      : made(MismatchKind::metadata, value_path() + ", order of symbols",
                             to_string(a, left_.shapes()), to_string(b, right_.shapes()));
    if ((left == right || difference.property == Property::size) &&
        left_.example_sizes() == right_.example_sizes())
      difference.property = Property::symbol;
    return difference;
  }

  Difference in_bodies() const {
    const Graph& a = left_.program().graph(left_.field().operand.graph());
    const Graph& b = right_.program().graph(right_.field().operand.graph());
    const std::vector<Argument> unknown(std::max(a.value_count(), b.value_count()));
    std::optional<Difference> inner =
        first_mismatch({left_.program(), a, unknown}, {right_.program(), b, unknown});
    REFOLD_CHECK(inner.has_value());
    inner->path = fmt::format("{} > {}", left_.side().node, inner->path);
    return *inner;
  }

  FieldView left_;
  FieldView right_;
};

}  // namespace

MismatchSide side_of(const Graph& graph, NodeId node) {
  if (node == no_node) return {};
  const Location* location = graph.node(node).location;
  return {.node = std::string(graph.display_name(node)),
          .module = location != nullptr ? std::string(location->module) : "",
          .source = location != nullptr ? std::string(location->source) : "",
          .tag = graph.label(node).tag};
}

Difference explain(const DescribedRegion& left, size_t left_at, const DescribedRegion& right,
                   size_t right_at) {
  return FieldPair({left, left_at}, {right, right_at}).explain();
}

std::optional<Difference> first_mismatch(const EnteredGraph& left, const EnteredGraph& right) {
  if (&left.program.context() != &right.program.context())
    throw UsageError("only graphs of one Context can be compared");
  BodyShapes shapes;
  RegionEncoder left_encoder(shapes, left.program, left.graph, left.values, left.facts);
  RegionEncoder right_encoder(shapes, right.program, right.graph, right.values, right.facts);
  DescribedRegion a{left_encoder};
  DescribedRegion b{right_encoder};
  left_encoder.whole(left.settings, a.encoding);
  right_encoder.whole(right.settings, b.encoding);
  const auto [in_a, in_b] = std::ranges::mismatch(a.encoding.words, b.encoding.words);
  // The outputs come last and are counted, so neither encoding can be the start of the other.
  if (in_a == a.encoding.words.end()) return std::nullopt;
  const auto at = static_cast<size_t>(in_a - a.encoding.words.begin());
  return explain(a, at, b, at);
}

}  // namespace refold::detail

namespace refold {

std::optional<Mismatch> first_mismatch(const Program& left, const Program& right) {
  const auto examples = [](const Graph& root) {
    std::vector<Argument> values(root.value_count());
    for (const ValueId input : root.inputs()) {
      if (root.recorded(input) != nullptr) values[index(input)] = *root.recorded(input);
    }
    return values;
  };
  return detail::first_mismatch({left, left.root(), examples(left.root()), left.settings()},
                                {right, right.root(), examples(right.root()), right.settings()});
}

}  // namespace refold
