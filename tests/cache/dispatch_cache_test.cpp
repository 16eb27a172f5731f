#include <cmath>
#include <random>
#include <thread>

#include "cache/allocation_counter.h"
#include "observers.h"
#include "refold/cache/fake_mode.h"
#include "refold/core/registry.h"

namespace refold {
namespace {

class DispatchTest : public ::testing::Test {
 protected:
  CacheStats stats() const { return mode.cache().stats(); }
  std::string shown(const CallResult& result) { return to_string(result.values[0], mode.shapes()); }
  FakeTensor floats(std::initializer_list<SymInt> sizes) {
    return mode.tensor(sizes, DType::float32);
  }

  Context context;
  FakeMode mode{context};
  SymInt batch = mode.shapes().create_symbol("s0", {.hint = 8, .min = 2});
};

TEST_F(DispatchTest, AHitHasFreshStorageAndViewsTheCurrentArgument) {
  const FakeTensor first = mode.call("aten.relu", {floats({2, 3})}).tensor();
  const FakeTensor second = mode.call("aten.relu", {floats({2, 3})}).tensor();
  EXPECT_EQ(first.meta, second.meta);
  EXPECT_NE(first.storage, second.storage);
  mode.call("aten._unsafe_view", {first, Argument::list({6})});
  EXPECT_EQ(mode.call("aten._unsafe_view", {second, Argument::list({6})}).tensor().storage,
            second.storage);
  mode.call("aten.relu_", {first});
  EXPECT_THAT(mode.call("aten.relu_", {second}).written, ElementsAre(second.storage));
  EXPECT_EQ(stats().hits, 3);
}

TEST_F(DispatchTest, AHitAllocatesNothing) {
  const FakeTensor x = floats({batch, 4});
  const FakeTensor w = floats({4, 4});
  const std::array ops{get_operator("aten.linear"), get_operator("aten.view"),
                       get_operator("aten.unbind.int"), get_operator("aten.add_")};
  const auto calls = [&] {
    mode.call(ops[0], {x, w});
    mode.call(ops[1], {x, Argument::list({batch, 2, 2})});
    mode.call(ops[2], {w});
    mode.call(ops[3], {w, 0.5});
  };
  calls();
  const size_t before = testing::allocation_count();
  calls();
  EXPECT_EQ(testing::allocation_count(), before);
  EXPECT_EQ(stats().hits, 4);
}

TEST_F(DispatchTest, ScalarsAreKeyedByTypeAndBits) {
  const FakeTensor mask = mode.tensor({2}, DType::boolean);
  EXPECT_EQ(shown(mode.call("aten.mul", {mask, 1})), "int64[2]");
  EXPECT_EQ(shown(mode.call("aten.mul", {mask, 1.0})), "float32[2]");
  EXPECT_EQ(shown(mode.call("aten.mul", {mask, true})), "bool[2]");
  for (const double value : {0.0, -0.0, double{NAN}, double{NAN}})
    mode.call("aten.mul", {mask, value});
  EXPECT_EQ(stats().misses, 6);
  EXPECT_EQ(stats().hits, 1);
}

TEST_F(DispatchTest, DefaultsAndKeywordsShareAKeyButAliasingAndSettingsDoNot) {
  const FakeTensor x = floats({2});
  mode.call("aten.add", {x, floats({2})});
  mode.call("aten.add", {x, floats({2})}, {{"alpha", 1}});
  EXPECT_EQ(stats().hits, 1);
  mode.call("aten.add", {x, x});
  const SettingsScope no_grad(mode, Settings{.grad_enabled = false});
  mode.call("aten.add", {x, x});
  EXPECT_EQ(stats().hits, 1);
}

TEST_F(DispatchTest, AHitOnSliceScatterKeepsTheOffset) {
  const FakeTensor part = mode.call("aten.slice", {floats({9}), 0, 3, 7}).tensor();
  for (int call = 0; call < 2; ++call) {
    EXPECT_EQ(
        mode.meta(mode.call("aten.slice_scatter", {part, floats({2}), 0, 0, 2}).tensor()).offset,
        3);
  }
  EXPECT_EQ(stats().hits, 1);
}

TEST_F(DispatchTest, ACopiedScalarHasTheCurrentCallsOrigin) {
  for (const Origin origin : {Origin{7}, Origin{9}}) {
    EXPECT_EQ(mode.call("_operator.pos", {batch.with_origin(origin)}).values[0].origin(), origin);
  }
  EXPECT_EQ(stats().hits, 1);
}

TEST_F(DispatchTest, OnlyStaticEntriesServeOtherModes) {
  mode.call("aten.relu", {floats({4})});
  mode.call("aten.squeeze", {floats({batch})});
  FakeMode other(context);
  const SymInt one = other.shapes().create_symbol("s0", {.hint = 1, .min = 1});
  other.call("aten.relu", {other.tensor({4}, DType::float32)});
  EXPECT_THAT(
      other.meta(other.call("aten.squeeze", {other.tensor({one}, DType::float32)}).tensor()).sizes,
      IsEmpty());
  EXPECT_EQ(stats().hits, 1);
}

TEST_F(DispatchTest, AReplacedSymbolIsGoneFromLaterResults) {
  const FakeTensor x = floats({batch, 4});
  mode.call("aten.relu", {x});
  mode.call("aten.add", {x, floats({8, 4})});
  EXPECT_EQ(shown(mode.call("aten.relu", {x})), "float32[8, 4]");
}

TEST_F(DispatchTest, BypassesAreCountedAndExplainedEvenIfRemembered) {
  const FakeTensor x = floats({4});
  const LocationScope line(mode, {.source = "model.py:7"});
  const std::string first = shown(mode.call("aten.nonzero", {x}));
  CapturedLogs logs("hierarchical_compile");
  EXPECT_NE(shown(mode.call("aten.nonzero", {x})), first);
  mode.call("aten.t_", {floats({2, 3})});
  FakeMode other(context);
  mode.call("aten.relu", {other.tensor({4}, DType::float32)});
  EXPECT_THAT(
      logs.lines,
      ElementsAre(
          HasSubstr("aten.nonzero at model.py:7: dynamic output shape (remembered from before)"),
          AllOf(HasSubstr("aten.t_"), HasSubstr("its result could not be stored")),
          AllOf(HasSubstr("aten.relu"), HasSubstr("its key could not be made"))));
  EXPECT_EQ(stats().by_operator[0].op, "aten.nonzero");
  EXPECT_EQ(stats().by_operator[0].bypasses(BypassReason::dynamic_output_shape), 2);
}

TEST_F(DispatchTest, ACustomOperatorIsCachedAndCrosscheckCatchesAnImpureOne) {
  static int64_t length = 2;
  const OpId op = register_operator(
      "test::drifting(Tensor x) -> Tensor",
      [](RuleContext& rule, const Tensor& x) { return rule.contiguous({length}, x.dtype); });
  mode.cache().set_crosscheck(true);
  mode.call(op, {floats({1})});
  mode.call(op, {floats({1})});
  EXPECT_EQ(stats().hits, 1);
  length = 3;
  EXPECT_THAT(error_of<CrosscheckError>([&] { mode.call(op, {floats({1})}); }),
              AllOf(HasSubstr("float32[2]"), HasSubstr("float32[3]")));
  EXPECT_THROW(register_operator("test::drifting(Tensor x) -> Tensor"), UsageError);
}

TEST_F(DispatchTest, AShapeErrorNamesAllAndChangesNothing) {
  const LocationScope line(mode, {.source = "model.py:41"});
  EXPECT_THAT(
      error_of<ShapeError>([&] { mode.call("aten.mm", {floats({batch, 8}), floats({4, 4})}); }),
      AllOf(HasSubstr("aten.mm: inner sizes differ: [s0, 8] and [4, 4]"),
            HasSubstr("model.py:41")));
  EXPECT_THROW(mode.call("aten.add", {floats({3, batch}), floats({2, 8})}), ShapeError);
  EXPECT_THAT(mode.shapes().guards(), IsEmpty());
}

TEST_F(DispatchTest, TheGuardsAndOpsChannelsGiveTheSourceLine) {
  CapturedLogs logs("guards,ops");
  const LocationScope line(mode, {.source = "model.py:9"});
  mode.call("aten.add", {floats({batch}), floats({8})});
  EXPECT_THAT(logs.lines,
              ElementsAre(HasSubstr("aten.add.Tensor(float32[s0], float32[8]) at model.py:9"),
                          AllOf(HasSubstr("s0 == 8"), HasSubstr("model.py:9"))));
}

TEST_F(DispatchTest, AWriteThroughAViewDropsAConstantAlsoOnAHit) {
  for (int round = 0; round < 2; ++round) {
    const FakeTensor counts = mode.call("aten.arange", {4}).tensor();
    const FakeTensor last = mode.call("aten.select.int", {counts, 0, 3}).tensor();
    EXPECT_EQ(mode.call("aten.item", {last}).values[0], Argument(3));
    mode.call("aten.add_", {mode.call("aten.slice", {counts, 0, 0, 1}).tensor(), 1});
    EXPECT_TRUE(mode.call("aten.item", {last}).values[0].is_symbolic_scalar());
  }
  EXPECT_EQ(stats().bypasses(BypassReason::constant), 4);
}

TEST_F(DispatchTest, StaysWithinItsCapacity) {
#ifdef NDEBUG
  constexpr int64_t calls = 10'000'000;
#else
  constexpr int64_t calls = 20'000;
#endif
  mode.cache().set_capacity(1000);
  const FakeTensor x = floats({});
  const OpId mul = get_operator("aten.mul.Tensor");
  mode.call(mul, {x, -1});
  const size_t interned = context.interned_bytes();
  for (int64_t factor = 0; factor < calls; ++factor) mode.call(mul, {x, factor});
  EXPECT_LE(stats().entries, 1000);
  EXPECT_LT(stats().bytes, 200'000);
  EXPECT_EQ(context.interned_bytes(), interned);
  mode.cache().clear();
  EXPECT_EQ(stats().entries, 0);
}

// What a seeded sequence of calls gives: metadata, aliasing, writes, errors and guards.
std::vector<std::string> random_session(unsigned seed, bool is_cached, uint64_t& hits) {
  Context context;
  FakeMode mode(context);
  mode.cache().set_enabled(is_cached);
  std::mt19937 random(seed);
  const SymInt n = mode.shapes().create_symbol("n", {.hint = 4, .min = 2});
  std::vector<FakeTensor> pool{mode.tensor({n, 4}, DType::float32),
                               mode.tensor({4, 4}, DType::float32, true),
                               mode.tensor({4, 4}, DType::int64)};
  const auto any = [&] { return pool[random() % pool.size()]; };
  const auto small = [&] { return static_cast<int64_t>(random() % 3) - 1; };
  const std::array<Argument, 4> numbers{1, 1.0, true, n};
  const std::array<std::function<const CallResult&()>, 14> calls{
      [&]() -> auto& { return mode.call("aten.add", {any(), any()}); },
      [&]() -> auto& { return mode.call("aten.mul", {any(), numbers[random() % 4]}); },
      [&]() -> auto& { return mode.call("aten.mul_", {any(), any()}); },
      [&]() -> auto& { return mode.call("aten.matmul", {any(), any()}); },
      [&]() -> auto& { return mode.call("aten.transpose.int", {any(), small(), small()}); },
      [&]() -> auto& { return mode.call("aten.reshape", {any(), Argument::list({-1, 4})}); },
      [&]() -> auto& { return mode.call("aten.slice", {any(), small(), small()}); },
      [&]() -> auto& { return mode.call("aten.cat", {Argument::list({any(), any()}), small()}); },
      [&]() -> auto& { return mode.call("aten.contiguous", {any()}); },
      [&]() -> auto& { return mode.call("aten.chunk", {any(), 2, -1}); },
      [&]() -> auto& { return mode.call("aten.sum", {any()}); },
      [&]() -> auto& { return mode.call("aten.arange", {4}); },
      [&]() -> auto& { return mode.call("aten.item", {any()}); },
      [&]() -> auto& { return mode.call("aten.dropout", {any(), 0.5, random() % 2 == 0}); }};
  const auto first_with = [&](StorageId storage) {
    return std::to_string(std::ranges::find(pool, storage, &FakeTensor::storage) - pool.begin());
  };
  std::vector<std::string> seen;
  for (int step = 0; step < 150; ++step) {
    mode.set_settings(Settings{.grad_enabled = random() % 8 != 0});
    try {
      const CallResult& result = calls[random() % calls.size()]();
      seen.push_back("effects " + std::to_string(static_cast<int>(result.effects)));
      for (const StorageId written : result.written)
        seen.push_back("writes " + first_with(written));
      for (const Argument& value : result.values) {
        seen.push_back(to_string(value, mode.shapes()));
        if (!value.is_tensor()) continue;
        const TensorMeta& meta = mode.meta(value.tensor());
        for (const SymInt stride : meta.strides)
          seen.back() += ' ' + mode.shapes().to_string(stride);
        seen.back() += " + " + mode.shapes().to_string(meta.offset) +
                       (meta.requires_grad ? " grad of " : " of ") +
                       first_with(value.tensor().storage);
        pool.push_back(value.tensor());
      }
    } catch (const ShapeError& error) {
      seen.emplace_back(error.what());
    }
  }
  for (const Guard& guard : mode.shapes().guards())
    seen.push_back(mode.shapes().to_string(guard.condition));
  hits += mode.cache().stats().hits;
  return seen;
}

TEST(DispatchProperty, CachedAndUncachedAgree) {
  uint64_t hits = 0;
  for (unsigned seed = 0; seed < 40; ++seed)
    ASSERT_EQ(random_session(seed, true, hits), random_session(seed, false, hits))
        << "seed " << seed;
  EXPECT_GT(hits, 500);
}

TEST(DispatchThreads, EachContextWorksAlone) {
  std::array<uint64_t, 2> hits{};
  std::array<std::vector<std::string>, 2> seen;
  {
    const std::jthread first([&] { seen[0] = random_session(1, true, hits[0]); });
    const std::jthread second([&] {
      register_operator("test::from_a_thread(Tensor x) -> Tensor");
      seen[1] = random_session(1, true, hits[1]);
    });
  }
  EXPECT_EQ(seen[0], seen[1]);
}

}  // namespace
}  // namespace refold
