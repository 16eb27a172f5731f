// Constants, tensor types and settings in the text form. Each is read and written side by side, so
// that the two spellings stay the same.
#pragma once

#include <tsl/robin_map.h>

#include <set>
#include <string>
#include <string_view>

#include "formats/text/scanner.h"
#include "refold/cache/fake_mode.h"

namespace refold::text {

/// `bytes` between double quotes, with whatever is not printable escaped.
std::string in_quotes(std::string_view bytes);

/// Whether the bare word starts a constant, and so cannot be the name of a value.
bool is_constant_word(std::string_view word);

/// The registered operator that a bare name stands for, or null. A name without a dot may leave
/// out `higher_order.` or `aten.`.
OpId find_written_operator(const std::string& name);

class LiteralReader {
 public:
  LiteralReader(Scanner& scanner, FakeMode& mode) : scanner_(scanner), mode_(mode) {}

  /// Reads what follows the word `symbol`, and creates the symbol.
  void symbol();
  bool is_symbol(std::string_view name) const { return symbols_.contains(name); }

  ConstantId constant() { return mode_.context().intern(value(0)); }
  /// A tensor with a storage of its own, or a constant.
  Argument example();
  /// `(name=value, ...)`: the fields that differ from `settings`.
  Settings settings(Settings settings);

 private:
  Argument value(size_t depth);
  Argument word_value();
  Argument lasting(const Argument& value);
  Argument expression();
  Argument of_kind(ArgumentKind kind, std::string_view what);
  std::vector<SymInt> sizes();
  TensorMeta attributes(TensorMeta meta);

  Scanner& scanner_;
  FakeMode& mode_;
  tsl::robin_map<std::string_view, Argument> symbols_;
};

class LiteralWriter {
 public:
  explicit LiteralWriter(ShapeEnv& shapes) : shapes_(shapes) {}

  /// A constant, or the type of a tensor.
  std::string value(const Argument& value);
  static std::string settings(const Settings& settings, const Settings& base);
  /// A line for each symbol that `value` has mentioned.
  std::string symbols() const;

 private:
  std::string expression(ExprId expr);
  std::string sizes(std::span<const SymInt> sizes);
  std::string tensor(const TensorMeta& meta);

  ShapeEnv& shapes_;
  std::set<std::string, std::less<>> mentioned_;
};

}  // namespace refold::text
