// A guard is added only where the declarations and earlier guards prove nothing, so each one that
// is settled from hints is a violation. What it did shows in what has become of its symbols.
#include "refold/graph/constraints.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>

namespace refold {
namespace {

bool mentions(std::string_view expression, std::string_view name) {
  const auto is_in_name = [&](size_t at) {
    return at < expression.size() &&
           (std::isalnum(static_cast<unsigned char>(expression[at])) != 0 || expression[at] == '_');
  };
  for (size_t at = expression.find(name); at != std::string_view::npos;
       at = expression.find(name, at + 1)) {
    if (!is_in_name(at - 1) && !is_in_name(at + name.size())) return true;
  }
  return false;
}

void find_input(const Program& program, ConstraintViolation& violation) {
  const ShapeEnv& shapes = program.mode().shapes();
  for (const ValueId input : program.root().inputs()) {
    const Argument* example = program.root().recorded(input);
    if (example == nullptr || (!example->is_tensor() && example->kind() != ArgumentKind::sym_int))
      continue;
    const SymInt scalar = example->is_tensor() ? SymInt() : example->sym_int();
    const std::span<const SymInt> sizes = example->is_tensor()
                                              ? program.context().meta(example->tensor().meta).sizes
                                              : std::span(&scalar, 1);
    const auto found = std::ranges::find_if(sizes, [&](SymInt size) {
      return size.is_symbolic() && mentions(shapes.to_string(size), violation.symbol);
    });
    if (found == sizes.end()) continue;
    violation.input = program.root().label(input).name;
    violation.dimension = example->is_tensor() ? static_cast<int>(found - sizes.begin()) : -1;
    return;
  }
}

// The largest small number that is known to divide the size.
int64_t known_divisor(Size size, int64_t hint) {
  for (int64_t divisor = std::min<int64_t>(hint, 1024); divisor > 1; --divisor) {
    if (hint % divisor == 0 && known(mod(size, divisor) == 0)) return divisor;
  }
  return 1;
}

ConstraintViolation judge(const Symbol& symbol, ShapeEnv& shapes) {
  const Size now = shapes.size(symbol.value);
  const auto verdict = [&](ConstraintKind kind, std::string declaration) {
    return ConstraintViolation{
        .kind = kind, .symbol = symbol.name, .declaration = std::move(declaration)};
  };
  if (!now.is_symbolic())
    return verdict(ConstraintKind::specialised,
                   fmt::format("Dim.STATIC (it is always {})", now.integer()));
  if (now.expr() != symbol.value.expr())
    return verdict(ConstraintKind::tied,
                   fmt::format("{} = {}", symbol.name, shapes.to_string(now.expr())));
  const SizeRange range = shapes.range(now);
  const bool is_narrowed = range.min > symbol.declared.min || range.max < symbol.declared.max;
  const int64_t divisor = known_divisor(now, *symbol.declared.hint);
  const std::string bounds = fmt::format(
      "min={}{}", ceil_div(range.min, divisor).integer(),
      range.max > INT64_MAX - divisor ? "" : fmt::format(", max={}", range.max / divisor));
  if (divisor > 1)
    return verdict(ConstraintKind::restricted,
                   fmt::format("{} * Dim(\"{}_{}\", {})", divisor, symbol.name, divisor, bounds));
  if (is_narrowed)
    return verdict(ConstraintKind::narrowed, fmt::format("Dim(\"{}\", {})", symbol.name, bounds));
  return verdict(ConstraintKind::restricted, "Dim.AUTO, which takes the guard as given");
}

}  // namespace

std::string_view to_string(ConstraintKind kind) {
  constexpr std::array names = {"specialised", "narrowed", "tied", "restricted"};
  return names.at(static_cast<size_t>(kind));
}

std::vector<ConstraintViolation> constraint_violations(const Program& program) {
  ShapeEnv& shapes = program.mode().shapes();
  std::vector<ConstraintViolation> violations;
  for (const Guard& guard : shapes.guards()) {
    if (guard.is_runtime_assert) continue;
    const std::string condition = shapes.to_string(guard.condition);
    std::optional<ConstraintViolation> worst;
    for (const Symbol& symbol : shapes.symbols()) {
      if (!symbol.declared.hint || !mentions(condition, symbol.name)) continue;
      ConstraintViolation violation = judge(symbol, shapes);
      const auto weight = [](ConstraintKind kind) {
        return kind == ConstraintKind::narrowed ? 2 : kind == ConstraintKind::restricted ? 1 : 3;
      };
      if (!worst || weight(violation.kind) >= weight(worst->kind)) worst = std::move(violation);
    }
    if (!worst) continue;
    worst->guard = condition;
    worst->op = guard.op;
    worst->source = guard.source;
    worst->module = guard.module;
    worst->stack = guard.stack;
    find_input(program, *worst);
    violations.push_back(std::move(*worst));
  }
  return violations;
}

}  // namespace refold
