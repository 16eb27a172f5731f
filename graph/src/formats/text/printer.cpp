// Prints the text form: declarations, then each body before its callers, then the root.
#include <fmt/format.h>
#include <tsl/robin_map.h>
#include <tsl/robin_set.h>

#include <unordered_map>
#include <utility>

#include "formats/reading.h"
#include "formats/text/literals.h"
#include "refold/graph/text_form.h"

namespace refold::text {
namespace {

bool is_dotted_name(std::string_view name) {
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    if (!detail::is_identifier(name.substr(0, dot))) return false;
    name.remove_prefix(dot + 1);
  }
  return detail::is_identifier(name);
}

class ProgramPrinter {
 public:
  ProgramPrinter(const Program& program, const PrintOptions& options)
      : program_(program),
        options_(options),
        context_(program.context()),
        literals_(program.mode().shapes()) {}

  std::string print() {
    for (const GraphId id : program_.graphs()) {
      graph_ = &program_.graph(id);
      name_values();
      out_ += '\n';
      if (id == program_.root_id()) {
        root();
      } else {
        body(id);
      }
    }
    std::string head = fmt::format("refold {}\n", text_form_version);
    if (const Settings settings = context_.settings(program_.settings()); settings != Settings()) {
      head += fmt::format("settings{}\n", LiteralWriter::settings(settings, {}));
    }
    head += literals_.symbols();
    for (const std::string& name : pure_) head += fmt::format("pure {}\n", name);
    return head + stack_lines_ + out_;
  }

 private:
  void name_values() {
    std::vector<bool> is_used(graph_->value_count());
    const auto use = [&](std::span<const Operand> operands) {
      for (const Operand operand : operands) {
        if (operand.is_value()) is_used[index(operand.value())] = true;
      }
    };
    for (const Node& node : graph_->nodes()) use(graph_->operands(node));
    use(graph_->outputs());

    names_.assign(graph_->value_count(), "_");
    first_with_storage_.clear();
    size_t numbered = 0;
    const auto name_value = [&](ValueId value) {
      const std::string_view name = graph_->label(value).name;
      if (detail::is_identifier(name) && name != "_" && !is_constant_word(name)) {
        names_[index(value)] = name;
      } else if (!name.empty()) {
        names_[index(value)] = '%' + in_quotes(name);
      } else if (is_used[index(value)] || graph_->recorded(value) != nullptr) {
        names_[index(value)] = fmt::format("%{}", numbered++);
      }
    };
    for (const ValueId input : graph_->inputs()) name_value(input);
    for (const Node& node : graph_->nodes()) {
      for (uint32_t result = 0; result < node.result_count; ++result) {
        name_value(node.result(result));
      }
    }
  }

  void root() {
    if (!graph_->name().empty()) out_ += fmt::format("name {}\n", in_quotes(graph_->name()));
    for (const ValueId input : graph_->inputs()) {
      out_ += "input ";
      definition(input);
      out_ += '\n';
    }
    statements("");
  }

  void body(GraphId id) {
    const std::string base(detail::is_identifier(graph_->name()) ? graph_->name() : "body");
    std::string handle = base;
    while (!taken_handles_.insert(handle).second) handle = fmt::format("{}_{}", base, ++renamed_);
    handles_[id] = handle;

    out_ += fmt::format("graph {}(", handle);
    for (const ValueId input : graph_->inputs()) {
      if (input != graph_->inputs().front()) out_ += ", ";
      definition(input);
    }
    out_ += ')';
    if (handle != graph_->name()) out_ += " name " + in_quotes(graph_->name());
    out_ += " {\n";
    statements("  ");
    out_ += "}\n";
  }

  void statements(std::string_view indent) {
    for (uint32_t position = 0; position < graph_->nodes().size(); ++position) {
      const Node& node = graph_->nodes()[position];
      out_ += indent;
      for (uint32_t result = 0; result < node.result_count; ++result) {
        definition(node.result(result));
        out_ += result + 1 < node.result_count ? ", " : " = ";
      }
      call(node);
      attributes(node, graph_->label(NodeId{position}).name);
      out_ += '\n';
    }
    out_ += fmt::format("{}return{}", indent, graph_->outputs().empty() ? "" : " ");
    items(graph_->outputs());
    out_ += '\n';
  }

  void definition(ValueId value) {
    out_ += names_[index(value)];
    const Argument* example = graph_->recorded(value);
    if (example == nullptr) return;
    out_ += ": " + literals_.value(*example);
    if (!example->is_tensor()) return;
    const auto [first, is_new] = first_with_storage_.emplace(example->tensor().storage, value);
    if (!is_new) out_ += " aliases " + names_[index(first->second)];
  }

  void operator_name(const Operator& op) {
    const std::string name(op.name());
    // Quotes say that the operator is unknown, whatever is registered under its name.
    const bool is_bare =
        op.index != 0 || (is_dotted_name(name) && name.find('.') != std::string::npos &&
                          find_written_operator(name) == nullptr);
    const std::string spelling = is_bare ? name : in_quotes(name);
    if (op.index == 0 && !has(op.effects, Effects::unknown)) pure_.insert(spelling);
    out_ += spelling;
  }

  // Arguments with defaults are named, and left out where they have them.
  void call(const Node& node) {
    operator_name(*node.op);
    out_ += '(';
    const Schema& schema = node.op->schema;
    const bool is_known = node.op->index != 0;
    const char* separator = "";
    for_each_argument(graph_->operands(node), [&](size_t position, auto operands) {
      std::string_view name;
      if (!schema.variadic || !is_known) {
        const bool is_optional = is_known && position >= schema.required;
        if (is_optional && operands[0].kind() == Operand::Kind::constant &&
            context_.constant(operands[0].constant()) == schema.defaults[position]) {
          return;
        }
        const Parameter& parameter = schema.parameters[position];
        if (!is_known || is_optional || parameter.keyword_only) name = parameter.name;
      }
      out_ += std::exchange(separator, ", ");
      if (!name.empty()) {
        out_ += (detail::is_identifier(name) ? std::string(name) : in_quotes(name)) + '=';
      }
      if (operands[0].kind() != Operand::Kind::list) return items(operands);
      out_ += '[';
      items(operands.subspan(1));
      out_ += ']';
    });
    out_ += ')';
  }

  void items(std::span<const Operand> operands) {
    const char* separator = "";
    for (const Operand operand : operands) {
      out_ += std::exchange(separator, ", ");
      if (operand.is_value()) {
        out_ += names_[index(operand.value())];
      } else if (operand.kind() == Operand::Kind::graph) {
        out_ += '@' + handles_.at(operand.graph());
      } else {
        out_ += literals_.value(Argument(context_.constant(operand.constant())));
      }
    }
  }

  void attributes(const Node& node, std::string_view name) {
    if (node.settings) {
      out_ += " with" + LiteralWriter::settings(context_.settings(*node.settings),
                                                context_.settings(program_.settings()));
    }
    if (node.annotation != ConstantId{}) {
      out_ += " annotation " + literals_.value(context_.constant(node.annotation));
    }
    if (!name.empty()) out_ += " name " + in_quotes(name);
    if (node.location == nullptr || !options_.locations) return;
    const Location& location = *node.location;
    if (!location.source.empty()) out_ += " at " + in_quotes(location.source);
    if (!location.module.empty()) out_ += " module " + in_quotes(location.module);
    if (location.stack.empty() || !options_.stacks) return;
    const auto [entry, is_new] = stacks_.emplace(location.stack, stacks_.size());
    if (is_new)
      stack_lines_ += fmt::format("stack {} {}\n", entry->second, in_quotes(entry->first));
    out_ += fmt::format(" stack {}", entry->second);
  }

  const Program& program_;
  const PrintOptions& options_;
  Context& context_;
  LiteralWriter literals_;
  std::string out_;
  // The oldest that can hold what has been printed.

  tsl::robin_map<GraphId, std::string> handles_;
  tsl::robin_set<std::string> taken_handles_;
  size_t renamed_ = 0;
  tsl::robin_map<std::string_view, size_t> stacks_;
  std::string stack_lines_;
  std::set<std::string> pure_;

  // Of the graph being printed.
  const Graph* graph_ = nullptr;
  std::vector<std::string> names_;
  std::unordered_map<StorageId, ValueId> first_with_storage_;
};

}  // namespace
}  // namespace refold::text

namespace refold {

std::string print_program(const Program& program, const PrintOptions& options) {
  return text::ProgramPrinter(program, options).print();
}

}  // namespace refold
