// tests/conformance/test_effects.py checks the table's contents against real tensors.
#include "refold/core/hidden_effects.h"

#include "observers.h"
#include "refold/core/context.h"

namespace refold::detail {
namespace {

CallEffects call_of(OpId op, const std::vector<Argument>& arguments) {
  return effects_of_call(*op, hidden_effects(op->name()), bind_arguments(*op, arguments, {}));
}

TEST(HiddenEffects, ASwitchThatIsFalseOrZeroTurnsAnEntryOff) {
  const Argument x = FakeTensor{};
  const OpId dropout = get_operator("aten.dropout");
  EXPECT_EQ(dropout->effects, Effects::random);
  EXPECT_EQ(call_of(dropout, {x, 0.5, true}).effects, Effects::random);
  EXPECT_EQ(call_of(dropout, {x, 0.5, false}).effects, Effects::none);
  EXPECT_EQ(call_of(dropout, {x, 0.0, true}).effects, Effects::none);
  EXPECT_EQ(call_of(get_operator("aten.native_dropout"), {x, 0.5, {}}).effects, Effects::random);

  const OpId norm = get_operator("aten.native_batch_norm");
  EXPECT_THAT(call_of(norm, {x, x, x, x, x, true, 0.1, 0.1}).written, ElementsAre(3, 4));
  EXPECT_THAT(call_of(norm, {x, x, x, x, x, false, 0.1, 0.1}).written, ElementsAre());
}

TEST(HiddenEffects, OutweighAPromiseOfPurity) {
  Context context;
  context.declare_pure("aten::batch_norm_update_stats");
  const std::string_view names[] = {"input", "running_mean", ""};
  const OpId op = context.unknown_operator("aten.batch_norm_update_stats", names);
  const Argument x = FakeTensor{};
  EXPECT_EQ(op->effects, Effects::none);
  EXPECT_THAT(call_of(op, {x, x, x}).written, ElementsAre(1, 2));
}

}  // namespace
}  // namespace refold::detail
