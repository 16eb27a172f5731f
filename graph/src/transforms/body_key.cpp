// The words of a body's encoding number its operators and constants within one `Context`. Here each
// such word is written out, so that the bodies of two programs can be compared.
#include <fmt/format.h>

#include "compare/encoding.h"
#include "refold/graph/plan.h"

namespace refold::detail {
namespace {

void write_text(std::string& key, std::string_view text) {
  fmt::format_to(std::back_inserter(key), "{}:{}", text.size(), text);
}

void write_constant(std::string& key, const Argument& constant, const ShapeEnv& shapes) {
  key += static_cast<char>('a' + static_cast<int>(constant.kind()));
  if (constant.is_list()) {
    for (const Argument& item : constant.items()) write_constant(key, item, shapes);
    key += ']';
  } else if (constant.kind() > ArgumentKind::list) {
    write_text(key, constant.text());
  } else {
    write_text(key, constant.is_symbolic_scalar() ? to_string(constant, shapes)
                                                  : std::to_string(constant.bits()));
  }
}

void write_settings(std::string& key, const Settings& settings, const ShapeEnv& shapes) {
  const auto lower = [](std::optional<DType> dtype) { return dtype ? *dtype : Argument(); };
  write_constant(key,
                 Argument::list({settings.default_dtype, settings.default_device,
                                 settings.grad_enabled, settings.inference_mode,
                                 lower(settings.autocast_cpu), lower(settings.autocast_cuda)}),
                 shapes);
}

}  // namespace

std::string body_key(const Program& program, GraphId body) {
  const Graph& graph = program.graph(body);
  const Context& context = program.context();
  const ShapeEnv& shapes = program.mode().shapes();
  const std::vector<Argument> unknown(graph.value_count());
  BodyShapes bodies;
  Encoding encoding{.fields = std::vector<Field>()};
  RegionEncoder(bodies, program, graph, unknown, nullptr).whole({}, encoding);

  std::string key;
  for (size_t at = 0; at < encoding.words.size(); ++at) {
    const Field& field = (*encoding.fields)[at];
    key += static_cast<char>('A' + static_cast<int>(field.kind));
    switch (field.kind) {
      case FieldKind::op:
        write_text(key, graph.node(field.node).op->name());
        // Those of an operator without a rule tell it from others of its name.
        for (const Parameter& parameter : graph.node(field.node).op->schema.parameters)
          write_text(key, parameter.name);
        break;
      case FieldKind::settings:
        write_settings(key, context.settings(*graph.node(field.node).settings), shapes);
        break;
      case FieldKind::annotation:
      case FieldKind::constant:
        write_constant(key, context.constant(field.operand.constant()), shapes);
        break;
      case FieldKind::body: write_text(key, body_key(program, field.operand.graph())); break;
      // It follows from the operator and its operands.
      case FieldKind::result_value: break;
      default: key += std::to_string(encoding.words[at] >> field_kind_bits);
    }
  }
  return key;
}

}  // namespace refold::detail
