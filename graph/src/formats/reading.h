// What the readers of the text form and of PyTorch's JSON both need.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "refold/graph/program.h"
#include "refold/logging/error.h"

namespace refold::detail {

/// Throws a `LimitError` that says "`what` is past the limit of `limit` (`name`)".
[[noreturn]] void throw_past_limit(std::string_view what, uint64_t limit, std::string_view name);

/// Throws the `Error` being handled again, with `place` before its message. Whatever a reader
/// provoked in a lower layer, such as a `ShapeError`, becomes a `FormatError`.
[[noreturn]] void rethrow_at(std::string_view place);

/// Throws a `FormatError` that says that the file is `what`, and how to export a program.
[[noreturn]] void refuse_foreign(std::string_view what);

/// A name from outside as a message shows it: in quotes, printable, and cut short if it is long.
std::string shown(std::string_view name);

/// Letters, digits and `_`, with no digit first.
bool is_identifier(std::string_view name);

/// `text` without its UTF-8 byte-order mark, if it has one.
std::string_view without_byte_order_mark(std::string_view text);

/// Creates the symbol, or returns the one that was declared before in just the same way.
SymInt declare_symbol(ShapeEnv& shapes, std::string_view name, const SymbolSpec& spec);

/// Runs a reader. If it fails, the symbols that it created are taken back.
template <class Read>
auto read_or_roll_back(FakeMode& mode, const Read& read) {
  const ShapeEnv::Checkpoint before = mode.shapes().checkpoint();
  try {
    return read();
  } catch (...) {
    mode.shapes().roll_back(before);
    throw;
  }
}

/// What `parse_program` gives, and whether the text has its last statement.
struct ParsedText {
  Program program;
  bool has_return = false;
};
ParsedText parse_text(std::string_view text, FakeMode& mode, std::string_view origin);

/// Turns a call's arguments, as they were written, into the operands of its node.
class CallBinder {
 public:
  explicit CallBinder(Context& context) : context_(context) {}

  /// Forgets the last call.
  void clear();
  /// The next argument: one operand, or a list. `name` is empty if it is given by position.
  void add(std::string_view name, Operand operand);
  void add_list(std::string_view name, std::span<const Operand> items);

  /// Resolves keywords and fills in defaults. The first `skipped` arguments are not the operator's,
  /// and stay in front. Throws `ShapeError` if the arguments do not fit.
  void bind(const Operator& op, size_t skipped = 0);
  /// Keeps the arguments as they are, and returns the unknown operator that has their names.
  OpId bind_unknown(std::string_view name, bool is_pure = false);

  /// These two describe the call that was last bound.
  std::span<const Operand> operands() const { return bound_; }
  /// Where the argument that was added as number `given` is among the node's arguments.
  uint32_t position(size_t given) const { return given_[given].position; }

 private:
  struct Given {
    std::string_view name;
    uint32_t first = 0;
    uint32_t count = 0;
    uint32_t position = 0;
  };

  void place(size_t given, size_t position);

  Context& context_;
  std::vector<Given> given_;
  std::vector<Operand> written_;
  std::vector<Operand> bound_;
  std::vector<Argument> positional_;
  std::vector<Keyword> keywords_;
};

}  // namespace refold::detail
