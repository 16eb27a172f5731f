// Each literal's reader, followed by its writer.
#include "formats/text/literals.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "formats/reading.h"
#include "refold/graph/limits.h"
#include "refold/logging/printable.h"

namespace refold::text {
namespace {

constexpr std::array<std::pair<std::string_view, bool Settings::*>, 4> setting_flags{{
    {"grad_enabled", &Settings::grad_enabled},
    {"inference_mode", &Settings::inference_mode},
    {"allow_data_dependent_sizes", &Settings::allow_data_dependent_sizes},
    {"evaluate_constants", &Settings::evaluate_constants},
}};

constexpr std::array<std::pair<std::string_view, std::optional<DType> Settings::*>, 2>
    setting_autocasts{{
        {"autocast_cpu", &Settings::autocast_cpu},
        {"autocast_cuda", &Settings::autocast_cuda},
    }};

constexpr std::array<std::pair<std::string_view, bool TensorMeta::*>, 4> tensor_flags{{
    {"grad", &TensorMeta::requires_grad},
    {"conj", &TensorMeta::conjugate},
    {"neg", &TensorMeta::negative},
    {"inference", &TensorMeta::inference},
}};

template <class Table>
auto find_field(const Table& table, std::string_view name) -> Table::value_type::second_type {
  for (const auto& [spelling, field] : table) {
    if (spelling == name) return field;
  }
  return nullptr;
}

bool is_device_word(std::string_view word) {
  return word == "cpu" || word == "cuda" || word == "meta";
}

std::optional<Argument> named_constant(std::string_view word) {
  if (word == "None") return Argument();
  if (word == "True" || word == "False") return word == "True";
  if (const auto dtype = parse_dtype(word)) return *dtype;
  if (const auto layout = parse_layout(word)) return *layout;
  if (const auto format = parse_memory_format(word)) return *format;
  return std::nullopt;
}

// The strides that a tensor type has when it names none. Throws `ShapeError` if they overflow.
std::vector<SymInt> row_major_strides(std::span<const SymInt> sizes, ShapeEnv& shapes) {
  std::vector<SymInt> strides(sizes.size());
  Size stride = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    strides[dim] = stride.sym_int();
    if (dim > 0 && sizes[dim] != SymInt(0)) stride *= shapes.size(sizes[dim]);
  }
  return strides;
}

bool has_row_major_strides(const TensorMeta& meta, ShapeEnv& shapes) {
  try {
    const std::vector<SymInt> strides = row_major_strides(meta.sizes, shapes);
    return std::equal(strides.begin(), strides.end(), meta.strides.begin(), meta.strides.end());
  } catch (const Error&) {
    return false;
  }
}

SymInt as_size(const Argument& value) {
  if (value.kind() != ArgumentKind::integer && value.kind() != ArgumentKind::sym_int) {
    throw FormatError("a size, stride or offset must be an integer");
  }
  return value.sym_int();
}

std::string float_literal(double value) {
  const auto bits = std::bit_cast<uint64_t>(value);
  if (std::isnan(value)) {
    const bool is_usual = bits == std::bit_cast<uint64_t>(std::numeric_limits<double>::quiet_NaN());
    return is_usual ? "nan" : fmt::format("nan({:#x})", bits);
  }
  const std::string digits = fmt::format("{}", value);
  return digits.find_first_of(".ei") == std::string::npos ? digits + ".0" : digits;
}

std::string device_literal(Device device) {
  const std::string name = to_string(device);
  const bool is_plain = is_device_word(std::string_view(name).substr(0, name.find(':')));
  return is_plain ? name : fmt::format("device({})", in_quotes(name));
}

void append_item(std::string& list, std::string_view item) {
  if (!list.empty()) list += ", ";
  list += item;
}

}  // namespace

std::string in_quotes(std::string_view bytes) {
  std::string escaped;
  for (const char c : bytes) {
    if (c == '"' || c == '\\' || c == '\n') escaped += '\\';
    escaped += c == '\n' ? 'n' : c;
  }
  if (printable(escaped) == escaped) return '"' + escaped + '"';
  std::string ascii;
  for (const char c : escaped) {
    const auto byte = static_cast<unsigned char>(c);
    ascii += byte >= 0x20 && byte < 0x7f ? std::string(1, c) : fmt::format("\\x{:02x}", byte);
  }
  return '"' + ascii + '"';
}

bool is_constant_word(std::string_view word) {
  return word == "nan" || word == "inf" || word == "complex" || word == "bytes" ||
         word == "device" || is_device_word(word) || named_constant(word);
}

OpId find_written_operator(const std::string& name) {
  OpId op = find_operator(name);
  if (name.find('.') != std::string::npos) return op;
  if (op == nullptr) op = find_operator("higher_order." + name);
  return op != nullptr ? op : find_operator("aten." + name);
}

void LiteralReader::symbol() {
  const std::string_view name = scanner_.word("the name of a symbol");
  if (!detail::is_identifier(name) || is_symbol(name)) {
    throw FormatError(fmt::format("{} is not a new name for a symbol", detail::shown(name)));
  }
  if (scanner_.accept(':')) {
    if (!scanner_.accept("float")) scanner_.fail_expecting("'float'");
    symbols_[name] = mode_.shapes().create_float_symbol(name);
    return;
  }
  SymbolSpec spec;
  if (scanner_.peek() == '(') {
    scanner_.list('(', ')', [&] {
      const std::string_view field = scanner_.peek_word();
      if (field != "hint" && field != "min" && field != "max") {
        scanner_.fail_expecting("'hint', 'min' or 'max'");
      }
      scanner_.accept(field);
      scanner_.expect('=');
      if (field == "hint") {
        spec.hint = scanner_.integer();
      } else {
        (field == "min" ? spec.min : spec.max) = scanner_.integer();
      }
    });
  }
  symbols_[name] = detail::declare_symbol(mode_.shapes(), name, spec);
}

std::string LiteralWriter::symbols() const {
  std::string lines;
  for (const Symbol& symbol : shapes_.symbols()) {
    if (!mentioned_.contains(symbol.name)) continue;
    lines += "symbol " + printable(symbol.name);
    const SymbolSpec& spec = symbol.declared;
    std::string fields;
    if (spec.hint) append_item(fields, fmt::format("hint={}", *spec.hint));
    if (spec.min != SymbolSpec().min) append_item(fields, fmt::format("min={}", spec.min));
    if (spec.max != SymbolSpec().max) append_item(fields, fmt::format("max={}", spec.max));
    if (symbol.is_float) {
      lines += ": float";
    } else if (!fields.empty()) {
      lines += '(' + fields + ')';
    }
    lines += '\n';
  }
  return lines;
}

Argument LiteralReader::expression() {
  return parse_expression(scanner_.expression(), mode_.shapes(), [&](std::string_view name) {
    const auto found = symbols_.find(name);
    if (found == symbols_.end()) {
      throw FormatError(fmt::format("the symbol {} is not declared", detail::shown(name)));
    }
    return found->second;
  });
}

std::string LiteralWriter::expression(ExprId expr) {
  const std::string text = printable(shapes_.to_string(expr));
  for (size_t at = 0; at < text.size();) {
    Scanner rest(std::string_view(text).substr(at));
    const std::string_view word = text[at] == ' ' ? "" : rest.peek_word();
    if (!word.empty()) mentioned_.emplace(word);
    at += std::max<size_t>(word.size(), 1);
  }
  return text;
}

Argument LiteralReader::lasting(const Argument& value) {
  return mode_.context().constant(mode_.context().intern(value));
}

Argument LiteralReader::value(size_t depth) {
  if (const std::optional<Argument> number = scanner_.number()) return *number;
  if (scanner_.at_string()) return lasting(std::string_view(scanner_.string()));
  if (scanner_.accept('(')) {
    const Argument value = expression();
    scanner_.expect(')');
    return value;
  }
  if (scanner_.peek() != '[') return word_value();
  if (depth == limits::max_list_nesting) {
    detail::throw_past_limit("the nesting of a list", depth, "max_list_nesting");
  }
  std::vector<Argument> items;
  scanner_.list('[', ']', [&] { items.push_back(value(depth + 1)); });
  return lasting(Argument::list(items));
}

Argument LiteralReader::word_value() {
  const std::string_view word = scanner_.word("a constant");
  if (const std::optional<Argument> constant = named_constant(word)) return *constant;
  if (word == "complex") {
    std::array<double, 2> parts{};
    for (size_t part = 0; part < parts.size(); ++part) {
      scanner_.expect(part == 0 ? '(' : ',');
      const std::optional<Argument> number = scanner_.number();
      if (!number) scanner_.fail_expecting("a number");
      parts[part] = number->kind() == ArgumentKind::integer ? static_cast<double>(number->integer())
                                                            : number->floating();
    }
    scanner_.expect(')');
    return lasting(Argument::complex(parts));
  }
  std::string text(word);
  if (word == "bytes" || word == "device") {
    scanner_.expect('(');
    text = scanner_.string();
    scanner_.expect(')');
    if (word == "bytes") return lasting(Argument::bytes(text));
  } else if (!is_device_word(word)) {
    if (is_symbol(word)) return symbols_.at(word);
    throw FormatError(fmt::format("{} is not a constant or a symbol", detail::shown(word)));
  } else if (scanner_.accept(':')) {
    text += fmt::format(":{}", scanner_.integer());
  }
  // The kind may be one that only the writer of the text knew.
  const std::string kind = text.substr(0, text.find(':'));
  if (detail::is_identifier(kind)) device_kind(kind);
  if (const std::optional<Device> device = parse_device(text)) return *device;
  throw FormatError(fmt::format("{} is not a device", detail::shown(text)));
}

std::string LiteralWriter::value(const Argument& value) {
  switch (value.kind()) {
    case ArgumentKind::tensor: return tensor(shapes_.context().meta(value.tensor().meta));
    case ArgumentKind::floating: return float_literal(value.floating());
    case ArgumentKind::device: return device_literal(value.device());
    case ArgumentKind::sym_int:
    case ArgumentKind::sym_bool:
    case ArgumentKind::sym_float: return '(' + expression(value.expr()) + ')';
    case ArgumentKind::string: return in_quotes(value.text());
    case ArgumentKind::bytes: return fmt::format("bytes({})", in_quotes(value.text()));
    case ArgumentKind::complex:
      return fmt::format("complex({}, {})", float_literal(value.complex_parts()[0]),
                         float_literal(value.complex_parts()[1]));
    case ArgumentKind::list: {
      std::string items;
      for (const Argument& item : value.items()) append_item(items, this->value(item));
      return '[' + items + ']';
    }
    default: return to_string(value, shapes_);
  }
}

Argument LiteralReader::of_kind(ArgumentKind kind, std::string_view what) {
  Scanner before = scanner_;
  const Argument read = value(0);
  if (read.kind() != kind) before.fail_expecting(what);
  return read;
}

std::vector<SymInt> LiteralReader::sizes() {
  std::vector<SymInt> sizes;
  scanner_.list('[', ']', [&] {
    if (sizes.size() == Context::max_rank) {
      detail::throw_past_limit("the rank of a tensor", Context::max_rank, "max_rank");
    }
    sizes.push_back(as_size(expression()));
  });
  return sizes;
}

std::string LiteralWriter::sizes(std::span<const SymInt> sizes) {
  std::string items;
  for (const SymInt size : sizes) {
    append_item(items,
                size.is_symbolic() ? expression(size.expr()) : std::to_string(size.integer()));
  }
  return '[' + items + ']';
}

Argument LiteralReader::example() {
  const Argument first = value(0);
  if (first.kind() != ArgumentKind::dtype || scanner_.peek() != '[') return first;
  const std::vector<SymInt> shape = sizes();
  const std::vector<SymInt> strides =
      scanner_.accept("strides") ? sizes() : row_major_strides(shape, mode_.shapes());
  if (strides.size() != shape.size()) {
    throw FormatError(
        fmt::format("a tensor has {} sizes but {} strides", shape.size(), strides.size()));
  }
  return mode_.tensor(attributes({.dtype = first.dtype(), .sizes = shape, .strides = strides}));
}

TensorMeta LiteralReader::attributes(TensorMeta meta) {
  while (true) {
    const std::string_view word = scanner_.peek_word();
    if (scanner_.accept("offset")) {
      meta.offset = as_size(value(0));
    } else if (scanner_.accept("on")) {
      meta.device = of_kind(ArgumentKind::device, "a device").device();
    } else if (const auto flag = find_field(tensor_flags, word)) {
      meta.*flag = scanner_.accept(word);
    } else if (const std::optional<Layout> layout = parse_layout(word)) {
      scanner_.accept(word);
      meta.layout = *layout;
    } else {
      return meta;
    }
  }
}

std::string LiteralWriter::tensor(const TensorMeta& meta) {
  std::string text = fmt::format("{}{}", to_string(meta.dtype), sizes(meta.sizes));
  if (!has_row_major_strides(meta, shapes_)) text += " strides " + sizes(meta.strides);
  if (meta.offset != SymInt(0)) text += " offset " + value(meta.offset);
  if (meta.device != Device()) text += " on " + device_literal(meta.device);
  if (meta.layout != Layout::strided) text += fmt::format(" {}", to_string(meta.layout));
  for (const auto& [name, flag] : tensor_flags) {
    if (meta.*flag) text += fmt::format(" {}", name);
  }
  return text;
}

Settings LiteralReader::settings(Settings settings) {
  scanner_.list('(', ')', [&] {
    const std::string_view name = scanner_.word("the name of a setting");
    scanner_.expect('=');
    if (const auto flag = find_field(setting_flags, name)) {
      settings.*flag = of_kind(ArgumentKind::boolean, "True or False").boolean();
    } else if (const auto autocast = find_field(setting_autocasts, name)) {
      (settings.*autocast).reset();
      if (!scanner_.accept("None")) {
        settings.*autocast = of_kind(ArgumentKind::dtype, "a dtype or None").dtype();
      }
    } else if (name == "default_dtype") {
      settings.default_dtype = of_kind(ArgumentKind::dtype, "a dtype").dtype();
    } else if (name == "default_device") {
      settings.default_device = of_kind(ArgumentKind::device, "a device").device();
    } else {
      throw FormatError(fmt::format("{} is not a setting", detail::shown(name)));
    }
  });
  return settings;
}

std::string LiteralWriter::settings(const Settings& settings, const Settings& base) {
  std::string fields;
  const auto add = [&](std::string_view name, std::string_view value) {
    append_item(fields, fmt::format("{}={}", name, value));
  };
  if (settings.default_dtype != base.default_dtype) {
    add("default_dtype", to_string(settings.default_dtype));
  }
  if (settings.default_device != base.default_device) {
    add("default_device", device_literal(settings.default_device));
  }
  for (const auto& [name, flag] : setting_flags) {
    if (settings.*flag != base.*flag) add(name, settings.*flag ? "True" : "False");
  }
  for (const auto& [name, autocast] : setting_autocasts) {
    const std::optional<DType> dtype = settings.*autocast;
    if (dtype != base.*autocast) add(name, dtype ? to_string(*dtype) : "None");
  }
  return '(' + fields + ')';
}

}  // namespace refold::text
