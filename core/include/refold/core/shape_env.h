// Symbols, their ranges and hints, and the guards that reasoning about them has added.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "refold/core/argument.h"
#include "refold/core/location.h"
#include "refold/core/size.h"

namespace refold {

class Context;

namespace detail {
class Solver;
}  // namespace detail

/// What is declared about a symbol. The limits of `int64_t` stand for "unbounded".
struct SymbolSpec {
  /// The value in the example input. Without one, the symbol depends on data.
  std::optional<int64_t> hint{};
  int64_t min = 0;
  int64_t max = std::numeric_limits<int64_t>::max();
};

/// A named unknown.
struct Symbol {
  std::string name;
  /// The symbol as it was created, before any replacement.
  SymInt value;
  SymbolSpec declared;
  /// A float, whose expression is `value.expr()`. It has neither a hint nor a range.
  bool is_float = false;
};

/// Bounds on a size, both included.
struct SizeRange {
  int64_t min;
  int64_t max;
};

/// A condition that the results so far rely on.
struct Guard {
  /// As it was recorded, before any later replacement.
  ExprId condition;
  /// It depends on data, so it is checked when the program runs and not on its inputs.
  bool is_runtime_assert = false;
  std::string op, source, module, stack;
};

/// The answer to a question about sizes.
enum class Truth : uint8_t { no, yes, unknown };

/// The symbolic state of one compile. Symbols are numbered from zero in each environment, so new
/// environments reuse the expressions of old ones and do not grow the `Context`.
class ShapeEnv {
 public:
  explicit ShapeEnv(Context& context);
  ~ShapeEnv();
  ShapeEnv(const ShapeEnv&) = delete;
  ShapeEnv& operator=(const ShapeEnv&) = delete;

  Context& context() const { return context_; }

  /// Throws `UsageError` if the name is taken or is no identifier, or the hint lies outside the
  /// range.
  SymInt create_symbol(std::string_view name, const SymbolSpec& spec);
  /// A float that is known only when the program runs.
  SymFloat create_float_symbol(std::string_view name);
  /// New values that depend on data, named `u0`, `u1` and so on. A range of one value gives that
  /// integer, and a boolean is `u0 == 1`.
  Size create_data_dependent(int64_t min = 0, int64_t max = std::numeric_limits<int64_t>::max());
  SymBool create_data_dependent_bool();
  SymFloat create_data_dependent_float();

  /// In the order in which they were made. Adding one invalidates these spans and pointers.
  std::span<const Symbol> symbols() const;
  const Symbol* find_symbol(std::string_view name) const;
  std::span<const Guard> guards() const;

  /// The value for arithmetic, with replaced symbols substituted.
  Size size(SymInt value) {
    return value.is_symbolic() ? canonical_size(value.expr()) : Size(value.integer());
  }
  Condition condition(SymBool value);
  /// What can be proved. Adds no guard.
  Truth ask(Condition condition);
  /// The value at the hints, unless it depends on data.
  std::optional<int64_t> hint(Size value);
  /// Bounds that the declarations and guards prove. They may be wider than need be.
  SizeRange range(Size value);

  /// The same value with replaced symbols substituted, so that ids can be compared. Origins are
  /// kept. An `Argument` must not be a list.
  MetaId canonical(MetaId meta);
  Argument canonical(const Argument& value);

  bool depends_on_data(ExprId expr) const;
  /// The value of an integer expression, or 0 or 1 for a condition, given a value for each of
  /// `symbols()`. Does not allocate. Empty on overflow or division by zero.
  std::optional<int64_t> evaluate(ExprId expr, std::span<const int64_t> symbol_values) const;

  /// A Python expression over the symbols' names.
  std::string to_string(ExprId expr) const;
  std::string to_string(SymInt value) const;

  /// Changes whenever a guard is added or anything is undone: whatever was simplified before may
  /// now have another form.
  uint64_t epoch() const { return epoch_; }
  /// How many values that depend on data have been created.
  uint64_t data_dependent_count() const { return data_dependent_count_; }

  /// The call that new guards are attributed to. It does not own what it points to.
  struct Site {
    std::string_view op;
    const Location* location = nullptr;
  };
  Site site() const { return site_; }
  void set_site(Site site) { site_ = site; }

  /// A position in the journal of changes. Taking one costs a load.
  enum class Checkpoint : size_t {};
  Checkpoint checkpoint() const { return Checkpoint{journal_length_}; }
  /// Undoes every change since, as after a failed call.
  void roll_back(Checkpoint checkpoint);
  /// Forgets the runtime asserts made since, and all that followed from them, as after a branch
  /// that may not run. Symbols stay, and so do the guards that were settled from hints.
  void forget_asserts_since(Checkpoint checkpoint);

  /// Internal.
  detail::Solver& solver() const;

 private:
  friend bool detail::decide(Condition a);
  friend bool detail::decide_or(Condition a, bool fallback);
  friend bool detail::expect(Condition a);

  Size canonical_size(ExprId expr);
  ExprId add_symbol(std::string_view name, const SymbolSpec& spec, bool is_float);
  std::string unused_name() const;
  /// The answer, guarded if it comes from hints. Empty if it depends on data.
  std::optional<bool> settle(ExprId condition);
  void add_guard(ExprId condition, bool is_runtime_assert);
  void assume_guards_afresh();
  void advance_epoch();

  struct State;
  Context& context_;
  std::unique_ptr<State> state_;
  uint64_t epoch_ = 0;
  uint64_t data_dependent_count_ = 0;
  size_t journal_length_ = 0;
  Site site_;
};

/// Gives the value of a symbol that a parser has met. It may create the symbol, or throw.
using SymbolResolver = std::function<Argument(std::string_view name)>;

/// Parses what `ShapeEnv::to_string` prints, or SymPy `srepr` text. The result is an integer,
/// boolean or float, symbolic or not. Throws `FormatError` or `LimitError`.
Argument parse_expression(std::string_view text, ShapeEnv& shapes, const SymbolResolver& resolve);

}  // namespace refold
