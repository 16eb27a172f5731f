// Symbols and guards, and the journal that undoes them. Undoing restarts the solver and assumes the
// guards that remain, so that nothing which followed from a forgotten one can survive.
#include "refold/core/shape_env.h"

#include <algorithm>
#include <array>
#include <vector>

#include "refold/core/context.h"
#include "refold/logging/channel.h"
#include "refold/logging/error.h"
#include "symbolic/evaluate.h"
#include "symbolic/printer.h"
#include "symbolic/scalar.h"
#include "symbolic/solver.h"

namespace refold {

using detail::ExprKind;

struct ShapeEnv::State {
  explicit State(detail::ExprTable& table) : solver(table) {}

  struct NameHash {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
    size_t operator()(std::string_view name) const { return std::hash<std::string_view>()(name); }
  };

  detail::Solver solver;
  std::vector<Symbol> symbols;
  std::vector<int64_t> hints;
  tsl::robin_map<std::string, size_t, NameHash, std::equal_to<>> numbers;
  std::vector<Guard> guards;
  // The journal: where in it each symbol and each guard was made.
  std::vector<size_t> symbol_positions;
  std::vector<size_t> guard_positions;
  // The first number that a generated name may have.
  size_t next_name = 0;
  tsl::robin_map<MetaId, MetaId> canonical_metas;

  detail::Evaluator at_hints() const { return {solver.table(), hints, solver.facts().symbols}; }
};

ShapeEnv::ShapeEnv(Context& context)
    : context_(context), state_(std::make_unique<State>(context.expressions())) {}

ShapeEnv::~ShapeEnv() = default;

detail::Solver& ShapeEnv::solver() const { return state_->solver; }
std::span<const Symbol> ShapeEnv::symbols() const { return state_->symbols; }
std::span<const Guard> ShapeEnv::guards() const { return state_->guards; }

const Symbol* ShapeEnv::find_symbol(std::string_view name) const {
  const auto found = state_->numbers.find(name);
  return found == state_->numbers.end() ? nullptr : &state_->symbols[found->second];
}

ExprId ShapeEnv::add_symbol(std::string_view name, const SymbolSpec& spec, bool is_float) {
  const auto refuse = [&](const std::string& reason) {
    throw UsageError("cannot create the symbol '" + printable(name) + "': " + reason);
  };
  const auto range = [&] {
    return "[" + std::to_string(spec.min) + ", " + std::to_string(spec.max) + "]";
  };
  if (!detail::is_symbol_name(name)) refuse("its name must be a Python identifier, and no keyword");
  if (find_symbol(name) != nullptr) refuse("the name is taken");
  if (spec.min > spec.max) refuse("its range " + range() + " is empty");
  if (spec.hint && (*spec.hint < spec.min || *spec.hint > spec.max)) {
    refuse("its hint " + std::to_string(*spec.hint) + " lies outside its range " + range());
  }
  State& state = *state_;
  const size_t number = state.symbols.size();
  const ExprId id = context_.expressions().intern(
      is_float ? ExprKind::float_symbol : ExprKind::symbol, static_cast<int64_t>(number));
  state.symbols.push_back({std::string(name), SymInt(id), spec, is_float});
  state.numbers.emplace(state.symbols.back().name, number);
  state.hints.push_back(spec.hint.value_or(0));
  state.symbol_positions.push_back(journal_length_++);
  state.solver.declare({spec.min, spec.max}, !spec.hint);
  if (!spec.hint) ++data_dependent_count_;
  return id;
}

std::string ShapeEnv::unused_name() const {
  for (;; ++state_->next_name) {
    std::string name = std::to_string(state_->next_name).insert(0, 1, 'u');
    if (find_symbol(name) == nullptr) return name;
  }
}

SymInt ShapeEnv::create_symbol(std::string_view name, const SymbolSpec& spec) {
  return SymInt(add_symbol(name, spec, false));
}

SymFloat ShapeEnv::create_float_symbol(std::string_view name) {
  return {add_symbol(name, {}, true)};
}

Size ShapeEnv::create_data_dependent(int64_t min, int64_t max) {
  if (min == max) return min;
  return {add_symbol(unused_name(), {.min = min, .max = max}, false), *this};
}

SymBool ShapeEnv::create_data_dependent_bool() {
  return {(create_data_dependent(0, 1) == 1).expr()};
}

SymFloat ShapeEnv::create_data_dependent_float() { return create_float_symbol(unused_name()); }

Size ShapeEnv::canonical_size(ExprId expr) {
  return detail::as_size(solver().simplify(expr), *this);
}

Condition ShapeEnv::condition(SymBool value) {
  return detail::as_condition(solver().simplify(value.expr), *this);
}

Truth ShapeEnv::ask(Condition condition) {
  if (condition.is_symbolic()) condition = this->condition({condition.expr()});
  if (condition.is_symbolic()) return Truth::unknown;
  return condition.boolean() ? Truth::yes : Truth::no;
}

std::optional<int64_t> ShapeEnv::hint(Size value) {
  if (!value.is_symbolic()) return value.integer();
  return state_->at_hints().integer(solver().simplify(value.expr()));
}

SizeRange ShapeEnv::range(Size value) {
  if (!value.is_symbolic()) return {value.integer(), value.integer()};
  const detail::Range found = solver().simplifier().bounds().range(
      solver().algebra().expand(solver().simplify(value.expr())));
  const auto clamp = [](detail::Wide end) {
    using Limits = std::numeric_limits<int64_t>;
    return static_cast<int64_t>(std::clamp<detail::Wide>(end, Limits::min(), Limits::max()));
  };
  return {clamp(found.low), clamp(found.high)};
}

MetaId ShapeEnv::canonical(MetaId meta) {
  if (!is_symbolic(meta) || solver().has_nothing_to_apply()) return meta;
  auto& memo = state_->canonical_metas;
  if (const auto found = memo.find(meta); found != memo.end()) return found->second;
  TensorMeta result = context_.meta(meta);
  std::array<SymInt, Context::max_rank> sizes;
  std::array<SymInt, Context::max_rank> strides;
  const auto simplify = [&](SymInt value) { return size(value).sym_int(); };
  std::transform(result.sizes.begin(), result.sizes.end(), sizes.begin(), simplify);
  std::transform(result.strides.begin(), result.strides.end(), strides.begin(), simplify);
  result.sizes = {sizes.data(), result.sizes.size()};
  result.strides = {strides.data(), result.strides.size()};
  result.offset = simplify(result.offset);
  return memo.emplace(meta, context_.intern(result)).first->second;
}

Argument ShapeEnv::canonical(const Argument& value) {
  if (value.is_tensor()) return FakeTensor{canonical(value.tensor().meta), value.tensor().storage};
  if (!value.is_symbolic_scalar()) return value;
  return detail::as_argument(solver().simplify(value.expr()), *this, value.origin());
}

bool ShapeEnv::depends_on_data(ExprId expr) const { return solver().depends_on_data(expr); }

std::optional<int64_t> ShapeEnv::evaluate(ExprId expr,
                                          std::span<const int64_t> symbol_values) const {
  return detail::Evaluator{context_.expressions(), symbol_values}.integer(expr);
}

std::string ShapeEnv::to_string(ExprId expr) const {
  return detail::print_expression(context_.expressions(), symbols(), expr);
}

std::string ShapeEnv::to_string(SymInt value) const {
  return value.is_symbolic() ? to_string(value.expr()) : std::to_string(value.integer());
}

std::optional<bool> ShapeEnv::settle(ExprId condition) {
  const detail::Expr& expr = context_.expressions()[solver().simplify(condition)];
  if (expr.kind == ExprKind::truth) return expr.value != 0;
  const auto at_hints = state_->at_hints().integer(expr.id);
  if (!depends_on_data(expr.id)) {
    if (!at_hints) {
      throw ShapeError("cannot decide " + to_string(expr.id) +
                       ": at the example sizes it overflows or divides by zero");
    }
    add_guard(*at_hints != 0 ? expr.id : solver().simplifier().negate(expr.id), false);
    return *at_hints != 0;
  }
  if (!at_hints) return std::nullopt;
  // The parts that have hints settle it whatever the data, so only they are guarded.
  if (expr.kind == ExprKind::negation) {
    settle(expr.a());
  } else if (expr.kind == ExprKind::conjunction) {
    for (const detail::Term& part : expr.operands) {
      if (state_->at_hints().integer(part.expr) != at_hints) continue;
      settle(part.expr);
      if (*at_hints == 0) break;
    }
  } else {
    return std::nullopt;
  }
  return *at_hints != 0;
}

void ShapeEnv::add_guard(ExprId condition, bool is_runtime_assert) {
  const Location where = site_.location != nullptr ? *site_.location : Location{};
  const Checkpoint before = checkpoint();
  state_->guards.push_back({condition, is_runtime_assert, std::string(site_.op),
                            std::string(where.source), std::string(where.module),
                            std::string(where.stack)});
  state_->guard_positions.push_back(journal_length_++);
  try {
    solver().assume(condition);
  } catch (const Error&) {
    roll_back(before);
    throw;
  }
  advance_epoch();
  REFOLD_LOG(channels::guards, "{} {}{}{}{}{}", is_runtime_assert ? "runtime assert" : "guard",
             to_string(condition), site_.op.empty() ? "" : ", added by ", site_.op,
             where.source.empty() ? "" : " at ", where.source);
}

void ShapeEnv::advance_epoch() {
  ++epoch_;
  state_->canonical_metas.clear();
}

void ShapeEnv::assume_guards_afresh() {
  solver().restart(state_->symbols.size());
  for (const Guard& guard : state_->guards) solver().assume(guard.condition);
  advance_epoch();
}

void ShapeEnv::roll_back(Checkpoint checkpoint) {
  const auto position = static_cast<size_t>(checkpoint);
  if (position >= journal_length_) return;
  State& state = *state_;
  while (!state.guards.empty() && state.guard_positions.back() >= position) {
    state.guards.pop_back();
    state.guard_positions.pop_back();
  }
  while (!state.symbols.empty() && state.symbol_positions.back() >= position) {
    if (!state.symbols.back().declared.hint) --data_dependent_count_;
    state.numbers.erase(state.symbols.back().name);
    state.symbols.pop_back();
    state.hints.pop_back();
    state.symbol_positions.pop_back();
    state.next_name = 0;
  }
  journal_length_ = position;
  assume_guards_afresh();
}

void ShapeEnv::forget_asserts_since(Checkpoint checkpoint) {
  State& state = *state_;
  const size_t count = state.guards.size();
  for (size_t i = count;
       i > 0 && state.guard_positions[i - 1] >= static_cast<size_t>(checkpoint);) {
    if (!state.guards[--i].is_runtime_assert) continue;
    state.guards.erase(state.guards.begin() + static_cast<ptrdiff_t>(i));
    state.guard_positions.erase(state.guard_positions.begin() + static_cast<ptrdiff_t>(i));
  }
  if (state.guards.size() != count) assume_guards_afresh();
}

}  // namespace refold
