#include <gtest/gtest.h>

#include <random>

#include "ir/core/size_table.h"
#include "sdk/arithmetic.h"
#include "sdk/wire.h"
#include "tests/unit/failure.h"

namespace sol::ir {
namespace {

Size n() { return Size::symbol(0); }
Size m() { return Size::symbol(1); }

TEST(Size, EqualPolynomialsAreEqual) {
  EXPECT_EQ((n() + 1) * (m() + 2), m() * n() + m() + n() * 2 + 2);
  EXPECT_EQ(n() - n(), 0);
  EXPECT_EQ(((n() + 1) * (n() - 1)).text(), "#0*#0 - 1");
}

TEST(Size, DivisionSimplifies) {
  EXPECT_EQ(n() * 768 / 64, n() * 12);
  EXPECT_EQ(n() * m() * 6 / (m() * 2), n() * 3);
  EXPECT_EQ(n() / 2 / 3, n() / 6);
  EXPECT_EQ(n() * 8 % 4, 0);
  EXPECT_EQ(Size(-7) / 2, -4);
  EXPECT_EQ((Size::index(0, 12) * 64 + Size::index(1, 64)) / 128, Size::index(0, 12) / 2);
}

TEST(Size, CoordinatesAddUpToTheirPosition) {
  const Shape shape{n(), (m() - 1) / 2 + 1, 7};
  const Size position = Size::index(0, product(shape));
  EXPECT_EQ(flatten(unflatten(position, shape), shape), position);
}

TEST(Size, OverflowIsAnError) {
  EXPECT_EQ(failureOf([] { Size(INT64_MAX) * 2; }), "the size 9223372036854775807 * 2 overflows 64 bits");
}

// An expression together with its value at one point, worked out with plain integers.
struct Sample {
  Size size;
  int64_t value;
};

Sample randomSample(std::mt19937& random, const std::vector<Sample>& leaves, int depth) {
  const auto number = static_cast<int64_t>(random() % 13) - 4;
  if (depth == 0) return random() % 3 == 0 ? Sample{number, number} : leaves[random() % leaves.size()];
  const Sample a = randomSample(random, leaves, depth - 1);
  const Sample b = randomSample(random, leaves, static_cast<int>(random() % depth));
  const Sample divisor = random() % 2 == 0 ? Sample{number + 5, number + 5} : leaves[random() % 2];
  switch (random() % 7) {
    case 0: return {a.size + b.size, a.value + b.value};
    case 1: return {a.size - b.size, a.value - b.value};
    case 2: return {a.size * b.size, a.value * b.value};
    case 3: return {a.size / divisor.size, floorQuotient(a.value, divisor.value)};
    case 4: return {a.size % divisor.size, a.value - floorQuotient(a.value, divisor.value) * divisor.value};
    case 5: return {min(a.size, b.size), std::min(a.value, b.value)};
    default: return {max(a.size, b.size), std::max(a.value, b.value)};
  }
}

TEST(Size, SimplificationAndProofsAgreeWithArithmetic) {
  for (unsigned seed = 0; seed < 20000; ++seed) {
    std::mt19937 random(seed);
    const std::vector<int64_t> symbols{1 + static_cast<int64_t>(random() % 6), 1 + static_cast<int64_t>(random() % 6)};
    const std::vector<int64_t> indices{static_cast<int64_t>(random() % symbols[0]), static_cast<int64_t>(random() % 4)};
    const Sample sample = randomSample(
        random,
        {{n(), symbols[0]}, {m(), symbols[1]}, {Size::index(0, n()), indices[0]}, {Size::index(1, 4), indices[1]}}, 4);
    const Size symbolic = sample.size.substitute([&](const Size::Atom& atom) {
      return atom.kind == Size::Atom::Kind::Index ? std::optional<Size>(indices[atom.id]) : std::nullopt;
    });
    ASSERT_EQ(symbolic.evaluate(symbols), sample.value) << "seed " << seed << ": " << sample.size.text();
    ASSERT_FALSE(provablyNonNegative(sample.size) && sample.value < 0) << "seed " << seed << ": " << sample.size.text();

    SizeTable table;
    const uint32_t row = table.row(symbolic);
    const Decoded<wire::Graph> sent(encode<wire::Graph>([&](auto out) { table.write(out.initSizes(table.size())); }));
    ASSERT_EQ(readSizes(sent->getSizes(), false)[row].evaluate(symbols), sample.value) << "seed " << seed;
  }
}

}  // namespace
}  // namespace sol::ir
