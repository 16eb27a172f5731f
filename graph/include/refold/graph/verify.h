// Checks that a program is well formed, without running any rule.
#pragma once

#include "refold/graph/program.h"

namespace refold {

/// Checks the root and every body that it calls: each value is defined before its uses and has a
/// name of its own, operand lists are in normal form, each call has the arguments of its operator,
/// a higher-order call fits its bodies, and each input of the root has an example. Throws a
/// `FormatError` that names the graph and the node. The readers call it themselves.
void verify(const Program& program);

}  // namespace refold
