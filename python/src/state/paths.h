// The way from a root to each object of a footprint, which gives messages their words.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>
#include <vector>

namespace refold::python::state {

namespace nb = nanobind;

using NodeId = int32_t;
constexpr NodeId no_node = -1;

struct Step {
  enum class Style : uint8_t {
    root,
    attribute,
    item,
    hidden,  ///< It adds nothing to the path, as an object's `__dict__`.
    table,   ///< The same, and its items read as attributes, as a module's `_parameters`.
  };

  /// `key` may be anything; only a string or an integer is shown, or kept.
  static Step to(NodeId parent, Style style, nb::handle key);

  NodeId parent = no_node;
  Style style = Style::root;
  nb::object key;
};

/// `steps` has the last step to each node.
std::string path_to(const Step& last, const std::vector<Step>& steps);

}  // namespace refold::python::state
