// The Python stack of a traced call. Each distinct one is formatted once.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace refold::python {

namespace nb = nanobind;

class PythonStacks {
 public:
  struct Stack {
    /// As a `str`, and as the same text.
    nb::object object;
    std::string text;
    /// The innermost line of the user's code.
    std::string source;
  };

  /// The stack from the caller of `start` inwards. It asks `host.classify_code(code)` which frames
  /// to keep, and `host.format_stack(frames)` for the text.
  const Stack& current(nb::handle host);
  /// Leaves out the frame that is running now, and those around it.
  void start();

 private:
  // What `classify_code` returns: a set of bits.
  static constexpr int is_shown = 1;
  static constexpr int is_users = 2;

  // Code objects with their lines, innermost first.
  using Frames = std::vector<std::pair<PyObject*, int>>;
  struct Code {
    nb::object object;
    int kind = 0;
  };

  nb::object outermost_;
  // The stable ABI has no function that gives a frame's caller.
  nb::object caller_attribute_ = nb::steal(PyUnicode_InternFromString("f_back"));
  std::unordered_map<PyObject*, Code> codes_;
  std::map<Frames, Stack> stacks_;
  Frames frames_;
};

}  // namespace refold::python
