#include "formats/pt2/records.h"

#include <fmt/format.h>

#include "formats/reading.h"

namespace refold::pt2 {
namespace {

template <class T, size_t count>
T decode(Json code, const std::pair<int64_t, T> (&known)[count], std::string_view what) {
  const auto number = as<int64_t>(code, what);
  for (const auto& [its_code, value] : known) {
    if (its_code == number) return value;
  }
  throw FormatError(fmt::format("the {} code {} is unknown", what, number));
}

}  // namespace

DType read_dtype(Json code) {
  using enum DType;
  static constexpr std::pair<int64_t, DType> known[] = {{7, float32},
                                                        {1, uint8},
                                                        {2, int8},
                                                        {3, int16},
                                                        {4, int32},
                                                        {5, int64},
                                                        {6, float16},
                                                        {8, float64},
                                                        {9, complex32},
                                                        {10, complex64},
                                                        {11, complex128},
                                                        {12, boolean},
                                                        {13, bfloat16},
                                                        {28, uint16},
                                                        {29, float8_e4m3fn},
                                                        {30, float8_e5m2},
                                                        {31, float8_e4m3fnuz},
                                                        {32, float8_e5m2fnuz},
                                                        {33, float8_e8m0fnu},
                                                        {34, uint32},
                                                        {35, uint64}};
  return decode(code, known, "dtype");
}

Layout read_layout(Json code) {
  using enum Layout;
  static constexpr std::pair<int64_t, Layout> known[] = {
      {7, strided},    {1, sparse_coo}, {2, sparse_csr}, {3, sparse_csc},
      {4, sparse_bsr}, {5, sparse_bsc}, {6, mkldnn}};
  return decode(code, known, "layout");
}

MemoryFormat read_memory_format(Json code) {
  using enum MemoryFormat;
  static constexpr std::pair<int64_t, MemoryFormat> known[] = {
      {1, contiguous_format}, {2, channels_last}, {3, channels_last_3d}, {4, preserve_format}};
  return decode(code, known, "memory format");
}

Device read_device(Json device) {
  const auto fields = as<JsonObject>(device, "device");
  const auto type = field<std::string_view>(fields, "type");
  const auto number = field_or<int64_t>(fields, "index", -1);
  if (!detail::is_identifier(type) || number < -1 || number > INT16_MAX)
    throw_wrong_type("device", device);
  return {type == "cpu" ? DeviceKind::cpu : device_kind(type), static_cast<int16_t>(number)};
}

RecordReader::RecordReader(FakeMode& mode, std::optional<Json> range_constraints) : mode_(mode) {
  if (!range_constraints) return;
  for (const auto [name, range] : as<JsonObject>(*range_constraints, "range_constraints")) {
    ranges_.emplace(name, range);
  }
}

void RecordReader::note_hints(const SourceValue& value) {
  const Json record = parser_.parse(*value.record);
  if (value.kind == ValueKind::sym_int) note_hint(record);
  if (value.kind != ValueKind::tensor) return;
  const auto fields = as<JsonObject>(record, "a tensor's metadata");
  for (const char* list : {"sizes", "strides"}) {
    for (const Json size : field<JsonArray>(fields, list)) note_hint(size);
  }
  if (const auto offset = find_field(fields, "storage_offset")) note_hint(*offset);
}

void RecordReader::note_hint(Json size) {
  const auto [key, value] = chosen(size, "a size");
  if (key != "as_expr") return;
  const auto fields = as<JsonObject>(value, key);
  const std::optional<Json> given = find_field(fields, "hint");
  if (!given) return;
  const HintedExpression expression{std::string(field<std::string_view>(fields, "expr_str")),
                                    as<int64_t>(chosen(*given, "hint").value, "hint")};
  constexpr std::string_view lone_symbol = "Symbol('";
  if (expression.text.starts_with(lone_symbol)) {
    const std::string_view rest = std::string_view(expression.text).substr(lone_symbol.size());
    hints_.emplace(rest.substr(0, rest.find('\'')), expression.hint);
  } else {
    derived_sizes_.push_back(expression);
  }
}

// A derived dimension such as `2*s0 + 1` may be the only place where its symbol shows.
void RecordReader::solve_for_hint(const HintedExpression& expression) {
  std::string unknown;
  bool has_one_unknown = true;
  const auto value_at = [&](int64_t guess) {
    const Argument value =
        parse_expression(expression.text, mode_.shapes(), [&](std::string_view name) {
          if (const auto known_hint = hints_.find(name); known_hint != hints_.end())
            return Argument(known_hint->second);
          has_one_unknown = has_one_unknown && (unknown.empty() || unknown == name);
          unknown = name;
          return Argument(guess);
        });
    return Size(value.kind() == ArgumentKind::integer ? value.integer() : 0);
  };
  const Size at_one = value_at(1);
  if (unknown.empty() || !has_one_unknown) return;
  const Size slope = value_at(2) - at_one;
  if (slope.is(0)) return;
  const int64_t solution = (floor_div(expression.hint - at_one, slope) + 1).integer();
  if (solution >= 0 && value_at(solution).is(expression.hint)) hints_.emplace(unknown, solution);
}

SymbolSpec RecordReader::spec_of(std::string_view name) const {
  SymbolSpec spec;
  if (const auto hint = hints_.find(name); hint != hints_.end()) spec.hint = hint->second;
  if (const auto range = ranges_.find(name); range != ranges_.end()) {
    const auto bounds = as<JsonObject>(range->second, name);
    if (!spec.hint) spec.min = INT64_MIN;
    if (const auto min = find_field(bounds, "min_val")) spec.min = clamped_integer(*min, "min_val");
    if (const auto max = find_field(bounds, "max_val")) spec.max = clamped_integer(*max, "max_val");
  }
  if (spec.hint) {
    spec.min = std::min(spec.min, *spec.hint);
    spec.max = std::max(spec.max, *spec.hint);
  }
  return spec;
}

Argument RecordReader::symbol(std::string_view name) {
  if (const auto found = symbols_.find(name); found != symbols_.end()) return found->second;
  ShapeEnv& shapes = mode_.shapes();
  const bool is_float = name.starts_with("zf") || name.starts_with("zuf");
  const SymbolSpec spec = spec_of(name);
  if (late_symbols_) {
    const auto [entry, is_new] = late_symbols_->try_emplace(std::string(name));
    if (is_new) {
      entry->second = is_float ? Argument(shapes.create_data_dependent_float())
                               : shapes.create_data_dependent(spec.min, spec.max).sym_int();
    }
    return entry->second;
  }
  Argument& made = symbols_[std::string(name)];
  if (!is_float) return made = detail::declare_symbol(shapes, name, spec);
  const Symbol* earlier = shapes.find_symbol(name);
  return made = earlier != nullptr && earlier->is_float ? SymFloat{earlier->value.expr()}
                                                        : shapes.create_float_symbol(name);
}

Argument RecordReader::scalar(Json value) {
  const auto [key, content] = chosen(value, "a size");
  if (key == "as_int") return as<int64_t>(content, key);
  if (key == "as_bool") return as<bool>(content, key);
  if (key == "as_float") return as_float(content);
  const auto text = field<std::string_view>(as<JsonObject>(content, key), "expr_str");
  if (const auto found = expressions_.find(text); found != expressions_.end()) return found->second;
  const Argument parsed = parse_expression(text, mode_.shapes(),
                                           [this](std::string_view name) { return symbol(name); });
  if (!late_symbols_) expressions_.emplace(text, parsed);
  return parsed;
}

SymInt RecordReader::size(Json value) {
  const Argument number = scalar(value);
  if (number.kind() != ArgumentKind::integer && number.kind() != ArgumentKind::sym_int)
    throw_wrong_type("a size", value);
  return number.sym_int();
}

FakeTensor RecordReader::tensor(JsonObject record) {
  TensorMeta meta{.dtype = read_dtype(field<Json>(record, "dtype")),
                  .requires_grad = field_or(record, "requires_grad", false)};
  if (const auto device = find_field(record, "device")) meta.device = read_device(*device);
  if (const auto layout = find_field(record, "layout")) meta.layout = read_layout(*layout);
  sizes_.clear();
  for (const Json item : field<JsonArray>(record, "sizes")) sizes_.push_back(size(item));
  const size_t rank = sizes_.size();
  for (const Json item : field<JsonArray>(record, "strides")) sizes_.push_back(size(item));
  if (meta.layout != Layout::strided) sizes_.resize(2 * rank);
  if (sizes_.size() != 2 * rank) {
    throw FormatError(fmt::format("it has {} sizes but {} strides", rank, sizes_.size() - rank));
  }
  if (const auto offset = find_field(record, "storage_offset")) meta.offset = size(*offset);
  meta.sizes = std::span(sizes_).first(rank);
  meta.strides = std::span(sizes_).last(rank);
  return mode_.tensor(meta);
}

Argument RecordReader::read(const SourceValue& value) {
  const ValueKind kind = value.kind;
  const Json record = parser_.parse(*value.record);
  for (const HintedExpression& derived : std::exchange(derived_sizes_, {})) solve_for_hint(derived);
  if (kind == ValueKind::tensor) return tensor(as<JsonObject>(record, "a tensor's metadata"));
  if (kind != ValueKind::custom_obj) return scalar(record);
  const auto type = field<std::string_view>(as<JsonObject>(record, "an object"), "class_fqn");
  return mode_.context().constant(mode_.context().intern(Argument::bytes(type)));
}

std::optional<Argument> RecordReader::read_late(const SourceValue& value) {
  late_symbols_.emplace();
  try {
    return read(value);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace refold::pt2
