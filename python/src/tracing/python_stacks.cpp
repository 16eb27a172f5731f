#include "python_stacks.h"

#include <nanobind/stl/string.h>

namespace refold::python {

void PythonStacks::start() {
  outermost_ = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
}

const PythonStacks::Stack& PythonStacks::current(nb::handle host) {
  frames_.clear();
  bool has_source = false;
  nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame.is_valid() && !frame.is_none() && !frame.is(outermost_)) {
    auto* const running = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(running)));
    auto known = codes_.find(code.ptr());
    if (known == codes_.end()) {
      const int kind = nb::cast<int>(host.attr("classify_code")(code));
      known = codes_.emplace(code.ptr(), Code{code, kind}).first;
    }
    const int kind = known->second.kind;
    if ((kind & is_shown) != 0 || (!has_source && (kind & is_users) != 0)) {
      frames_.emplace_back(code.ptr(), PyFrame_GetLineNumber(running));
      has_source = has_source || (kind & is_users) != 0;
    }
    frame = frame.attr(caller_attribute_);
  }
  if (const auto found = stacks_.find(frames_); found != stacks_.end()) return found->second;

  nb::list frames;
  for (const auto& [code, line] : frames_) frames.append(nb::make_tuple(nb::handle(code), line));
  const nb::object formatted = host.attr("format_stack")(frames);
  const nb::object text = formatted[0];
  Stack stack{text, nb::cast<std::string>(text), nb::cast<std::string>(formatted[1])};
  return stacks_.emplace(frames_, std::move(stack)).first->second;
}

}  // namespace refold::python
