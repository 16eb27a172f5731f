// What a node says besides its call: labels, such as its source line, and annotations.
#pragma once

#include "formats/pt2/by_name.h"
#include "formats/pt2/json.h"
#include "refold/graph/program.h"

namespace refold::pt2 {

class LocationReader {
 public:
  /// Null if the metadata has neither a source line nor a module. Use one program for all calls.
  const Location* read(JsonObject metadata, Program& program);

 private:
  // By stack, of which a deep model has few.
  ByName<std::string_view> source_lines_;
  const Location* last_ = nullptr;
};

/// The user's `custom` metadata of a node, as JSON. Empty if there is none.
std::string custom_metadata(JsonObject node);

/// All that the node says and refold does not understand, as `key=JSON, key=JSON`: its `custom`
/// metadata, and unknown fields of itself, its metadata, its arguments and its bodies.
std::string read_annotation(JsonObject node);

/// The metadata of a node that refold made. `custom` is as `custom_metadata` gives it.
std::string new_metadata(const Location* location, std::string_view custom);

}  // namespace refold::pt2
