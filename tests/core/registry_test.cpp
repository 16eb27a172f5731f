#include "refold/core/registry.h"

#include "observers.h"

namespace refold {
namespace {

TEST(Registry, EveryBuiltInSchemaParsesAndFitsItsRule) {
  const std::vector<OpId> all = all_operators();
  EXPECT_GT(all.size(), 1000);
  for (const OpId op : all) EXPECT_EQ(find_operator(op->name()), op);
}

TEST(Registry, DerivesTheFormsOfAFamily) {
  EXPECT_EQ(find_operator("torch.ops.aten.relu.default"), find_operator("aten.relu"));
  EXPECT_TRUE(get_operator("aten.mul_.Scalar")->schema.parameters[0].written);
  EXPECT_EQ(get_operator("aten.permute")->schema.returns[0].alias_of, 0);
  EXPECT_EQ(get_operator("aten.permute_copy")->schema.returns[0].alias_of, -1);
}

TEST(Registry, SaysWhatIsWrongWithARegistration) {
  EXPECT_THAT(error_of<NoRuleError>([] { get_operator("mylib.missing"); }),
              HasSubstr("register_operator"));
  EXPECT_THAT(error_of<UsageError>([] { register_operator("mylib::broken(Tensor) -> Tensor"); }),
              HasSubstr("malformed"));
  EXPECT_THAT(error_of<UsageError>([] {
                register_operator("mylib::misfit(int n) -> Tensor",
                                  [](RuleContext&, const Tensor& x) { return x; });
              }),
              HasSubstr("wrong type for 'int n'"));
}

TEST(Registry, BindsKeywordsAndDefaults) {
  const Operator& clamp = *get_operator("aten.clamp");
  const Argument x = FakeTensor{};
  const Keyword most{"max", 0.5};
  EXPECT_THAT(bind_arguments(clamp, {&x, 1}, {&most, 1}),
              ElementsAre(x, Argument(), Argument(0.5)));
  EXPECT_THAT(error_of<ShapeError>([&] { bind_arguments(clamp, {}, {&most, 1}); }),
              HasSubstr("'self' is missing"));
}

}  // namespace
}  // namespace refold
