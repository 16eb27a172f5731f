#include "exercise.h"

#include <cstdlib>

#include "refold/graph/compare.h"
#include "refold/graph/constraints.h"
#include "refold/graph/fold.h"
#include "refold/graph/text_form.h"
#include "refold/graph/verify.h"

namespace refold {

Program exercise(const Program& program) {
  print_program(program);
  program.mode().cache().set_crosscheck(true);
  try {
    const Folded folded = fold(program, {.min_nodes = 2});
    constraint_violations(program);
    verify(folded.program);
    if (folded.analysis.nodes_inlined < 10'000) {
      REFOLD_CHECK(!first_mismatch(inline_calls(program), inline_calls(folded.program)));
    }
    return folded.program;
  } catch (const CrosscheckError&) {
    std::abort();
  } catch (const FormatError&) {
    std::abort();
  }
}

}  // namespace refold
