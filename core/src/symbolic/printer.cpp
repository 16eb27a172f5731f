// The printed form. It puts back what the normal form takes apart: `a - b*(a//b)` reads `a % b`,
// a comparison has two sides, and a negated conjunction is a disjunction.
#include "symbolic/printer.h"

#include <bit>
#include <charconv>
#include <cmath>
#include <vector>

#include "symbolic/evaluate.h"
#include "symbolic/polynomial.h"

namespace refold::detail {
namespace {

// Python's, from the loosest.
enum class Binding : uint8_t {
  disjunction,
  conjunction,
  negation,
  comparison,
  bitwise,
  sum,
  product,
  sign,
  power,
  atom
};

struct Printed {
  std::string text;
  Binding binding = Binding::atom;
  bool is_division = false;

  std::string within(Binding needed) const { return binding < needed ? "(" + text + ")" : text; }
};

// A multiple of `body`, or a plain number if that is empty.
struct Addend {
  Wide coefficient;
  Printed body;
};

std::string magnitude_text(Wide value) {
  return std::to_string(static_cast<uint64_t>(value < 0 ? -value : value));
}

Printed print_float(double value) {
  if (std::isnan(value)) return {"math.nan"};
  const Binding binding = std::signbit(value) ? Binding::sign : Binding::atom;
  if (std::isinf(value)) return {value < 0 ? "-math.inf" : "math.inf", binding};
  char buffer[32];
  std::string text(buffer, std::to_chars(buffer, buffer + sizeof buffer, value).ptr);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return {text, binding};
}

Printed join_addends(std::vector<Addend> addends) {
  std::erase_if(addends, [](const Addend& addend) { return addend.coefficient == 0; });
  if (addends.empty()) return {"0"};
  if (addends.size() == 1 && addends[0].coefficient == 1 && !addends[0].body.text.empty()) {
    return addends[0].body;
  }
  std::stable_partition(addends.begin(), addends.end(),
                        [](const Addend& addend) { return addend.coefficient > 0; });
  std::string text;
  for (const auto& [coefficient, body] : addends) {
    const bool first = text.empty();
    text += coefficient < 0 ? (first ? "-" : " - ") : (first ? "" : " + ");
    // A leading sign or a coefficient would bind to the numerator of a division.
    const std::string tight = body.within(body.is_division ? Binding::power : Binding::product);
    if (body.text.empty()) {
      text += magnitude_text(coefficient);
    } else if (coefficient != 1 && coefficient != -1) {
      text += magnitude_text(coefficient) + "*" + tight;
    } else {
      text += first && coefficient < 0 ? tight : body.within(Binding::product);
    }
  }
  if (addends.size() > 1) return {text, Binding::sum};
  if (!addends[0].body.text.empty()) return {text, Binding::product};
  return {text, addends[0].coefficient < 0 ? Binding::sign : Binding::atom};
}

class ExpressionPrinter {
 public:
  ExpressionPrinter(ExprTable& table, std::span<const Symbol> symbols)
      : table_(table), algebra_(table), symbols_(symbols) {}

  Printed print(ExprId id) {
    const Expr& expr = table_[id];
    switch (expr.kind) {
      case ExprKind::integer:
      case ExprKind::sum: return join_addends(addends(id));
      case ExprKind::product: return product(expr);
      case ExprKind::symbol:
      case ExprKind::float_symbol:
        // An id from another environment, or from before a roll-back, has no name here.
        if (static_cast<size_t>(expr.value) >= symbols_.size()) return {"?"};
        return {symbols_[expr.value].name};
      case ExprKind::floor_div: return infix(expr, "//", Binding::product);
      case ExprKind::min: return call("min", expr);
      case ExprKind::max: return call("max", expr);
      case ExprKind::power: return infix(expr, "**", Binding::power);
      case ExprKind::bit_and: return infix(expr, " & ", Binding::bitwise);
      case ExprKind::bit_or: return infix(expr, " | ", Binding::bitwise);
      case ExprKind::bit_xor: return infix(expr, " ^ ", Binding::bitwise);
      case ExprKind::indicator:
        return {"1*" + print(expr.a()).within(Binding::atom), Binding::product};
      case ExprKind::floor:
        return {print(expr.a()).within(Binding::atom) + "//1", Binding::product, true};
      case ExprKind::truth: return {expr.value != 0 ? "True" : "False"};
      case ExprKind::negation: return negated(table_[expr.a()]);
      case ExprKind::at_most: return comparison(expr, " <= ", expr.value);
      case ExprKind::equal: return comparison(expr, " == ", expr.value);
      case ExprKind::conjunction: return connective(expr, false);
      case ExprKind::float_less: return infix(expr, " < ", Binding::comparison);
      case ExprKind::float_at_most: return infix(expr, " <= ", Binding::comparison);
      case ExprKind::float_equal: return infix(expr, " == ", Binding::comparison);
      case ExprKind::float_constant: return print_float(std::bit_cast<double>(expr.value));
      case ExprKind::to_float:
        return {"1.0*" + print(expr.a()).within(Binding::power), Binding::product};
      case ExprKind::float_call: return float_call(expr);
    }
    return {};
  }

 private:
  Printed infix(const Expr& expr, std::string_view sign, Binding binding) {
    const auto tighter = static_cast<Binding>(static_cast<int>(binding) + 1);
    // Python would convert an integer beside a float anyway.
    const bool converts = expr.kind == ExprKind::float_call;
    const auto operand = [&](ExprId own, ExprId other) {
      const bool bare = converts && table_[own].kind == ExprKind::to_float &&
                        (table_[other].kind != ExprKind::to_float || sign == "/");
      return print(bare ? table_[own].a() : own);
    };
    const bool chains = binding == Binding::sum || binding == Binding::product;
    return {operand(expr.a(), expr.b()).within(chains ? binding : tighter) + std::string(sign) +
                operand(expr.b(), expr.a()).within(tighter),
            binding, binding == Binding::product};
  }

  Printed call(std::string_view name, const Expr& expr) {
    std::string text = std::string(name) + "(";
    for (const Term& operand : expr.operands) {
      if (&operand != expr.operands.data()) text += ", ";
      text += print(operand.expr).text;
    }
    return {text + ")"};
  }

  Printed float_call(const Expr& expr) {
    const auto function = static_cast<FloatFunction>(expr.value);
    const std::string_view name = describe(function).name;
    if (function == FloatFunction::add) return infix(expr, " + ", Binding::sum);
    if (function == FloatFunction::power) return infix(expr, name, Binding::power);
    if (function < FloatFunction::power) return infix(expr, name, Binding::product);
    // With a count of digits, Python's `round` gives a float.
    if (function == FloatFunction::round) return {"round(" + print(expr.a()).text + ", 0)"};
    if (function == FloatFunction::round_to_digits) {
      const Expr& digits = table_[expr.b()];
      const std::string count =
          digits.kind == ExprKind::to_float
              ? print(digits.a()).text
              : std::to_string(std::llround(std::bit_cast<double>(digits.value)));
      return {"round(" + print(expr.a()).text + ", " + count + ")"};
    }
    return call(name, expr);
  }

  Printed product(const Expr& expr) {
    std::string text;
    for (size_t i = 0, end = 0; i < expr.operands.size(); i = end) {
      while (end < expr.operands.size() && expr.operands[end] == expr.operands[i]) ++end;
      if (i > 0) text += "*";
      text += print(expr.operands[i].expr).within(Binding::atom);
      if (end - i > 1) text += "**" + std::to_string(end - i);
    }
    return {text, Binding::product};
  }

  // Takes a multiple of `a % b` out of `p`, if all its terms are there.
  std::optional<Addend> take_remainder(Polynomial& p, const Expr& division) {
    const Split parts = algebra_.split(p, division.id);
    const Division times = algebra_.divide(parts.cofactor, algebra_.expand(division.b()));
    if (!times.remainder.is_zero() || !times.quotient.is_constant()) return std::nullopt;
    const Polynomial a = algebra_.expand(division.a());
    Polynomial rest = algebra_.add(parts.rest, a, times.quotient.constant);
    if (times.quotient.is_zero() || rest.terms.size() + a.terms.size() != parts.rest.terms.size()) {
      return std::nullopt;
    }
    p = std::move(rest);
    return Addend{-Wide{times.quotient.constant}, infix(division, " % ", Binding::product)};
  }

  // The constant comes last.
  std::vector<Addend> addends(ExprId id) {
    Polynomial p = algebra_.expand(id);
    std::vector<Addend> result;
    for (const ExprId factor : algebra_.distinct_factors(p)) {
      if (table_[factor].kind != ExprKind::floor_div) continue;
      auto remainder = attempt([&] { return take_remainder(p, table_[factor]); });
      if (remainder && *remainder) result.push_back(std::move(**remainder));
    }
    for (const Term& term : p.terms) result.push_back({term.coefficient, print(term.expr)});
    result.push_back({p.constant, {}});
    return result;
  }

  Printed comparison(const Expr& expr, std::string_view sign, Wide bound) {
    std::vector<Addend> all = addends(expr.a());
    bound -= all.back().coefficient;
    all.pop_back();
    std::vector<Addend> left;
    std::vector<Addend> right;
    for (Addend& addend : all) {
      const bool stays = addend.coefficient > 0;
      if (!stays) addend.coefficient = -addend.coefficient;
      (stays ? left : right).push_back(std::move(addend));
    }
    if (left.empty()) {
      left.swap(right);
      bound = -bound;
      if (expr.kind == ExprKind::at_most) sign = sign == " <= " ? " >= " : " <= ";
    }
    right.push_back({bound, {}});
    return {join_addends(std::move(left)).within(Binding::bitwise) + std::string(sign) +
                join_addends(std::move(right)).within(Binding::bitwise),
            Binding::comparison};
  }

  Printed negated(const Expr& expr) {
    switch (expr.kind) {
      case ExprKind::at_most: return comparison(expr, " >= ", Wide{expr.value} + 1);
      case ExprKind::equal: return comparison(expr, " != ", expr.value);
      case ExprKind::float_equal: return infix(expr, " != ", Binding::comparison);
      case ExprKind::negation: return print(expr.a());
      case ExprKind::conjunction: return connective(expr, true);
      default: return {"not " + print(expr.id).within(Binding::negation), Binding::negation};
    }
  }

  Printed connective(const Expr& conjunction, bool negate) {
    std::string text;
    for (const Term& operand : conjunction.operands) {
      if (!text.empty()) text += negate ? " or " : " and ";
      text +=
          (negate ? negated(table_[operand.expr]) : print(operand.expr)).within(Binding::negation);
    }
    return {text, negate ? Binding::disjunction : Binding::conjunction};
  }

  ExprTable& table_;
  Algebra algebra_;
  std::span<const Symbol> symbols_;
};

}  // namespace

std::string print_expression(ExprTable& table, std::span<const Symbol> symbols, ExprId id) {
  return ExpressionPrinter(table, symbols).print(id).text;
}

}  // namespace refold::detail
