// The out-of-line halves of `Size` and `Condition`.
#include "refold/core/size.h"

#include <string>

#include "refold/core/shape_env.h"
#include "refold/logging/error.h"
#include "symbolic/scalar.h"
#include "symbolic/solver.h"

namespace refold::detail {
namespace {

// The operands of an operation of which at least one is symbolic, under the present facts.
struct SizeOperands {
  SizeOperands(Size left, Size right)
      : shapes(*(left.is_symbolic() ? left : right).shapes()),
        solver(shapes.solver()),
        simplifier(solver.simplifier()),
        a(expand(left)),
        b(expand(right)) {}

  Polynomial expand(Size size) const {
    if (!size.is_symbolic()) return {size.integer()};
    if (size.shapes() != &shapes) throw UsageError("sizes from two ShapeEnvs cannot be combined");
    return solver.algebra().expand(solver.simplify(size.expr()));
  }
  Size result(const Polynomial& p) const {
    return p.is_constant() ? Size(p.constant) : Size(solver.algebra().intern(p), shapes);
  }

  ShapeEnv& shapes;
  Solver& solver;
  Simplifier& simplifier;
  Polynomial a;
  Polynomial b;
};

[[noreturn]] void throw_size_overflow(Size a, const char* sign, Size b) {
  throw ShapeError("arithmetic on sizes overflows 64 bits: " + std::to_string(a.integer()) + sign +
                   std::to_string(b.integer()));
}

void require_divisor(Size b) {
  if (b.is(0)) throw ShapeError("arithmetic on sizes divides by zero");
}

Size size_extremum(ExprKind kind, Size a, Size b) {
  const SizeOperands in(a, b);
  const Term operands[] = {{in.solver.algebra().intern(in.a)}, {in.solver.algebra().intern(in.b)}};
  return in.result(in.simplifier.extremum(kind, operands));
}

Condition compare_sizes(ExprKind kind, Size a, Size b) {
  SizeOperands in(a, b);
  return as_condition(in.simplifier.compare(kind, std::move(in.a), std::move(in.b)), in.shapes);
}

}  // namespace

void throw_too_negative(int64_t value) {
  throw ShapeError("the integer " + std::to_string(value) + " is below -2^62, the least size");
}

Size add(Size a, Size b) {
  if (are_integers(a, b)) throw_size_overflow(a, " + ", b);
  const SizeOperands in(a, b);
  return in.result(in.simplifier.add(in.a, in.b));
}

Size subtract(Size a, Size b) {
  if (are_integers(a, b)) throw_size_overflow(a, " - ", b);
  const SizeOperands in(a, b);
  return in.result(in.simplifier.add(in.a, in.b, -1));
}

Size multiply(Size a, Size b) {
  if (are_integers(a, b)) throw_size_overflow(a, " * ", b);
  const SizeOperands in(a, b);
  return in.result(in.simplifier.multiply(in.a, in.b));
}

Size floor_div(Size a, Size b) {
  require_divisor(b);
  if (are_integers(a, b)) return checked(divide_down(a.integer(), b.integer()));
  const SizeOperands in(a, b);
  return in.result(in.simplifier.floor_div(in.a, in.b));
}

Size mod(Size a, Size b) {
  require_divisor(b);
  if (are_integers(a, b)) {
    return checked(a.integer() - b.integer() * divide_down(a.integer(), b.integer()));
  }
  const SizeOperands in(a, b);
  return in.result(in.simplifier.mod(in.a, in.b));
}

Size min(Size a, Size b) { return size_extremum(ExprKind::min, a, b); }
Size max(Size a, Size b) { return size_extremum(ExprKind::max, a, b); }
Condition equal(Size a, Size b) { return compare_sizes(ExprKind::equal, a, b); }
Condition less_equal(Size a, Size b) { return compare_sizes(ExprKind::at_most, a, b); }

Condition negate(Condition a) {
  return as_condition(a.shapes()->solver().simplifier().negate(a.expr()), *a.shapes());
}

Condition both(Condition a, Condition b) {
  if (a.shapes() != b.shapes())
    throw UsageError("conditions from two ShapeEnvs cannot be combined");
  Solver& solver = a.shapes()->solver();
  const Term operands[] = {{solver.simplify(a.expr())}, {solver.simplify(b.expr())}};
  return as_condition(solver.simplifier().conjoin(operands), *a.shapes());
}

bool known(Condition a) { return a.shapes()->ask(a) == Truth::yes; }

bool decide(Condition a) {
  ShapeEnv& shapes = *a.shapes();
  if (const auto answer = shapes.settle(a.expr())) return *answer;
  const ExprId open = shapes.solver().simplify(a.expr());
  throw DataDependentError("cannot decide whether " + shapes.to_string(open) +
                           ", which depends on data; assert the answer first, with torch._check(" +
                           shapes.to_string(open) + ") or torch._check(" +
                           shapes.to_string(shapes.solver().simplifier().negate(open)) + ")");
}

bool decide_or(Condition a, bool fallback) {
  return a.shapes()->settle(a.expr()).value_or(fallback);
}

bool expect(Condition a) {
  ShapeEnv& shapes = *a.shapes();
  if (const auto answer = shapes.settle(a.expr())) return *answer;
  shapes.add_guard(shapes.solver().simplify(a.expr()), true);
  return true;
}

int64_t specialize(Size a) {
  ShapeEnv& shapes = *a.shapes();
  const auto value = shapes.hint(a);
  if (value && refold::decide(a == *value)) return *value;
  const std::string text = shapes.to_string(shapes.solver().simplify(a.expr()));
  if (!shapes.depends_on_data(a.expr())) {
    throw ShapeError("at the example sizes, " + text +
                     " overflows, divides by zero or is ruled out");
  }
  throw DataDependentError("a plain integer is needed, but " + text +
                           " depends on data; assert its value first, with torch._check(" + text +
                           " == ...)");
}

}  // namespace refold::detail
