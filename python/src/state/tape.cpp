#include "tape.h"

#include "layout.h"

namespace refold::python::state {

uint32_t Tape::add(Step step) {
  steps_.push_back(step);
  return static_cast<uint32_t>(steps_.size() - 1);
}

void Tape::require_earlier(uint32_t step) const {
  if (step >= steps_.size()) throw nb::index_error("a step of a tape uses a later one");
}

uint32_t Tape::read(uint32_t bank, uint32_t index) { return add({Step::Kind::read, bank, index}); }

uint32_t Tape::call(const std::vector<uint32_t>& operands) {
  if (operands.empty()) throw nb::value_error("a call needs something to call");
  for (const uint32_t operand : operands) require_earlier(operand);
  const auto begin = static_cast<uint32_t>(operands_.size());
  operands_.insert(operands_.end(), operands.begin(), operands.end());
  return add({Step::Kind::call, begin, static_cast<uint32_t>(operands_.size())});
}

uint32_t Tape::expect(uint32_t found, uint32_t expected) {
  require_earlier(found);
  require_earlier(expected);
  return add({Step::Kind::expect, found, expected});
}

nb::object Tape::run(const nb::args& banks) const {
  nb::list values;
  return run_into(values, banks) ? nb::object(values) : nb::none();
}

size_t Tape::first_failure(const nb::args& banks) const {
  nb::list values;
  try {
    run_into(values, banks);
  } catch (const nb::python_error&) {  // NOLINT(bugprone-empty-catch): that step is the answer
  }
  return values.size();
}

bool Tape::run_into(nb::list& values, const nb::args& banks) const {
  const auto value = [&](uint32_t step) { return PyList_GetItem(values.ptr(), step); };
  for (const Step& step : steps_) {
    PyObject* made = nullptr;
    if (step.kind == Step::Kind::read) {
      PyObject* const bank = PyTuple_GetItem(banks.ptr(), step.first);
      made = bank == nullptr ? nullptr : PySequence_GetItem(bank, step.second);
    } else if (step.kind == Step::Kind::call) {
      const nb::object arguments = nb::steal(PyTuple_New(step.second - step.first - 1));
      for (uint32_t at = step.first + 1; at < step.second; ++at) {
        PyTuple_SetItem(arguments.ptr(), at - step.first - 1, Py_NewRef(value(operands_[at])));
      }
      made = PyObject_Call(value(operands_[step.first]), arguments.ptr(), nullptr);
    } else {
      if (!is_same_value(value(step.first), value(step.second))) return false;
      made = nb::none().release().ptr();
    }
    if (made == nullptr) throw nb::python_error();
    values.append(nb::steal(made));
  }
  return true;
}

}  // namespace refold::python::state
