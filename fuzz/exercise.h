// What the fuzz targets share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace refold {

class Program;

inline std::string_view as_text(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

/// Prints, propagates, folds and inlines a program that a reader accepted, and aborts if a result
/// is inconsistent. It may throw `Error`. Returns the folded program.
Program exercise(const Program& program);

}  // namespace refold
