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
  void note_hints(ValueKind kind, Json record);
  Argument read(ValueKind kind, Json record);

 private:
  struct HintedExpression {
    std::string_view text;
    int64_t hint;
  };

  void note_hint(Json size);
  void solve_for_hint(const HintedExpression& expression);
  Argument symbol(std::string_view name);
  Argument scalar(Json value);
  SymInt size(Json value);
  FakeTensor tensor(JsonObject record);

  FakeMode& mode_;
  tsl::robin_map<std::string_view, Json> ranges_;
  std::map<std::string, int64_t, std::less<>> hints_;
  std::vector<HintedExpression> derived_sizes_;
  tsl::robin_map<std::string_view, Argument> expressions_;
  std::vector<SymInt> sizes_;
};

}  // namespace refold::pt2
