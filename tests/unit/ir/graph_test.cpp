#include <gtest/gtest.h>

#include <cmath>

#include "conformance/random_graph.h"
#include "ir/core/text.h"
#include "ir/core/verifier.h"
#include "ir/interpreter/interpreter.h"
#include "ir/wire/serialize.h"
#include "tests/unit/failure.h"

namespace sol::ir {
namespace {

constexpr std::string_view kBranching = R"(%0 = input : f32[#0, 2] order [1, 0]
%1 = parameter : bool[]
%2 = if %1 %0 {
  %0 = input : f32[#0, 2]
  %1 = neg %0 : f32[#0, 2]
  output %1
} {
  %0 = input : f32[#0, 2]
  %1 = constant -inf : f32[#0, 2]
  output %1
}
%3 = result %2 [0] : f32[#0, 2]
assume -div(#0, 3) + 2
output %3
)";

std::vector<double> reals(const Tensor& tensor) {
  std::vector<double> values;
  values.reserve(tensor.elements.size());
  for (const Scalar& element : tensor.elements) values.push_back(element.real);
  return values;
}

Tensor tensorOf(std::vector<int64_t> shape, const std::vector<double>& values) {
  Tensor tensor{std::move(shape), {}};
  for (const double value : values) tensor.elements.push_back({0, value});
  return tensor;
}

std::vector<double> firstOutput(std::string_view text, const std::vector<Tensor>& inputs,
                                const std::vector<int64_t>& symbols = {}) {
  const auto outputs = interpret(fromText(text), inputs, symbols);
  return outputs ? reals(outputs->front()) : std::vector<double>{};
}

TEST(Graph, TextAndBytesRoundTrip) {
  EXPECT_EQ(toText(fromBytes(toBytes(fromText(kBranching)))), kBranching);
  for (unsigned seed = 0; seed < 200; ++seed) {
    const std::string text = toText(randomGraph(seed));
    ASSERT_EQ(toText(fromBytes(toBytes(fromText(text)))), text) << "seed " << seed;
  }
}

TEST(Graph, EqualNodesAreOne) {
  EXPECT_EQ(fromText("%0 = input : f32[] %1 = neg %0 : f32[] %2 = neg %0 : f32[]").size(), 2);
  EXPECT_EQ(fromText("%0 = constant 0 : f32[] %1 = constant -0 : f32[]").size(), 2);
}

TEST(Graph, HashIgnoresOrderAndDeadNodesButNothingElse) {
  const auto canonical = [](const std::string& text) { return toBytes(checkedNetwork(toBytes(fromText(text)), 9)); };
  const auto hash = [&](const std::string& body) { return canonical("%0 = input : f32[4] " + body); };
  const std::string plain = hash("%1 = neg %0 : f32[4] %2 = exp %0 : f32[4] %3 = sub %1 %2 : f32[4] output %3");
  EXPECT_EQ(plain,
            hash("%7 = abs %0 : f32[4] %2 = exp %0 : f32[4] %1 = neg %0 : f32[4] %3 = sub %1 %2 : f32[4] output %3"));
  EXPECT_NE(plain, hash("%1 = neg %0 : f32[4] %2 = exp %0 : f32[4] %3 = sub %2 %1 : f32[4] output %3"));
  EXPECT_NE(canonical("%0 = input : f32[1, 23] output %0"), canonical("%0 = input : f32[12, 3] output %0"));
}

TEST(Graph, ANetworkFromOutsideKeepsToTheLimits) {
  const auto complaint = [](const Graph& graph) { return failureOf([&] { checkedNetwork(toBytes(graph), 100); }); };
  Graph chain = fromText("%0 = input : f32[1]");
  for (NodeId id = 0; id < 100; ++id) chain.add({Op::Neg, {id}, {}, chain[0].type});
  EXPECT_EQ(complaint(chain), "a network of 101 nodes is past the limit of 100 (limits.nodes)");
  EXPECT_EQ(complaint(fromText("%0 = input : f32[#0, 65536, 32768] output %0")),
            "a tensor of 2147483648 elements is past the limit of 2147483647");

  const std::string leaf = "%0 = input : bool[] output %0";
  std::string nested = leaf;
  for (int depth = 0; depth < 9; ++depth) {
    nested = fmt::format("%0 = input : bool[] %1 = if %0 %0 {{ {} }} {{ {} }} %2 = result %1 [0] : bool[] output %2",
                         nested, leaf);
  }
  EXPECT_EQ(complaint(fromText(nested)), "the network's regions are nested past the limit of 8");

  Size doubling = Size::symbol(0);
  for (int step = 0; step < 12; ++step) doubling = min(doubling, Size::symbol(1)) + max(doubling, Size::symbol(2));
  Graph assuming;
  assuming.assume(9 - doubling);
  EXPECT_EQ(complaint(assuming), "a size's formula is past the limit of 4096 parts");
}

TEST(Verifier, NamesTheOperatorAndItsOperands) {
  const auto complaint = [](const std::string& node) {
    return failureOf([&] { verifyNetwork(fromText("%0 = input : f32[1, 4, 8] %1 = input : f32[6, 3, 3] " + node)); });
  };
  EXPECT_EQ(complaint("%2 = conv %0 %1 [1, 1, 0, 1] : f32[1, 6, 6]"),
            "conv: the weights expect another number of channels (operands f32[1, 4, 8], f32[6, 3, 3]; "
            "attributes [1, 1, 0, 1])");
  EXPECT_EQ(complaint("%2 = add %0 %1 : f32[1, 4, 8]"),
            "add: the shapes differ (operands f32[1, 4, 8], f32[6, 3, 3]; attributes [])");
  EXPECT_EQ(complaint("%2 = slice %1 [0, 0, 2, 1, 1, 1] : f32[6, 3, 2]"),
            "slice: it reaches outside the operand (operands f32[6, 3, 3]; attributes [0, 0, 2, 1, 1, 1])");
  EXPECT_EQ(complaint("%2 = neg %0 : f32[4, 8]"), "neg: yields f32[1, 4, 8], not f32[4, 8]");
  EXPECT_EQ(complaint("%2 = iota [0] : i64[#3]"), "#3 is not a dimension of any input");
  EXPECT_EQ(complaint("output %0 order [0, 0, 1]"),
            "the layout [0, 0, 1] does not order the dimensions of f32[1, 4, 8]");
}

TEST(Verifier, DamagedBytesGiveAnErrorOrAValidGraph) {
  const std::string bytes = toBytes(randomGraph(3));
  int refused = 0;
  for (size_t i = 0; i < bytes.size(); ++i) {
    std::string damaged = bytes;
    damaged[i] = static_cast<char>(damaged[i] ^ (1 << (i % 8)));
    std::string text;
    if (failureOf([&] { text = toText(fromBytes(damaged)); }) != "no failure") {
      ++refused;
    } else {
      ASSERT_EQ(toText(fromText(text)), text) << "byte " << i;
    }
  }
  EXPECT_GT(refused, 0);
}

TEST(Graph, ThousandsOfInputsSurviveTheWire) {
  Graph graph;
  for (int i = 0; i < 20000; ++i) graph.addInput({DType::F32, {2}}, {0}, true);
  EXPECT_EQ(fromBytes(toBytes(graph)).inputs().size(), 20000);
}

TEST(Interpreter, ConvolutionByHand) {
  EXPECT_EQ(firstOutput("%0 = input : f32[1, 1, 4] %1 = input : f32[1, 1, 3] "
                        "%2 = conv %0 %1 [2, 1, 1, 1] : f32[1, 1, 2] output %2",
                        {tensorOf({1, 1, 4}, {1, 2, 3, 4}), tensorOf({1, 1, 3}, {100, 10, 1})}),
            (std::vector<double>{12, 234}));
}

TEST(Interpreter, MatmulByHand) {
  EXPECT_EQ(firstOutput("%0 = input : f32[1, 2] %1 = input : f32[2, 2] %2 = matmul %0 %1 : f32[1, 2] output %2",
                        {tensorOf({1, 2}, {1, 10}), tensorOf({2, 2}, {1, 2, 3, 4})}),
            (std::vector<double>{31, 42}));
}

TEST(Interpreter, TakesOneBranchAndHonoursAssumptions) {
  const Tensor x = tensorOf({1, 2}, {1, 2});
  EXPECT_EQ(firstOutput(kBranching, {x, {{}, {{1}}}}, {1}), (std::vector<double>{-1, -2}));
  EXPECT_EQ(firstOutput(kBranching, {x, {{}, {{0}}}}, {1}), (std::vector<double>{-HUGE_VAL, -HUGE_VAL}));
  EXPECT_TRUE(firstOutput(kBranching, {x, {{}, {{0}}}}, {9}).empty());
}

}  // namespace
}  // namespace sol::ir
