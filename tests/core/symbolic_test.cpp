#include <random>

#include "observers.h"
#include "refold/core/context.h"
#include "refold/core/shape_env.h"

namespace refold {
namespace {

class Symbolic : public ::testing::Test {
 protected:
  Size symbol(std::string_view name, const SymbolSpec& spec) {
    return shapes.size(shapes.create_symbol(name, spec));
  }
  std::string shown(Size size) { return shapes.to_string(shapes.size(size.sym_int()).sym_int()); }

  Context context;
  ShapeEnv shapes{context};
  Size s = symbol("s", {.hint = 8, .min = 2});
  Size t = symbol("t", {.hint = 8, .min = 2, .max = 64});
};

TEST_F(Symbolic, EqualValuesHaveOneForm) {
  EXPECT_TRUE(((s + t) * (s - t)).is(s * s - t * t));
  EXPECT_EQ(shown(floor_div(8 * s * t + 4, 4)), "2*s*t + 1");
  EXPECT_EQ(shown(floor_div(s * t, t)), "s");
  EXPECT_EQ(shown(mod(6 * s + 1, 3)), "1");
  EXPECT_EQ(shown(min(t, 100)), "t");
  EXPECT_EQ(shown(max(s - 1, 0)), "s - 1");
  EXPECT_EQ(shown(floor_div(floor_div(s, 2), 2)), "s//4");
}

TEST_F(Symbolic, ANegativeDivisorIsNotMerged) {
  const Size u = symbol("u", {.hint = 1, .min = 0});
  EXPECT_EQ(shapes.hint(floor_div(floor_div(u, 2), -2)), 0);
}

TEST_F(Symbolic, GuardsNarrowAndUnify) {
  EXPECT_EQ(shapes.ask(s <= 16), Truth::unknown);
  EXPECT_TRUE(decide(s <= 16));
  EXPECT_EQ(shapes.range(s).max, 16);
  EXPECT_TRUE(decide(s <= 32));
  EXPECT_EQ(shapes.guards().size(), 1);
  const ShapeEnv::Checkpoint before = shapes.checkpoint();
  EXPECT_TRUE(decide(s == t));
  EXPECT_EQ(shown(s - t), "0");
  shapes.roll_back(before);
  EXPECT_EQ(shapes.ask(s == t), Truth::unknown);
}

TEST_F(Symbolic, AQuestionAboutDataSaysWhatToAssert) {
  const Size count = shapes.create_data_dependent(0, 9);
  EXPECT_THAT(error_of<DataDependentError>([&] { decide(count > 2); }),
              AllOf(HasSubstr("u0"), HasSubstr("assert")));
  EXPECT_TRUE(expect(count > 4));
  EXPECT_TRUE(decide(count > 2));
  EXPECT_TRUE(shapes.guards()[0].is_runtime_assert);
}

TEST_F(Symbolic, OverflowAndHugeExpressionsAreErrors) {
  EXPECT_THROW(Size(INT64_MAX) + 1, ShapeError);
  EXPECT_THROW(s * INT64_MAX * 2, ShapeError);
  EXPECT_THROW(floor_div(s, 0), ShapeError);
  EXPECT_THROW(parse_expression(std::string(5000, '(') + "1", shapes, {}), LimitError);
}

/// An expression, and its value in plain integers at each point. A value is empty once it
/// overflows.
struct Sample {
  Size size;
  std::vector<std::optional<int64_t>> values;
};

std::optional<int64_t> plain_result(unsigned operation, __int128_t a, __int128_t b) {
  if (b == 0 && (operation == 3 || operation == 4)) return std::nullopt;
  const __int128_t quotient = b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
  const __int128_t result =
      std::array{a + b, a - b, a * b, quotient, a - quotient * b, std::min(a, b), std::max(a, b)}
          .at(operation);
  return result == static_cast<int64_t>(result) ? std::optional<int64_t>(result) : std::nullopt;
}

Size symbolic_result(unsigned operation, Size a, Size b) {
  switch (operation) {
    case 0: return a + b;
    case 1: return a - b;
    case 2: return a * b;
    case 3: return floor_div(a, b);
    case 4: return mod(a, b);
    case 5: return min(a, b);
    default: return max(a, b);
  }
}

TEST(SimplifierProperty, AgreesWithPlainIntegers) {
  const std::vector<std::array<int64_t, 3>> points{
      {2, -9, 0}, {3, 9, 1}, {12, -1, 7}, {7, 0, int64_t{1} << 40}, {1000, 4, 3}};
  int compared = 0;
  for (unsigned seed = 0; seed < 150; ++seed) {
    std::mt19937 random(seed);
    Context context;
    ShapeEnv shapes(context);
    std::vector<Sample> pool;
    for (const SymbolSpec& spec : {SymbolSpec{2, 2}, {-9, -9, 9}, {0, 0}}) {
      Sample sample{shapes.size(shapes.create_symbol("s" + std::to_string(pool.size()), spec))};
      for (const auto& point : points) sample.values.emplace_back(point.at(pool.size()));
      pool.push_back(sample);
    }
    for (const int64_t number : {int64_t{1}, int64_t{2}, int64_t{-2}, int64_t{3}, int64_t{4},
                                 int64_t{-5}, INT64_MAX / 3}) {
      pool.push_back({number, std::vector<std::optional<int64_t>>(points.size(), number)});
    }
    for (int step = 0; step < 25; ++step) {
      const Sample a = pool[random() % pool.size()];
      const Sample b = pool[random() % pool.size()];
      const unsigned operation = random() % 7;
      Sample made;
      Truth is_less = Truth::unknown;
      try {
        made.size = symbolic_result(operation, a.size, b.size);
        is_less = shapes.ask(a.size < b.size);
      } catch (const Error&) {
        continue;
      }
      for (size_t at = 0; at < points.size(); ++at) {
        const bool are_defined = a.values[at] && b.values[at];
        made.values.push_back(are_defined ? plain_result(operation, *a.values[at], *b.values[at])
                                          : std::nullopt);
        if (are_defined) {
          ASSERT_NE(is_less, *a.values[at] < *b.values[at] ? Truth::no : Truth::yes)
              << "seed " << seed;
        }
        const auto simplified = made.size.is_symbolic()
                                    ? shapes.evaluate(made.size.expr(), points[at])
                                    : made.size.integer();
        if (!made.values[at] || !simplified) continue;
        ASSERT_EQ(*simplified, *made.values[at]) << "seed " << seed << ", step " << step;
        ++compared;
      }
      pool.push_back(made);
    }
  }
  EXPECT_GT(compared, 10'000);
}

}  // namespace
}  // namespace refold
