// Reads size expressions. SymPy's `srepr` is itself Python, so one precedence-climbing parser reads
// both it and our printed form; they differ only in the functions that they call.
#include <algorithm>
#include <charconv>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "refold/core/shape_env.h"
#include "refold/logging/error.h"
#include "refold/logging/printable.h"
#include "symbolic/scalar.h"

namespace refold {
namespace {

using detail::Scalars;

// Above what the printer writes for the deepest expression.
constexpr int max_text_nesting = 4 * detail::ExprTable::max_depth;
constexpr size_t max_expression_bytes = size_t{1} << 20;

constexpr int not_level = 3;
constexpr int comparison_level = 4;
constexpr int sign_level = 11;

struct InfixOperator {
  std::string_view sign;
  int level;
  Scalars::Binary apply;
};

// A sign comes before any other that it starts with.
constexpr InfixOperator infix_operators[] = {
    {"**", 12, &Scalars::power},        {"*", 10, &Scalars::multiply},
    {"//", 10, &Scalars::floor_divide}, {"/", 10, &Scalars::divide},
    {"%", 10, &Scalars::modulo},        {"+", 9, &Scalars::add},
    {"-", 9, &Scalars::subtract},       {"<<", 8, &Scalars::shift_left},
    {">>", 8, &Scalars::shift_right},   {"&", 7, &Scalars::bit_and},
    {"^", 6, &Scalars::bit_xor},        {"|", 5, &Scalars::bit_or},
    {"==", 4, &Scalars::equal},         {"!=", 4, &Scalars::not_equal},
    {"<=", 4, &Scalars::at_most},       {">=", 4, &Scalars::at_least},
    {"<", 4, &Scalars::less},           {">", 4, &Scalars::greater},
    {"and", 2, &Scalars::bit_and},      {"or", 1, &Scalars::bit_or},
};

struct NamedBinary {
  std::string_view name;
  Scalars::Binary apply;
  bool takes_any_number = false;
};

constexpr NamedBinary named_binaries[] = {
    {"FloorDiv", &Scalars::floor_divide},
    {"CleanDiv", &Scalars::floor_divide},
    {"Max", &Scalars::maximum, true},
    {"Min", &Scalars::minimum, true},
    {"max", &Scalars::maximum, true},
    {"min", &Scalars::minimum, true},
    {"Pow", &Scalars::power},
    {"PowByNatural", &Scalars::power},
    {"FloatPow", &Scalars::power},
    {"Mod", &Scalars::modulo},
    {"PythonMod", &Scalars::modulo},
    {"IntTrueDiv", &Scalars::divide},
    {"FloatTrueDiv", &Scalars::divide},
    {"RoundDecimal", &Scalars::round_to_digits},
    {"round", &Scalars::round_to_digits},
    {"LShift", &Scalars::shift_left},
    {"RShift", &Scalars::shift_right},
    {"BitwiseFn_bitwise_and", &Scalars::bit_and},
    {"BitwiseFn_bitwise_or", &Scalars::bit_or},
    {"BitwiseFn_bitwise_xor", &Scalars::bit_xor},
    {"And", &Scalars::bit_and, true},
    {"Or", &Scalars::bit_or, true},
    {"Xor", &Scalars::bit_xor, true},
    {"Equality", &Scalars::equal},
    {"Eq", &Scalars::equal},
    {"Unequality", &Scalars::not_equal},
    {"Ne", &Scalars::not_equal},
    {"LessThan", &Scalars::at_most},
    {"StrictLessThan", &Scalars::less},
    {"GreaterThan", &Scalars::at_least},
    {"StrictGreaterThan", &Scalars::greater},
};

struct NamedUnary {
  std::string_view name;
  Scalars::Unary apply;
};

constexpr NamedUnary named_unaries[] = {
    {"Not", &Scalars::invert},          {"Abs", &Scalars::absolute},
    {"abs", &Scalars::absolute},        {"ToFloat", &Scalars::to_float},
    {"float", &Scalars::to_float},      {"FloorToInt", &Scalars::floor},
    {"floor", &Scalars::floor},         {"CeilToInt", &Scalars::ceil},
    {"ceiling", &Scalars::ceil},        {"ceil", &Scalars::ceil},
    {"TruncToInt", &Scalars::truncate}, {"trunc", &Scalars::truncate},
    {"int", &Scalars::truncate},        {"RoundToInt", &Scalars::round},
    {"round", &Scalars::round},         {"sqrt", &Scalars::square_root},
};

constexpr bool is_decimal_digit(char c) { return c >= '0' && c <= '9'; }
// Bytes past ASCII are the letters of other scripts.
constexpr bool is_name_character(char c) {
  return is_decimal_digit(c) || c == '_' || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z') ||
         (c & 0x80) != 0;
}

std::optional<Argument> named_constant(std::string_view name) {
  if (name == "True" || name == "true") return true;
  if (name == "False" || name == "false") return false;
  if (name == "int_oo") return std::numeric_limits<int64_t>::max();
  if (name == "oo" || name == "math.inf") return std::numeric_limits<double>::infinity();
  if (name == "nan" || name == "math.nan") return std::numeric_limits<double>::quiet_NaN();
  return std::nullopt;
}

// SymPy writes `s/2` as `Mul(Rational(1, 2), s)`, so a value on its way has a denominator.
struct ParsedValue {
  Argument numerator;
  int64_t denominator = 1;
};

class ExpressionParser {
 public:
  ExpressionParser(std::string_view text, ShapeEnv& shapes, const SymbolResolver& resolve)
      : text_(text), scalars_(shapes), resolve_(resolve) {}

  Argument parse() {
    const Argument result = plain(expression(0));
    if (peek() != '\0' || position_ < text_.size()) fail("expected an operator or the end");
    return result;
  }

  [[noreturn]] void fail(const std::string& problem) const {
    constexpr size_t shown = 80;
    const std::string_view start = detail::first_characters(text_, shown);
    throw FormatError("in the expression '" + printable(start) +
                      (start.size() < text_.size() ? "...'" : "'") + ", at column " +
                      std::to_string(position_ + 1) + ": " + problem);
  }

 private:
  char peek() {
    while (position_ < text_.size() && (text_[position_] == ' ' || text_[position_] == '\t')) {
      ++position_;
    }
    return position_ < text_.size() ? text_[position_] : '\0';
  }

  bool is_next(std::string_view token) {
    if (peek() != token[0] || !text_.substr(position_).starts_with(token)) return false;
    const size_t end = position_ + token.size();
    return !is_name_character(token[0]) || end == text_.size() || !is_name_character(text_[end]);
  }

  bool accept(std::string_view token) {
    if (!is_next(token)) return false;
    position_ += token.size();
    return true;
  }

  void require(std::string_view token) {
    if (!accept(token)) fail("expected '" + std::string(token) + "'");
  }

  // Outside `floor` and its kin, PyTorch leaves a symbolic fraction only where it is whole.
  Argument plain(const ParsedValue& value) const {
    if (value.denominator == 1) return value.numerator;
    return value.numerator.is_symbolic_scalar()
               ? scalars_.floor_divide(value.numerator, value.denominator)
               : scalars_.divide(value.numerator, value.denominator);
  }

  ParsedValue expression(int level) {
    if (++nesting_ > max_text_nesting) {
      throw LimitError("the text of a size expression is nested deeper than the limit of " +
                       std::to_string(max_text_nesting) + " levels");
    }
    ParsedValue left = operand();
    bool compared = false;
    while (peek() != ')' && peek() != ',') {
      const auto* found = std::find_if(std::begin(infix_operators), std::end(infix_operators),
                                       [&](const InfixOperator& op) { return is_next(op.sign); });
      if (found == std::end(infix_operators) || found->level < level) break;
      if (found->level == comparison_level && std::exchange(compared, true)) {
        fail("join comparisons with 'and'");
      }
      position_ += found->sign.size();
      const int right_level = found->level > sign_level ? sign_level : found->level + 1;
      left = {infix(*found, plain(left), plain(expression(right_level)))};
    }
    --nesting_;
    return left;
  }

  Argument infix(const InfixOperator& op, const Argument& a, const Argument& b) const {
    // The printer has no other way to round down that needs no import.
    if (op.sign == "//" && b == Argument(1)) return scalars_.floor(a);
    if (op.level < not_level && !(detail::is_bool_scalar(a) && detail::is_bool_scalar(b))) {
      fail("'" + std::string(op.sign) + "' joins conditions");
    }
    return (scalars_.*op.apply)(a, b);
  }

  ParsedValue operand() {
    const char next = peek();
    if (is_decimal_digit(next) || next == '.') return {number()};
    if (is_next("-9223372036854775808")) return {number()};
    if (accept("-")) return {scalars_.negate(plain(expression(sign_level)))};
    if (accept("+")) return expression(sign_level);
    if (accept("not")) return {scalars_.invert(plain(expression(not_level)))};
    if (accept("(")) {
      const ParsedValue inner = expression(0);
      require(")");
      return inner;
    }
    const size_t start = position_;
    while (position_ < text_.size() &&
           (is_name_character(text_[position_]) || text_[position_] == '.')) {
      ++position_;
    }
    const std::string_view name = text_.substr(start, position_ - start);
    if (name.empty()) fail("expected a number, a name or '('");
    if (accept("(")) return call(name);
    const auto constant = named_constant(name);
    return {constant ? *constant : symbol(name)};
  }

  Argument symbol(std::string_view name) const {
    if (!detail::is_symbol_name(name)) fail("'" + printable(name) + "' cannot name a symbol");
    const Argument value = resolve_(name);
    if (value.kind() != ArgumentKind::integer && value.kind() != ArgumentKind::sym_int &&
        !detail::is_float_scalar(value) && !detail::is_bool_scalar(value)) {
      fail("unknown symbol '" + printable(name) + "'");
    }
    return value;
  }

  Argument number() {
    const char* const start = text_.data() + position_;
    const char* const end = text_.data() + text_.size();
    int64_t whole = 0;
    auto read = std::from_chars(start, end, whole);
    Argument value = whole;
    if (read.ptr != end && (*read.ptr == '.' || *read.ptr == 'e' || *read.ptr == 'E')) {
      double real = 0;
      read = std::from_chars(start, end, real);
      value = real;
    }
    if (read.ec == std::errc::result_out_of_range) fail("the number does not fit 64 bits");
    if (read.ec != std::errc()) fail("expected a number");
    position_ += read.ptr - start;
    return value;
  }

  // The string that is the first argument of a call. The keywords after it say nothing we need.
  std::string_view quoted_argument() {
    const char quote = peek();
    const size_t end = text_.find(quote, position_ + 1);
    if ((quote != '\'' && quote != '"') || end == std::string_view::npos) fail("expected a string");
    const std::string_view content = text_.substr(position_ + 1, end - position_ - 1);
    position_ = std::min(text_.find(')', end), text_.size());
    require(")");
    return content;
  }

  Argument quoted_float() {
    const std::string_view digits = quoted_argument();
    double value = 0;
    const auto read = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (read.ec != std::errc() || read.ptr != digits.data() + digits.size())
      fail("expected a float");
    return value;
  }

  Argument piecewise() {
    std::vector<std::pair<Argument, Argument>> cases;
    do {
      accept("ExprCondPair");
      require("(");
      const Argument value = plain(expression(0));
      require(",");
      cases.emplace_back(plain(expression(0)), value);
      require(")");
    } while (accept(","));
    require(")");
    Argument result = cases.back().second;
    for (size_t i = cases.size() - 1; i-- > 0;) {
      result = scalars_.choose(cases[i].first, cases[i].second, result);
    }
    return result;
  }

  ParsedValue call(std::string_view name) {
    if (name == "Symbol") return {symbol(quoted_argument())};
    if (name == "Float") return {quoted_float()};
    if (name == "Piecewise") return {piecewise()};
    ParsedValue first = expression(0);
    if (name == "Add" || name == "Mul") {
      while (accept(",")) first = combine(name == "Add", first, expression(0));
    }
    if (name == "Add" || name == "Mul" || name == "Integer" || name == "Identity") {
      require(")");
      return first;
    }
    std::vector<Argument> rest;
    while (accept(",")) rest.push_back(plain(expression(0)));
    require(")");
    if (name == "Rational" && rest.size() == 1 && rest[0].kind() == ArgumentKind::integer &&
        rest[0].integer() > 0) {
      return {detail::as_argument(scalars_.size(plain(first))), rest[0].integer()};
    }
    return {rest.empty() ? call_with_one(name, first) : call_with_more(name, plain(first), rest)};
  }

  Argument fraction(const ParsedValue& value) const {
    return value.denominator == 1 ? value.numerator
                                  : scalars_.divide(value.numerator, value.denominator);
  }

  ParsedValue combine(bool adds, const ParsedValue& a, const ParsedValue& b) const {
    const Scalars::Binary apply = adds ? &Scalars::add : &Scalars::multiply;
    if ((a.denominator == 1 && b.denominator == 1) || detail::is_float_scalar(a.numerator) ||
        detail::is_float_scalar(b.numerator)) {
      return {(scalars_.*apply)(fraction(a), fraction(b))};
    }
    const int64_t below = (Size(a.denominator) * b.denominator).integer();
    if (!adds) return {scalars_.multiply(a.numerator, b.numerator), below};
    return {scalars_.add(scalars_.multiply(a.numerator, b.denominator),
                         scalars_.multiply(b.numerator, a.denominator)),
            below};
  }

  Argument call_with_one(std::string_view name, const ParsedValue& value) const {
    std::string_view bare = name;
    for (const std::string_view prefix : {"math.", "OpaqueUnaryFn_"}) {
      if (bare.starts_with(prefix)) bare.remove_prefix(prefix.size());
    }
    const Argument a = fraction(value);
    for (const NamedUnary& function : named_unaries) {
      if (function.name == bare) return (scalars_.*function.apply)(a);
    }
    if (const auto function = detail::find_float_function(bare)) return scalars_.call(*function, a);
    if (name == "TruncToFloat") return scalars_.to_float(scalars_.truncate(a));
    fail_on_function(name, 1);
  }

  Argument call_with_more(std::string_view name, Argument a, std::span<const Argument> rest) const {
    for (const NamedBinary& function : named_binaries) {
      if (function.name != name || (rest.size() > 1 && !function.takes_any_number)) continue;
      for (const Argument& next : rest) a = (scalars_.*function.apply)(a, next);
      return a;
    }
    if (name == "CeilDiv" && rest.size() == 1) {
      return detail::as_argument(ceil_div(scalars_.size(a), scalars_.size(rest[0])));
    }
    if (name == "IsNonOverlappingAndDenseIndicator" && rest.size() % 2 == 1)
      return is_dense(a, rest);
    if (name == "ModularIndexing" && rest.size() == 2) {
      return scalars_.modulo(scalars_.floor_divide(a, rest[0]), rest[1]);
    }
    if ((name == "Where" || name == "ITE") && rest.size() == 2)
      return scalars_.choose(a, rest[0], rest[1]);
    fail_on_function(name, rest.size() + 1);
  }

  // 1 if the sizes and then the strides cover their memory once, else 0. PyTorch sorts the strides,
  // which symbols do not allow. It is the same to ask that, without the dimensions of size 1, the
  // strides differ and each is 1 or the end of another dimension.
  Argument is_dense(const Argument& first, std::span<const Argument> rest) const {
    std::vector<Size> sizes{scalars_.size(first)};
    for (const Argument& next : rest) sizes.push_back(scalars_.size(next));
    const size_t rank = sizes.size() / 2;
    const std::span<const Size> strides = std::span(sizes).last(rank);
    Condition dense = rank > 1 ? Condition(true) : (sizes[0] < 2) | (strides[0] == 1);
    for (size_t i = 0; rank > 1 && i < rank; ++i) {
      Condition follows = strides[i] == 1;
      Condition differs = true;
      for (size_t j = 0; j < rank; ++j) {
        if (j != i) follows = follows | ((sizes[j] > 1) & (strides[i] == strides[j] * sizes[j]));
        if (j < i) differs = differs & ((sizes[j] == 1) | (strides[i] != strides[j]));
      }
      dense = dense & ((sizes[i] == 1) | (follows & differs));
    }
    return detail::as_argument(scalars_.size(detail::as_argument(dense)));
  }

  [[noreturn]] void fail_on_function(std::string_view name, size_t count) const {
    fail("there is no function '" + printable(name) + "' of " + std::to_string(count) +
         (count == 1 ? " argument" : " arguments"));
  }

  std::string_view text_;
  size_t position_ = 0;
  int nesting_ = 0;
  Scalars scalars_;
  const SymbolResolver& resolve_;
};

}  // namespace

bool detail::is_symbol_name(std::string_view name) {
  return !name.empty() && !is_decimal_digit(name[0]) &&
         std::all_of(name.begin(), name.end(), is_name_character) && name != "and" &&
         name != "or" && name != "not" && !named_constant(name) && printable(name) == name;
}

Argument parse_expression(std::string_view text, ShapeEnv& shapes, const SymbolResolver& resolve) {
  if (text.size() > max_expression_bytes) {
    throw LimitError("the text of a size expression is longer than the limit of " +
                     std::to_string(max_expression_bytes) + " bytes");
  }
  ExpressionParser parser(text, shapes, resolve);
  try {
    return shapes.canonical(parser.parse());
  } catch (const ShapeError& error) {
    parser.fail(error.what());
  }
}

}  // namespace refold
