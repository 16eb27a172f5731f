// The guards of one entry. They are made together with the fake inputs that its compile sees, and
// hold for exactly the calls that those fake inputs and the mode's shape guards describe.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "compile/extents.h"
#include "refold/cache/fake_mode.h"

namespace refold::detail {

/// How far a call is from an entry.
struct GuardMiss {
  size_t distance = 0;
  RecompileReason first;
};

class GuardSet {
 public:
  /// `mode` must be fresh, and outlive the guards. `dynamic` holds sources, as in `Extent`.
  GuardSet(FakeMode& mode, const CallInputs& call, const std::set<std::string>& dynamic);

  std::span<const Argument> fake_inputs() const { return fake_inputs_; }

  /// Adds one that a trace has met. Its dynamic extents may share the symbols of its kin.
  Argument add_found_input(const CallInput& input, const std::set<std::string>& dynamic);

  /// Makes room for the symbols that the mode has gained. False if one of them is unbound.
  bool cover_new_symbols();
  /// Allocates nothing, unless the mode has gained symbols.
  bool hold(const CallInputs& call);
  /// Empty if the guards hold.
  std::optional<GuardMiss> explain(const CallInputs& call);

  /// A symbol of the mode that has a hint and that no input gives a value. With one, nothing holds.
  const Symbol* unbound_symbol() const;

  /// One line for each guard.
  std::vector<std::string> describe() const;

 private:
  // What one extent must be.
  struct Rule {
    enum class Kind : uint8_t {
      equal,   // `value`.
      symbol,  // At least `value`. It is the value of symbol `index`.
      shared,  // The value that symbol `index` has been given.
      spans,   // The stride of dimension `index` times its size.
    };
    Kind kind;
    uint32_t index;
    int64_t value;
  };

  struct ExpectedInput {
    std::string name;
    CallInput::Kind kind;
    size_t first_rule;
    size_t first_alias;  // The first input with this storage.
    TensorMeta meta;     // Of the fake tensor.
  };

  struct SymbolSource {
    size_t input;
    Extent extent;
  };

  void add_input(const CallInput& input, const std::set<std::string>& dynamic);
  Argument fake_input(const CallInput& input, const std::set<std::string>& dynamic);
  SymInt add_rule(const Extent& extent, const std::set<std::string>& dynamic);

  // One walk serves `hold` and `explain`, so they cannot disagree. `report` is told of each
  // difference, and answers whether to go on; each of these returns false once it has said no.
  template <class Report>
  bool check_inputs(const CallInputs& call, Report& report);
  template <class Report>
  bool check_tensor(size_t index, const TensorMeta& actual, Report& report);
  template <class Report>
  bool check_extent(size_t index, const Rule* rules, size_t position, const TensorMeta& meta,
                    int64_t actual, Report& report);
  template <class Report>
  bool check_aliasing(const CallInputs& call, Report& report);
  const Guard* failed_shape_guard();

  RecompileReason reason_for(const Guard& guard) const;
  std::string in_terms_of_inputs(const Guard& guard, std::vector<size_t>* symbols = nullptr) const;

  FakeMode& mode_;
  Settings settings_;
  std::vector<ExpectedInput> inputs_;
  std::vector<Rule> rules_;
  std::vector<Argument> fake_inputs_;
  std::vector<SymbolSource> symbol_sources_;

  std::map<uint64_t, size_t> first_with_storage_;
  bool shares_symbols_ = false;
  // By an extent's value and its source without the digits of the input's name.
  std::map<std::pair<std::string, int64_t>, uint32_t> kin_;

  // Scratch space for a check.
  std::vector<int64_t> symbol_values_;
  std::vector<uint64_t> distinct_storages_;
};

}  // namespace refold::detail
