// A straight line of Python calls. It replays a call's writes, and works out the numbers that vary.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

namespace refold::python::state {

namespace nb = nanobind;

/// Each step has one value, which later steps name by the step's number.
class Tape {
 public:
  /// Item `index` of the list number `bank` that `run` is given.
  uint32_t read(uint32_t bank, uint32_t index);
  /// Calls the value of the first step with those of the others.
  uint32_t call(const std::vector<uint32_t>& operands);
  /// `run` gives None unless the two values are the same plain value.
  uint32_t expect(uint32_t found, uint32_t expected);

  /// The values of all steps.
  nb::object run(const nb::args& banks) const;
  /// The step at which `run` stops.
  size_t first_failure(const nb::args& banks) const;

 private:
  struct Step {
    enum class Kind : uint8_t { read, call, expect };
    Kind kind;
    uint32_t first, second;
  };

  bool run_into(nb::list& values, const nb::args& banks) const;
  uint32_t add(Step step);
  void require_earlier(uint32_t step) const;

  std::vector<Step> steps_;
  std::vector<uint32_t> operands_;
};

}  // namespace refold::python::state
