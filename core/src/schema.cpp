// Parses schema strings, and binds a call's arguments to a schema.
#include "schema.h"

#include <algorithm>
#include <charconv>

#include "refold/logging/error.h"
#include "refold/logging/printable.h"

namespace refold {
namespace detail {
namespace {

// Any other name, such as `Generator` or a class of the front end's, takes any argument.
ValueType value_type_named(std::string_view name) {
  using enum ValueType;
  static constexpr std::pair<std::string_view, ValueType> types[] = {
      {"Tensor", tensor},     {"int", integer},
      {"SymInt", integer},    {"bool", boolean},
      {"SymBool", boolean},   {"float", floating},
      {"SymFloat", floating}, {"Scalar", scalar},
      {"complex", scalar},    {"str", string},
      {"ScalarType", dtype},  {"Device", device},
      {"Layout", layout},     {"MemoryFormat", memory_format}};
  for (const auto& [known, type] : types) {
    if (known == name) return type;
  }
  return any;
}

// PyTorch prints the default of an enum as its number, and its sources give a short name.
std::optional<Argument> named_default(ValueType type, std::string_view word) {
  struct Named {
    ValueType type;
    std::string_view word;
    Argument value;
  };
  static constexpr Named names[] = {
      {ValueType::integer, "Mean", 1},
      {ValueType::dtype, "3", DType::int32},
      {ValueType::dtype, "4", DType::int64},
      {ValueType::dtype, "long", DType::int64},
      {ValueType::dtype, "5", DType::float16},
      {ValueType::dtype, "6", DType::float32},
      {ValueType::dtype, "float", DType::float32},
      {ValueType::dtype, "7", DType::float64},
      {ValueType::dtype, "11", DType::boolean},
      {ValueType::dtype, "15", DType::bfloat16},
      {ValueType::layout, "0", Layout::strided},
      {ValueType::memory_format, "0", MemoryFormat::contiguous_format},
      {ValueType::memory_format, "1", MemoryFormat::preserve_format}};
  for (const Named& name : names) {
    if (name.type == type && name.word == word) return name.value;
  }
  if (type == ValueType::dtype && parse_dtype(word)) return *parse_dtype(word);
  if (type == ValueType::layout && parse_layout(word)) return *parse_layout(word);
  if (type == ValueType::memory_format && parse_memory_format(word)) {
    return *parse_memory_format(word);
  }
  return std::nullopt;
}

template <class Number>
std::optional<Number> whole_number(std::string_view word) {
  Number value{};
  const auto parsed = std::from_chars(word.data(), word.data() + word.size(), value);
  if (parsed.ec != std::errc() || parsed.ptr != word.data() + word.size()) return std::nullopt;
  return value;
}

class SchemaParser {
 public:
  SchemaParser(std::string_view name, std::string_view signature) : rest_(signature) {
    parsed_.schema.name = name;
  }

  ParsedSchema parse() && {
    expect("(");
    if (!accept(")")) {
      do {
        parameter();
      } while (!parsed_.schema.variadic && accept(","));
      expect(")");
    }
    expect("->");
    if (!accept("(")) {
      result();
    } else if (!accept(")")) {
      do {
        result();
      } while (accept(","));
      expect(")");
    }
    skip_spaces();
    if (!rest_.empty()) fail("the end");
    return std::move(parsed_);
  }

 private:
  struct Type {
    std::string text;
    TypeCode code;
    std::string_view alias_set;
    bool written = false;
  };

  [[noreturn]] void fail(std::string_view expected) const {
    throw UsageError("the schema of " + printable(parsed_.schema.name) +
                     " is malformed: expected " + std::string(expected) + " at '" +
                     printable(rest_.substr(0, 30)) + "'");
  }
  void skip_spaces() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }
  bool accept(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }
  void expect(std::string_view token) {
    if (!accept(token)) fail(token);
  }
  // A name or a number, which may be empty.
  std::string_view word() {
    skip_spaces();
    const auto end = std::ranges::find_if_not(rest_, [](char c) {
      return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
             c == '_' || c == '.' || c == '-' || c == '+';
    });
    const std::string_view found(rest_.begin(), end);
    rest_.remove_prefix(found.size());
    return found;
  }

  // `(a)`, `(a!)`, `(a -> *)` or `!`.
  void alias_mark(Type& type) {
    if (accept("!")) type.written = true;
    if (!accept("(")) return;
    const std::string_view mark = rest_.substr(0, rest_.find(')'));
    rest_.remove_prefix(mark.size());
    expect(")");
    type.alias_set = mark.substr(0, mark.find_first_of("! -"));
    type.written = mark.find('!') != std::string_view::npos;
  }

  Type type() {
    Type type{std::string(word())};
    if (type.text.empty()) fail("a type");
    type.code.value = value_type_named(type.text);
    for (;;) {
      alias_mark(type);
      if (accept("?")) {
        type.text += '?';
        type.code.optional = true;
      } else if (accept("[")) {
        list_suffix(type);
      } else {
        return type;
      }
    }
  }

  void list_suffix(Type& type) {
    const std::string_view digits = word();
    const auto length = digits.empty() ? uint8_t{0} : whole_number<uint8_t>(digits);
    if (!length) fail("a list length below 256");
    expect("]");
    type.text.append("[").append(digits).append("]");
    // The items of a list of lists are not checked.
    const ValueType items = type.code.list ? ValueType::any : type.code.value;
    type.code = {items, false, true, type.code.optional, *length};
  }

  void parameter() {
    Schema& schema = parsed_.schema;
    if (accept("*")) {
      keyword_only_ = true;
      return;
    }
    if (accept("...")) {
      schema.variadic = true;
      return;
    }
    Type parsed = type();
    const std::string_view name = word();
    if (name.empty() || schema.find_parameter(name)) fail("a new parameter name");
    const bool has_default = accept("=");
    schema.defaults.push_back(has_default ? default_value(parsed.code) : Argument());
    schema.parameters.push_back(
        {std::string(name), std::move(parsed.text), keyword_only_, parsed.written, has_default});
    if (!has_default) schema.required = schema.parameters.size();
    parsed_.types.push_back(parsed.code);
    alias_sets_.push_back(parsed.alias_set);
  }

  void result() {
    if (accept("...")) return;
    Type parsed = type();
    word();  // A result's name has no use here.
    const auto shared = std::ranges::find(alias_sets_, parsed.alias_set);
    const bool aliases = !parsed.alias_set.empty() && shared != alias_sets_.end();
    parsed_.schema.returns.push_back(
        {std::move(parsed.text), aliases ? static_cast<int>(shared - alias_sets_.begin()) : -1});
  }

  Argument default_value(TypeCode code) {
    if (accept("None")) return {};
    if (!code.list) return literal(code.value);
    std::vector<Argument>& items = parsed_.lists.emplace_front();
    if (!accept("[")) {
      items.assign(std::max<size_t>(code.length, 1), literal(code.value));
    } else if (!accept("]")) {
      do {
        items.push_back(literal(code.value));
      } while (accept(","));
      expect("]");
    }
    return Argument::list(items);
  }

  Argument literal(ValueType type) {
    for (const std::string_view quote : {"\"", "'"}) {
      if (!accept(quote)) continue;
      const std::string& text = parsed_.strings.emplace_front(rest_.substr(0, rest_.find(quote)));
      rest_.remove_prefix(text.size());
      expect(quote);
      return std::string_view(text);
    }
    const std::string_view start = rest_;
    const std::string_view text = word();
    if (text == "True" || text == "False") return text == "True";
    if (const auto named = named_default(type, text)) return *named;
    if (type <= ValueType::scalar && type != ValueType::floating) {
      if (const auto integer = whole_number<int64_t>(text)) return *integer;
    }
    if (type == ValueType::floating || type == ValueType::scalar || type == ValueType::any) {
      if (const auto floating = whole_number<double>(text)) return *floating;
    }
    rest_ = start;
    fail("a default of the parameter's type");
  }

  std::string_view rest_;
  ParsedSchema parsed_;
  bool keyword_only_ = false;
  std::vector<std::string_view> alias_sets_;
};

}  // namespace

ParsedSchema parse_schema(std::string_view name, std::string_view signature) {
  return SchemaParser(name, signature).parse();
}

std::string dotted_name(std::string_view name) {
  std::string dotted(name);
  if (const size_t colons = dotted.find("::"); colons != std::string::npos) {
    dotted.erase(colons, 1)[colons] = '.';
  }
  return dotted;
}

std::string_view short_operator_name(std::string_view name) {
  constexpr std::string_view prefix = "torch.ops.";
  constexpr std::string_view suffix = ".default";
  if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  if (name.ends_with(suffix)) name.remove_suffix(suffix.size());
  return name;
}

std::string plain_operator_name(std::string_view name) {
  return std::string(short_operator_name(dotted_name(name)));
}

}  // namespace detail

std::optional<size_t> Schema::find_parameter(std::string_view name) const {
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].name == name) return i;
  }
  return std::nullopt;
}

std::vector<Argument> bind_arguments(const Operator& op, std::span<const Argument> positional,
                                     std::span<const Keyword> keywords) {
  const Schema& schema = op.schema;
  const auto refuse = [&](const std::string& problem) {
    throw ShapeError(printable(schema.name + ": " + problem));
  };
  const size_t count = schema.parameters.size();
  if (positional.size() > count && !schema.variadic) {
    refuse("takes at most " + std::to_string(count) + " arguments, but got " +
           std::to_string(positional.size()));
  }
  std::vector<Argument> bound = schema.defaults;
  bound.resize(std::max(count, positional.size()));
  std::ranges::copy(positional, bound.begin());

  std::vector<bool> named(keywords.empty() ? 0 : count);
  for (const Keyword& keyword : keywords) {
    const auto position = schema.find_parameter(keyword.name);
    if (!position) refuse("has no argument named '" + std::string(keyword.name) + "'");
    if (*position < positional.size() || named[*position]) {
      refuse("argument '" + std::string(keyword.name) + "' is given twice");
    }
    named[*position] = true;
    bound[*position] = keyword.value;
  }
  for (size_t i = positional.size(); i < schema.required; ++i) {
    if (!schema.parameters[i].has_default && (named.empty() || !named[i])) {
      refuse("argument '" + schema.parameters[i].name + "' is missing");
    }
  }
  return bound;
}

}  // namespace refold
