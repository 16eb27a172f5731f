// `cond` and `while_loop`: results that hold whichever way the program goes at run time.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "refold/cache/fake_mode.h"

namespace refold::detail {

using BodyRunner =
    std::function<std::vector<Argument>(const Subgraph& body, std::span<const Argument> inputs)>;

std::vector<Argument> run_cond(FakeMode& mode, const BodyRunner& run, const Argument& predicate,
                               const Subgraph& if_true, const Subgraph& if_false,
                               std::span<const Argument> operands);

std::vector<Argument> run_while_loop(FakeMode& mode, const BodyRunner& run,
                                     const Subgraph& condition, const Subgraph& body,
                                     std::span<const Argument> carried,
                                     std::span<const Argument> additional);

}  // namespace refold::detail
