// The verifier: one pass over each graph, which checks structure and runs no rule.
#include "refold/graph/verify.h"

#include <fmt/format.h>
#include <tsl/robin_set.h>

#include <algorithm>

#include "formats/reading.h"

namespace refold {
namespace {

class GraphVerifier {
 public:
  GraphVerifier(const Program& program, GraphId id)
      : program_(program), id_(id), graph_(program.graph(id)) {}

  void run() {
    check_names();
    if (id_ == program_.root_id()) check_examples();
    for (uint32_t position = 0; position < graph_.nodes().size(); ++position) {
      const NodeId id{position};
      try {
        check_node(id);
      } catch (const Error&) {
        detail::rethrow_at("node " + detail::shown(graph_.display_name(id)));
      }
    }
    for (const Operand output : graph_.outputs()) {
      if (output.is_value()) {
        check_use(output.value(), no_node);
      } else if (output.kind() != Operand::Kind::constant) {
        throw FormatError("an output is neither a value nor a constant");
      }
    }
  }

 private:
  using Operands = std::span<const Operand>;

  void check_names() const {
    tsl::robin_set<std::string_view> names;
    names.reserve(graph_.value_count());
    for (uint32_t value = 0; value < graph_.value_count(); ++value) {
      const std::string_view name = graph_.label(ValueId{value}).name;
      if (!name.empty() && !names.insert(name).second) {
        throw FormatError(fmt::format("two values are named {}", detail::shown(name)));
      }
    }
  }

  void check_examples() const {
    for (const ValueId input : graph_.inputs()) {
      if (graph_.recorded(input) == nullptr) {
        throw FormatError(
            fmt::format("the input {} has no example", detail::shown(graph_.label(input).name)));
      }
    }
  }

  void check_use(ValueId value, NodeId user) const {
    if (index(value) >= graph_.value_count()) {
      throw FormatError(fmt::format("value {} is used but not defined", index(value)));
    }
    const NodeId producer = graph_.producer(value);
    if (producer != no_node && index(producer) >= index(user)) {
      throw FormatError(
          fmt::format("{} is used before it is defined", detail::shown(graph_.label(value).name)));
    }
  }

  void check_node(NodeId id) {
    const Node& node = graph_.node(id);
    if (node.op == nullptr) throw FormatError("it has no operator");
    split_arguments(graph_.operands(node));
    for (const Operand operand : graph_.operands(node)) {
      if (operand.is_value()) check_use(operand.value(), id);
    }
    const Schema& schema = node.op->schema;
    const size_t wanted = schema.parameters.size();
    if (arguments_.size() < wanted || (arguments_.size() > wanted && !schema.variadic)) {
      throw FormatError(
          fmt::format("{} takes {} arguments, but has {}", schema.name, wanted, arguments_.size()));
    }
    if (node.op->higher_order != HigherOrder::no) {
      check_bodies(node);
    } else if (node.op->index != 0 &&
               std::none_of(schema.returns.begin(), schema.returns.end(),
                            [](const Return& result) { return result.type.ends_with("]"); })) {
      check_results(node, schema.returns.size(), schema.name);
    }
  }

  void split_arguments(Operands operands) {
    arguments_.clear();
    while (!operands.empty()) {
      const bool is_list = operands[0].kind() == Operand::Kind::list;
      const size_t length = is_list ? operands[0].length() : 0;
      if (length >= operands.size()) throw FormatError("a list is longer than the operands");
      const Operands items = operands.subspan(1, length);
      const auto count = [&](Operand::Kind kind) {
        return static_cast<size_t>(std::count_if(
            items.begin(), items.end(), [&](Operand item) { return item.kind() == kind; }));
      };
      if (count(Operand::Kind::list) != 0) throw FormatError("a list of values holds a list");
      if (is_list && count(Operand::Kind::constant) == length) {
        throw FormatError("a list of constants is not one constant");
      }
      arguments_.push_back(operands.first(length + 1));
      operands = operands.subspan(length + 1);
    }
  }

  // PyTorch gives a call that returns nothing one result, which is None and has no name.
  void check_results(const Node& node, size_t returned, std::string_view by) const {
    for (size_t position = returned; position < node.result_count; ++position) {
      if (!graph_.label(node.result(position)).name.empty()) {
        throw FormatError(
            fmt::format("it has {} results, but {} returns {}", node.result_count, by, returned));
      }
    }
  }

  void check_bodies(const Node& node) const {
    const size_t trailing = arguments_.size() - node.op->schema.parameters.size();
    switch (node.op->higher_order) {
      case HigherOrder::invoke_subgraph:
      case HigherOrder::set_grad_enabled:
      case HigherOrder::autocast:
        check_returns(node, body(node, node.op->schema.parameters.size() - 1, trailing));
        break;
      case HigherOrder::cond:
        check_returns(node, body(node, 1, list_length(node, 3)));
        check_returns(node, body(node, 2, list_length(node, 3)));
        break;
      case HigherOrder::while_loop: {
        const size_t operands = list_length(node, 2) + list_length(node, 3);
        body(node, 0, operands);
        check_returns(node, body(node, 1, operands));
        break;
      }
      case HigherOrder::with_effects:
        if (constant(1).kind() != ArgumentKind::string) refuse(node, 1, "an operator's name");
        break;
      case HigherOrder::no: break;
    }
  }

  void check_returns(const Node& node, const Graph& body) const {
    if (node.result_count == body.outputs().size()) return;
    const std::string by = "its body " + detail::shown(body.name());
    if (node.result_count != 0 && node.result_count < body.outputs().size()) {
      throw FormatError(fmt::format("it has {} results, but {} returns {}", node.result_count, by,
                                    body.outputs().size()));
    }
    check_results(node, body.outputs().size(), by);
  }

  const Graph& body(const Node& node, size_t position, size_t operands) const {
    const Operand operand = arguments_[position][0];
    if (operand.kind() != Operand::Kind::graph) refuse(node, position, "a graph");
    const Graph& body = program_.graph(operand.graph());
    if (body.inputs().size() != operands) {
      throw FormatError(fmt::format("it passes {} operands, but its body {} takes {}", operands,
                                    detail::shown(body.name()), body.inputs().size()));
    }
    return body;
  }

  size_t list_length(const Node& node, size_t position) const {
    if (arguments_[position].size() > 1) return arguments_[position].size() - 1;
    const Argument list = constant(position);
    if (!list.is_list()) refuse(node, position, "a list");
    return list.items().size();
  }

  // None if the argument is not a constant.
  Argument constant(size_t position) const {
    const Operand operand = arguments_[position][0];
    if (operand.kind() != Operand::Kind::constant) return {};
    return program_.context().constant(operand.constant());
  }

  [[noreturn]] static void refuse(const Node& node, size_t position, std::string_view wanted) {
    throw FormatError(fmt::format("{}: the argument {} must be {}", node.op->name(),
                                  node.op->schema.parameters[position].name, wanted));
  }

  const Program& program_;
  GraphId id_;
  const Graph& graph_;
  std::vector<Operands> arguments_;
};

}  // namespace

void verify(const Program& program) {
  for (const GraphId id : program.graphs()) {
    try {
      GraphVerifier(program, id).run();
    } catch (const Error&) {
      if (id == program.root_id()) throw;
      detail::rethrow_at("graph " + detail::shown(program.graph(id).name()));
    }
  }
}

}  // namespace refold
