#include "formats/pt2/renaming.h"

namespace refold::pt2 {

Renaming replaced_constants(const Program& program, const Graph& graph, const Node& node,
                            const SourceNode& source) {
  Renaming replaced;
  if (node.op->higher_order != HigherOrder::no) return replaced;
  const Graph& before = program.graph(source.graph);
  std::span<const Operand> now = graph.operands(node);
  const std::vector<Parameter>& parameters = node.op->schema.parameters;
  for_each_argument(before.operands(before.node(source.node)), [&](size_t position,
                                                                   std::span<const Operand> was) {
    if (was[0].kind() == Operand::Kind::constant && now[0] != was[0])
      replaced[parameters.at(position).name] = now[0];
    now = now.subspan(now[0].kind() == Operand::Kind::list ? now[0].length() + 1 : 1);
  });
  return replaced;
}

Renaming renaming_for(const Program& program, const Graph& graph, const Node& node,
                      const SourceNode& source) {
  const Graph& before = program.graph(source.graph);
  const Node& original = before.node(source.node);
  Renaming renaming;
  std::span<const Operand> now = graph.operands(node);
  for_each_argument(before.operands(original), [&](size_t, std::span<const Operand> was) {
    const bool became_constant = was.size() > 1 && now[0].kind() == Operand::Kind::constant;
    for (size_t at = 0; at < was.size(); ++at) {
      if (!was[at].is_value()) continue;
      Context& context = program.context();
      renaming[before.label(was[at].value()).name] =
          became_constant
              ? Operand(context.intern(context.constant(now[0].constant()).items()[at - 1]))
              : now[at];
    }
    now = now.subspan(became_constant ? 1 : was.size());
  });
  for (uint32_t at = 0; at < node.result_count; ++at)
    renaming[before.label(original.result(at)).name] = node.result(at);
  return renaming;
}

Renaming renamed_outputs(JsonObject original, const Graph& root) {
  Renaming renaming;
  size_t position = 0;
  for (const Json output : field<JsonArray>(original, "outputs")) {
    if (position == root.outputs().size()) break;
    const Operand now = root.outputs()[position++];
    JsonObject fields;
    if (chosen(output, "an output").value.get(fields) != simdjson::SUCCESS) continue;
    renaming[field_or<std::string_view>(fields, "name",
                                        field_or<std::string_view>(fields, "as_name", ""))] = now;
  }
  renaming.erase("");
  return renaming;
}

}  // namespace refold::pt2
