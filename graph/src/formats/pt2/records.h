// Reading recorded values: tensor metadata, symbolic scalars and the symbols in them.
#pragma once

#include <tsl/robin_map.h>

#include <map>

#include "formats/pt2/source.h"

namespace refold::pt2 {

DType read_dtype(Json code);
Layout read_layout(Json code);
MemoryFormat read_memory_format(Json code);
Device read_device(Json device);

class RecordReader {
 public:
  RecordReader(FakeMode& mode, std::optional<Json> range_constraints);

  /// Learns the hints of the symbols in an input's record. Call it for each before any `read`.
  void note_hints(const SourceValue& value);
  Argument read(const SourceValue& value);
  /// For after loading, when rules have made symbols of their own, which may have the file's names
  /// and may be rolled back. A symbol that was not met in loading is new each time. Empty if the
  /// record cannot be read.
  std::optional<Argument> read_late(const SourceValue& value);

 private:
  struct HintedExpression {
    std::string text;
    int64_t hint;
  };

  void note_hint(Json size);
  void solve_for_hint(const HintedExpression& expression);
  SymbolSpec spec_of(std::string_view name) const;
  Argument symbol(std::string_view name);
  Argument scalar(Json value);
  SymInt size(Json value);
  FakeTensor tensor(JsonObject record);

  FakeMode& mode_;
  JsonParser parser_;
  tsl::robin_map<std::string_view, Json> ranges_;
  std::map<std::string, int64_t, std::less<>> hints_;
  std::vector<HintedExpression> derived_sizes_;
  std::map<std::string, Argument, std::less<>> expressions_;
  std::vector<SymInt> sizes_;
  std::map<std::string, Argument, std::less<>> symbols_;
  // Those of the one record that is being read late.
  std::optional<std::map<std::string, Argument, std::less<>>> late_symbols_;
};

}  // namespace refold::pt2
