// Parses the text form, one statement at a time. docs/formats.md has the grammar.
//
// Whatever a statement mentions is defined above it, so there is one pass and no cycle. The words
// that start statements are not reserved: a word followed by `=`, `,` or `:` names a result.
#include <fmt/format.h>
#include <tsl/robin_map.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "formats/reading.h"
#include "formats/text/literals.h"
#include "refold/graph/graph_writer.h"
#include "refold/graph/limits.h"
#include "refold/graph/text_form.h"
#include "refold/graph/verify.h"

namespace refold::text {
namespace {

using detail::shown;

// `x` and `%"x"` have the name x; `%3` has none, but can be referred to; `_` cannot.
struct ValueName {
  std::string spelling;
  bool is_number = false;

  bool is_blank() const { return spelling.empty(); }
  std::string key() const { return (is_number ? '%' : ':') + spelling; }
};

struct Definition {
  ValueName name;
  std::optional<Argument> example;
  std::optional<ValueName> aliased;
};

struct OpenGraph : detail::GraphWriter {
  tsl::robin_map<std::string, ValueId> values;
  bool has_returned = false;
};

using OperatorNames = std::set<std::string>;

class ProgramParser {
 public:
  /// The operators that the text declares pure are added to `pure`.
  ProgramParser(std::string_view text, FakeMode& mode, OperatorNames& pure)
      : scanner_(text),
        literals_(scanner_, mode),
        program_(mode),
        binder_(mode.context()),
        pure_(pure) {}

  detail::ParsedText parse() {
    if (scanner_.next_statement() && accept_keyword("refold")) version();
    OpenGraph root;
    while (scanner_.next_statement()) {
      if (!declaration(root)) statement(root);
      end_statement();
    }
    program_.set_root(program_.add_graph(std::move(root.graph)));
    return {program_, root.has_returned};
  }

  size_t line() const { return scanner_.line(); }
  bool declares_pure_after_use() const {
    return std::ranges::any_of(pure_,
                               [&](const std::string& name) { return impure_.contains(name); });
  }

 private:
  bool accept_keyword(std::string_view keyword) {
    Scanner ahead = scanner_;
    if (!ahead.accept(keyword)) return false;
    if (std::string_view("=,:.").find(ahead.peek()) != std::string_view::npos) return false;
    scanner_ = ahead;
    return true;
  }

  void end_statement() {
    if (!scanner_.at_end_of_statement()) scanner_.fail_expecting("the end of the statement");
  }

  void version() {
    const int64_t version = scanner_.integer();
    if (version > text_form_version) {
      throw FormatError(
          fmt::format("version {} of the text form is too new: this refold reads up to version {}",
                      version, text_form_version));
    }
    if (version < 1) throw FormatError("the first version of the text form is 1");
    end_statement();
  }

  bool declaration(OpenGraph& root) {
    if (accept_keyword("symbol")) {
      literals_.symbol();
    } else if (accept_keyword("settings")) {
      if (node_count_ != 0) throw FormatError("the settings must come before the first node");
      program_.set_settings(program_.context().intern(literals_.settings({})));
    } else if (accept_keyword("pure")) {
      pure_.insert(detail::plain_operator_name(operator_name()));
    } else if (accept_keyword("stack")) {
      const int64_t number = scanner_.integer();
      if (!stacks_.emplace(number, scanner_.string()).second) {
        throw FormatError(fmt::format("stack {} is defined twice", number));
      }
    } else if (accept_keyword("name")) {
      root.graph.set_name(program_.keep(scanner_.string()));
    } else if (accept_keyword("graph")) {
      body();
    } else if (accept_keyword("input")) {
      const Definition input = definition();
      if (!input.example) scanner_.fail_expecting("':' and the input's type");
      define(root, root.add_input({label(input.name)}), input);
    } else {
      return false;
    }
    return true;
  }

  void body() {
    scanner_.accept('@');
    const std::string_view handle = scanner_.word("the name of a graph");
    if (bodies_.contains(handle)) {
      throw FormatError(fmt::format("the graph {} is defined twice", shown(handle)));
    }
    OpenGraph body;
    scanner_.list('(', ')', [&] {
      const Definition input = definition();
      define(body, body.add_input({label(input.name)}), input);
    });
    body.graph.set_name(scanner_.accept("name") ? program_.keep(scanner_.string())
                                                : program_.keep(handle));
    scanner_.expect('{');
    while (scanner_.next_statement() && scanner_.peek() != '}') {
      statement(body);
      end_statement();
    }
    scanner_.expect('}');
    bodies_[handle] = program_.add_graph(std::move(body.graph));
  }

  void statement(OpenGraph& open) {
    if (open.has_returned) throw FormatError("a statement follows the graph's return");
    if (!accept_keyword("return")) return node(open);
    std::vector<Operand> outputs;
    if (!scanner_.at_end_of_statement()) {
      do outputs.push_back(item(open));
      while (scanner_.accept(','));
    }
    open.graph.set_outputs(std::move(outputs));
    open.has_returned = true;
  }

  ValueName value_name() {
    if (scanner_.accept('%')) {
      if (scanner_.at_string()) return {scanner_.string()};
      return {std::to_string(scanner_.integer()), true};
    }
    const std::string_view word = scanner_.peek_word();
    if (!detail::is_identifier(word)) scanner_.fail_expecting("the name of a value");
    if (is_constant_word(word)) {
      throw FormatError(fmt::format("{0} is a constant; name a value %\"{0}\" instead", word));
    }
    scanner_.accept(word);
    return {word == "_" ? "" : std::string(word)};
  }

  Definition definition() {
    Definition definition{value_name()};
    if (!scanner_.accept(':')) return definition;
    definition.example = literals_.example();
    if (scanner_.accept("aliases")) definition.aliased = value_name();
    return definition;
  }

  Label label(const ValueName& name) {
    return {name.is_number ? std::string_view() : program_.keep(name.spelling), value_count_++};
  }

  static void define(OpenGraph& open, ValueId value, const Definition& definition) {
    if (definition.aliased) {
      const Argument* other = open.graph.recorded(find_value(open, *definition.aliased));
      if (!definition.example->is_tensor() || other == nullptr || !other->is_tensor()) {
        throw FormatError(fmt::format("{} and {} must both have tensor types to alias",
                                      shown(definition.name.spelling),
                                      shown(definition.aliased->spelling)));
      }
      open.graph.record(value,
                        FakeTensor{definition.example->tensor().meta, other->tensor().storage});
    } else if (definition.example) {
      open.graph.record(value, *definition.example);
    }
    if (!definition.name.is_blank() && !open.values.emplace(definition.name.key(), value).second) {
      throw FormatError(fmt::format("{} is defined twice", shown(definition.name.spelling)));
    }
  }

  static ValueId find_value(const OpenGraph& open, const ValueName& name) {
    const auto found = open.values.find(name.key());
    if (found == open.values.end()) {
      throw FormatError(fmt::format("{} is not defined above its use", shown(name.spelling)));
    }
    return found->second;
  }

  // An argument that is not a list of values, or an item of such a list.
  Operand item(const OpenGraph& open) {
    if (scanner_.accept('@')) {
      const std::string_view handle = scanner_.word("the name of a graph");
      const auto found = bodies_.find(handle);
      if (found != bodies_.end()) return found->second;
      throw FormatError(fmt::format("the graph {} is not defined above its use", shown(handle)));
    }
    if (scanner_.peek() == '%') return find_value(open, value_name());
    const std::string_view word = scanner_.peek_word();
    if (!detail::is_identifier(word) || is_constant_word(word)) return literals_.constant();
    if (literals_.is_symbol(word) && !open.values.contains(ValueName{std::string(word)}.key())) {
      return literals_.constant();
    }
    return find_value(open, value_name());
  }

  std::string_view keyword() {
    Scanner ahead = scanner_;
    std::string_view name;
    if (ahead.at_string()) {
      const std::string spelling = ahead.string();
      if (ahead.peek() == '=') name = program_.keep(spelling);
    } else if (!ahead.peek_word().empty()) {
      name = ahead.word("a keyword");
    }
    if (name.empty() || !ahead.accept('=')) return {};
    scanner_ = ahead;
    return name;
  }

  void argument(const OpenGraph& open) {
    const std::string_view name = keyword();
    if (scanner_.peek() != '[') return binder_.add(name, item(open));
    std::vector<Operand> items;
    scanner_.list('[', ']', [&] { items.push_back(item(open)); });
    binder_.add_list(name, items);
  }

  std::string operator_name() {
    return scanner_.at_string() ? scanner_.string()
                                : std::string(scanner_.dotted_word("an operator"));
  }

  bool at_call() const {
    Scanner ahead = scanner_;
    if (ahead.at_string()) return true;
    if (ahead.peek_word().empty()) return false;
    const bool has_dot = ahead.dotted_word("an operator").find('.') != std::string_view::npos;
    return has_dot || ahead.peek() == '(';
  }

  OpId call(const OpenGraph& open) {
    const bool is_unknown = scanner_.at_string();
    const std::string name = operator_name();
    binder_.clear();
    scanner_.list('(', ')', [&] { argument(open); });
    const OpId op = is_unknown ? nullptr : find_written_operator(name);
    if (op == nullptr) {
      const std::string plain = detail::plain_operator_name(name);
      const bool is_pure = pure_.contains(plain);
      if (!is_pure) impure_.insert(plain);
      return binder_.bind_unknown(name, is_pure);
    }
    binder_.bind(*op);
    return op;
  }

  void node(OpenGraph& open) {
    if (node_count_ == limits::max_nodes) {
      detail::throw_past_limit("the number of nodes", limits::max_nodes, "max_nodes");
    }
    std::vector<Definition> results;
    if (!at_call()) {
      do results.push_back(definition());
      while (scanner_.accept(','));
      scanner_.expect('=');
    }
    Graph::NewNode node{.op = call(open), .operands = binder_.operands()};
    node.label.tag = node_count_++;
    attributes(node);
    std::vector<OpenGraph::NewValue> values;
    values.reserve(results.size());
    for (const Definition& result : results) values.push_back({label(result.name)});
    const Node& added = open.append(node, values);
    for (uint32_t at = 0; at < added.result_count; ++at)
      define(open, added.result(at), results[at]);
  }

  void attributes(Graph::NewNode& node) {
    Context& context = program_.context();
    std::string source;
    std::string module;
    std::string_view stack;
    while (!scanner_.at_end_of_statement()) {
      if (scanner_.accept("with")) {
        node.settings = context.intern(literals_.settings(context.settings(program_.settings())));
      } else if (scanner_.accept("annotation")) {
        node.annotation = literals_.constant();
      } else if (scanner_.accept("name")) {
        node.label.name = program_.keep(scanner_.string());
      } else if (scanner_.accept("at")) {
        source = scanner_.string();
      } else if (scanner_.accept("module")) {
        module = scanner_.string();
      } else if (scanner_.accept("stack")) {
        const int64_t number = scanner_.integer();
        const auto found = stacks_.find(number);
        if (found == stacks_.end()) {
          throw FormatError(fmt::format("stack {} is not defined above its use", number));
        }
        stack = found->second;
      } else {
        scanner_.fail_expecting(
            "'with', 'annotation', 'name', 'at', 'module', 'stack' or the end of the line");
      }
    }
    node.location = program_.keep(Location{source, module, stack});
  }

  Scanner scanner_;
  LiteralReader literals_;
  Program program_;
  detail::CallBinder binder_;
  tsl::robin_map<std::string_view, GraphId> bodies_;
  std::map<int64_t, std::string> stacks_;
  OperatorNames& pure_;
  OperatorNames impure_;
  Tag node_count_ = 0;
  Tag value_count_ = 0;
};

// A line may end in CR LF or in a bare CR.
std::string with_line_feeds(std::string_view text) {
  std::string converted;
  converted.reserve(text.size());
  char previous = 0;
  for (const char c : text) {
    if (c != '\n' || previous != '\r') converted += c == '\r' ? '\n' : c;
    previous = c;
  }
  return converted;
}

}  // namespace
}  // namespace refold::text

namespace refold {

detail::ParsedText detail::parse_text(std::string_view text, FakeMode& mode,
                                      std::string_view origin) {
  text = without_byte_order_mark(text);
  std::string converted;
  if (text.find('\r') != std::string_view::npos) text = converted = text::with_line_feeds(text);
  return read_or_roll_back(mode, [&] {
    const ShapeEnv::Checkpoint before = mode.shapes().checkpoint();
    // A declaration also covers the calls above it, so a text with a late one is read twice.
    for (text::OperatorNames pure;; mode.shapes().roll_back(before)) {
      text::ProgramParser parser(text, mode, pure);
      std::optional<ParsedText> parsed;
      try {
        parsed = parser.parse();
        verify(parsed->program);
      } catch (const Error&) {
        rethrow_at(parsed ? std::string(origin) : fmt::format("{}:{}", origin, parser.line()));
      }
      if (!parser.declares_pure_after_use()) return *parsed;
    }
  });
}

Program parse_program(std::string_view text, FakeMode& mode, std::string_view origin) {
  return detail::parse_text(text, mode, origin).program;
}

}  // namespace refold
