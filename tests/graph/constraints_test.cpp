#include "refold/graph/constraints.h"

#include "graph/text_program.h"

namespace refold {
namespace {

TEST(Constraints, AllViolationsAreCollectedInOneRun) {
  const TextProgram parsed(R"(
    symbol a(hint=8, min=2); symbol b(hint=6, min=2); symbol c(hint=12, min=2)
    symbol d(hint=5, min=2); symbol e(hint=5, min=2); symbol free(hint=3, min=2)
    input x: float32[free, a]; input w: float32[8, 2]; input y: float32[b]; input z: float32[c]
    input p: float32[d]; input q: float32[e]
    m = aten.mm(x, w) at 'model.py:4'
    s = aten.select.int(y, 0, 3)
    v = aten.view(z, [-1, 4])
    t = aten.add(p, q))");
  propagate(parsed.program);
  const std::vector<ConstraintViolation> found = constraint_violations(parsed.program);
  ASSERT_EQ(found.size(), 4);
  EXPECT_EQ(
      std::tie(found[0].input, found[0].dimension, found[0].guard, found[0].op, found[0].source),
      std::tuple("x", 1, "a == 8", "aten.mm", "model.py:4"));
  EXPECT_EQ(found[0].declaration, "Dim.STATIC (it is always 8)");
  EXPECT_EQ(found[1].declaration, "Dim(\"b\", min=4)");
  EXPECT_EQ(found[2].declaration, "4 * Dim(\"c_4\", min=1)");
  EXPECT_EQ(found[3].declaration, "e = d");
}

}  // namespace
}  // namespace refold
