#include "paths.h"

#include <algorithm>
#include <array>
#include <ranges>

namespace refold::python::state {
namespace {

constexpr size_t most_steps_shown = 48;
constexpr Py_ssize_t most_characters_of_a_key = 60;

bool is_table(nb::handle key) {
  if (!PyUnicode_CheckExact(key.ptr())) return false;
  const std::array names{"_modules", "_parameters", "_buffers"};
  return std::ranges::any_of(names, [&](const char* name) {
    return PyUnicode_CompareWithASCIIString(key.ptr(), name) == 0;
  });
}

std::string text_of(nb::handle key, bool is_quoted) {
  if (!key.is_valid()) return "...";
  if (!PyUnicode_CheckExact(key.ptr())) return nb::repr(key).c_str();
  const nb::object start = nb::steal(PyUnicode_Substring(key.ptr(), 0, most_characters_of_a_key));
  const std::string quoted = nb::repr(start).c_str();
  return is_quoted ? quoted : quoted.substr(1, quoted.size() - 2);
}

}  // namespace

Step Step::to(NodeId parent, Style style, nb::handle key) {
  int overflows = 0;
  if (key.is_valid() && PyLong_CheckExact(key.ptr())) {
    PyLong_AsLongLongAndOverflow(key.ptr(), &overflows);
  }
  const bool is_shown = key.is_valid() && overflows == 0 &&
                        (PyUnicode_CheckExact(key.ptr()) || PyLong_CheckExact(key.ptr()));
  if (style == Style::attribute && is_shown && is_table(key)) style = Style::table;
  return {parent, style, is_shown ? nb::borrow(key) : nb::object()};
}

std::string path_to(const Step& last, const std::vector<Step>& steps) {
  std::vector<const Step*> way{&last};
  const auto goes_on = [&] { return way.back()->style != Step::Style::root; };
  while (goes_on() && way.size() < most_steps_shown) way.push_back(&steps[way.back()->parent]);
  std::string path = goes_on() ? ".." : "";
  bool is_in_table = false;
  for (const Step* step : way | std::views::reverse) {
    const bool is_table = step->style == Step::Style::table;
    if (step->style == Step::Style::item && !is_in_table) {
      path += '[' + text_of(step->key, true) + ']';
    } else if (step->style != Step::Style::hidden && (!is_table || step == &last)) {
      path += (path.empty() ? "" : ".") + text_of(step->key, false);
    }
    is_in_table = is_table;
  }
  return path;
}

}  // namespace refold::python::state
