#include "ir/passes/passes.h"

#include <gtest/gtest.h>

#include "conformance/random_graph.h"
#include "ir/core/text.h"
#include "sdk/error.h"

namespace sol::ir {
namespace {

DeviceTraits device() { return {{Op::Softmax, Op::Normalize, Op::Attention}, true, 48}; }

std::string after(Graph (*pass)(const Graph&), std::string_view text) {
  return "\n" + toText(removeDeadCode(pass(fromText(text))));
}

// The operators of each launch.
std::vector<std::string> launches(std::string_view text, const LoweringOptions& options = {}, int channelBlock = 0) {
  DeviceTraits traits = device();
  traits.channelBlock = channelBlock;
  const Plan plan = lower(fromText(text), traits, options);
  std::vector<std::string> found;
  for (const Step& step : plan.steps) {
    found.emplace_back(step.kind == SOL_STEP_CHECK ? "check" : std::ssize(found) < plan.prepacking ? "once:" : "");

    for (NodeId id = 0; step.isLaunch() && id < plan.kernels[step.kernel].size(); ++id) {
      const Node& node = plan.kernels[step.kernel][id];
      if (node.family() == Family::Leaf || node.family() == Family::View) continue;
      found.back() += (found.back().empty() ? "" : " ") + std::string(infoOf(node.op).name);
    }
  }
  return found;
}

using Names = std::vector<std::string>;

constexpr std::string_view kScaledLayer = R"(
%0 = input : f32[#0, 8]
%1 = parameter : f32[8, 32]
%2 = parameter : f32[1, 32]
%3 = parameter : f32[1, 32]
%4 = matmul %0 %1 : f32[#0, 32]
%5 = broadcast %2 : f32[#0, 32]
%6 = sub %4 %5 : f32[#0, 32]
%7 = sqrt %3 : f32[1, 32]
%8 = broadcast %7 : f32[#0, 32]
%9 = mul %6 %8 : f32[#0, 32]
output %9
)";

TEST(Freezing, FoldsAndPacksWhatIsFrozenAndNothingElse) {
  EXPECT_EQ(launches(kScaledLayer, {}, 16), (Names{"sqrt", "matmul sub mul"}));
  EXPECT_EQ(launches(kScaledLayer, {{1, 2, 3}}, 16),
            (Names{"once: sqrt", "once: mul pack", "once: neg mul", "matmul add"}));
  EXPECT_EQ(launches(kScaledLayer, {{1, 2, 3}}), (Names{"once: sqrt", "once: neg mul", "once: mul", "matmul add"}));
  EXPECT_EQ(launches(kScaledLayer, {{2, 3}}, 16), (Names{"once: sqrt", "matmul sub mul"}));
  EXPECT_EQ(launches(kScaledLayer, {{1, 2}}, 16), (Names{"once: pack", "once: neg", "sqrt", "matmul add mul"}));
}

TEST(Freezing, DoesNotFoldIntoAProductThatIsNeededUnscaled) {
  const Names found = launches(std::string(kScaledLayer) + "output %4", {{1, 2, 3}}, 16);
  EXPECT_EQ(found, (Names{"once: pack", "once: sqrt", "matmul", "sub mul"}));
}

TEST(UnflattenProducts, MakesWhatFollowsAnEpilogue) {
  EXPECT_EQ(launches(R"(
%0 = input : f32[6, 8]
%1 = parameter : f32[8, 4]
%2 = parameter : f32[1, 4]
%3 = matmul %0 %1 : f32[6, 4]
%4 = broadcast %2 : f32[6, 4]
%5 = add %3 %4 : f32[6, 4]
%6 = reshape %5 : f32[2, 3, 4]
%7 = tanh %6 : f32[2, 3, 4]
output %7
)"),
            Names{"matmul add tanh"});
}

constexpr std::string_view kWrittenAttention = R"(
%0 = input : f32[2, 3, 4]
%1 = parameter : f32[1, 3, 3]
%2 = permute %0 [0, 2, 1] : f32[2, 4, 3]
%3 = matmul %0 %2 : f32[2, 3, 3]
%4 = log %1 : f32[1, 3, 3]
%5 = broadcast %4 : f32[2, 3, 3]
%6 = add %3 %5 : f32[2, 3, 3]
%7 = softmax %6 [2] : f32[2, 3, 3]
%8 = matmul %7 %0 : f32[2, 3, 4]
output %8
)";

TEST(RecognizeAttention, CopiesASharedBiasAndKeepsTheResult) {
  EXPECT_EQ(launches(kWrittenAttention, {{1}}), (Names{"once: log pack", "attention"}));
  const Graph graph = fromText(kWrittenAttention);
  std::vector<Tensor> inputs = randomInputs(graph, {}, 0);
  // The first query sees no key.
  for (int i = 0; i < 9; ++i) inputs[1].elements[i] = Scalar::ofReal(DType::F32, i < 3 ? 0 : i);
  EXPECT_EQ(difference(interpret(recognizeAttention(graph), inputs, {}), interpret(graph, inputs, {}), 1e-6), "");
}

TEST(Precision, RoundsWhatTheListsSay) {
  const Graph graph = fromText(R"(
%0 = input : f32[2, 2]
%1 = matmul %0 %0 : f32[2, 2]
%2 = relu %1 : f32[2, 2]
%3 = matmul %2 %2 : f32[2, 2]
%4 = softmax %3 [1] : f32[2, 2]
output %4
)");
  const auto lowered = [&](const Precision& precision) {
    return "\n" + toText(removeDeadCode(lowerPrecision(graph, precision, device())));
  };
  EXPECT_EQ(lowered({DType::BF16, {Op::Matmul}, {Op::Relu}}), R"(
%0 = input : f32[2, 2]
%1 = cast %0 : bf16[2, 2]
%2 = cast %1 : f32[2, 2]
%3 = matmul %2 %2 : f32[2, 2]
%4 = relu %3 : f32[2, 2]
%5 = cast %4 : bf16[2, 2]
%6 = cast %5 : f32[2, 2]
%7 = matmul %6 %6 : f32[2, 2]
%8 = softmax %7 [1] : f32[2, 2]
output %8
)");
  EXPECT_EQ(lowered({DType::BF16, {}, {Op::Matmul, Op::Relu}}), "\n" + toText(graph));
  const std::string narrowSums = lowered({DType::F16, {Op::Matmul}, {}, {{Op::Matmul, DType::F16}}});
  EXPECT_NE(narrowSums.find("%3 = matmul %2 %2 : f32[2, 2]\n%4 = cast %3 : f16[2, 2]"), std::string::npos)
      << narrowSums;
}

TEST(Simplify, DropsNeutralOperandsAndRepeatedViews) {
  EXPECT_EQ(after(simplify, R"(
%0 = input : f32[2, 3]
%1 = constant 1 : f32[2, 3]
%2 = mul %1 %0 : f32[2, 3]
%3 = permute %2 [1, 0] : f32[3, 2]
%4 = permute %3 [1, 0] : f32[2, 3]
%5 = reshape %4 : f32[6]
%6 = reshape %5 : f32[1, 6]
output %6
)"),
            R"(
%0 = input : f32[2, 3]
%1 = reshape %0 : f32[1, 6]
output %1
)");
}

TEST(Simplify, DropsAPadOnlyIfItNeitherGrowsNorMoves) {
  const auto padded = [](std::string_view how) {
    return after(simplify, fmt::format("%0 = input : f32[4] %1 = constant 0 : f32[] %2 = pad %0 %1 {} output %2", how));
  };
  EXPECT_EQ(padded("[0] : f32[4]"), "\n%0 = input : f32[4]\noutput %0\n");
  EXPECT_NE(padded("[1] : f32[4]").find("pad"), std::string::npos);
  EXPECT_NE(padded("[0] : f32[5]").find("pad"), std::string::npos);
}

TEST(Simplify, KeepsWhatIeeeRulesNeed) {
  const std::string_view text = R"(
%0 = input : f32[4]
%1 = constant 0 : f32[4]
%2 = mul %0 %1 : f32[4]
%3 = add %2 %1 : f32[4]
%4 = sub %3 %3 : f32[4]
output %4
)";
  EXPECT_EQ(after(simplify, text), text);
}

TEST(FoldConstants, FoldsThroughViewsAndDropsChecksThatAlwaysHold) {
  EXPECT_EQ(after(foldConstants, R"(
%0 = extent [49] : i64[]
%1 = cast %0 : f32[]
%2 = sqrt %1 : f32[]
%3 = reshape %2 : f32[1]
%4 = less_equal %2 %1 : bool[]
check %4
output %3
)"),
            R"(
%0 = constant 7 : f32[1]
output %0
)");
}

TEST(Decompose, ExpandsWhatTheDeviceDoesNotKeep) {
  EXPECT_EQ(after([](const Graph& graph) { return decompose(graph, {Op::Softmax}); }, R"(
%0 = input : f32[4]
%1 = relu %0 : f32[4]
%2 = softmax %1 [0] : f32[4]
output %2
)"),
            R"(
%0 = input : f32[4]
%1 = constant 0 : f32[4]
%2 = max %0 %1 : f32[4]
%3 = softmax %2 [0] : f32[4]
output %3
)");
}

TEST(FlattenBranches, SelectsBetweenBothRegions) {
  EXPECT_EQ(after(flattenBranches, R"(
%0 = input : bool[]
%1 = input : f32[]
%2 = if %0 %1 { %0 = input : f32[] %1 = neg %0 : f32[] output %1 } { %0 = input : f32[] output %0 }
%3 = result %2 [0] : f32[]
output %3
)"),
            R"(
%0 = input : bool[]
%1 = input : f32[]
%2 = neg %1 : f32[]
%3 = select %0 %2 %1 : f32[]
output %3
)");
}

TEST(HoistFromLoops, MultipliesAllRowsAtOnce) {
  EXPECT_EQ(after([](const Graph& graph) { return pruneScans(removeDeadCode(hoistFromLoops(graph))); }, R"(
%0 = input : f32[2, 4]
%1 = input : f32[#0, 2, 3]
%2 = input : f32[3, 4]
%3 = scan %0 %1 %2 [#0, 1, 1, 0] {
  %0 = input : f32[2, 4]
  %1 = input : f32[2, 3]
  %2 = input : f32[3, 4]
  %3 = exp %2 : f32[3, 4]
  %4 = matmul %1 %3 : f32[2, 4]
  %5 = mul %0 %4 : f32[2, 4]
  output %5
}
%4 = result %3 [0] : f32[2, 4]
output %4
)"),
            R"(
%0 = input : f32[2, 4]
%1 = input : f32[#0, 2, 3]
%2 = input : f32[3, 4]
%3 = exp %2 : f32[3, 4]
%4 = matmul %1 %3 : f32[#0, 2, 4]
%5 = scan %0 %4 [#0, 1, 1, 0] {
  %0 = input : f32[2, 4]
  %1 = input : f32[2, 4]
  %2 = mul %0 %1 : f32[2, 4]
  output %2
}
%6 = result %5 [0] : f32[2, 4]
output %6
)");
}

Plan planWithUpdates(std::string_view text) {
  DeviceTraits traits = device();
  traits.writesInPlace = true;
  traits.mostOutputs = 8;
  traits.rowsOfGroup = 8;
  return lower(fromText(text), traits);
}

TEST(Bufferize, AnOutputTakesItsInputsMemoryOnlyIfNothingCanFailLater) {
  const std::string update = R"(
%0 = input : f32[9, 4] alias 0
%1 = input : f32[1, 4]
%2 = update %0 %1 [3, 0] : f32[9, 4]
output %2
)";
  const Plan plan = planWithUpdates(update);
  EXPECT_EQ(plan.buffers[2].alias, 0);
  EXPECT_EQ(mapped(plan.steps, &Step::kind), (std::vector{SOL_STEP_COPY, SOL_STEP_LAUNCH}));
  EXPECT_EQ(plan.steps.back().elements, 4);
  const std::string check = "%3 = reduce_sum %2 [0, 1] : f32[1, 1] %4 = equal %3 %3 : bool[1, 1] check %4";
  EXPECT_EQ(planWithUpdates(update + check).buffers[2].alias, -1);
}

TEST(Grouping, ANormsGradientIsOnePass) {
  const Plan plan = planWithUpdates(R"(
%0 = input : f32[#0, 64] differentiable
%1 = constant 0.1 : f32[]
%2 = normalize %0 %1 [1] : f32[#0, 64]
output %2 differentiable
)");
  EXPECT_EQ(plan.backward.front().firstStep, 1);
  EXPECT_EQ(plan.steps.size(), 2);
}

constexpr std::string_view kResidual = R"(
%0 = input : f32[#0, 4, 8]
%1 = parameter : f32[4, 4, 1]
%2 = conv %0 %1 [1, 1, 0, 1] : f32[#0, 4, 8]
%3 = relu %2 : f32[#0, 4, 8]
%4 = conv %3 %1 [1, 1, 0, 1] : f32[#0, 4, 8]
%5 = add %4 %3 : f32[#0, 4, 8]
%6 = tanh %5 : f32[#0, 4, 8]
%7 = reduce_sum %6 [2] : f32[#0, 4, 1]
output %7
)";

TEST(Fusion, ElementwiseNodesBecomeEpilogues) {
  EXPECT_EQ(launches(kResidual), (std::vector<std::string>{"conv max", "conv add tanh", "reduce_sum"}));
}

TEST(Fusion, AProductReadsChosenMatricesInPlace) {
  EXPECT_EQ(launches(R"(
%0 = input : f32[5, 2, 8]
%1 = parameter : f32[3, 8, 9]
%2 = input : i64[5, 1, 1]
%3 = broadcast %2 : i64[5, 8, 9]
%4 = iota [1] : i64[5, 8, 9]
%5 = iota [2] : i64[5, 8, 9]
%6 = gather %1 %3 %4 %5 : f32[5, 8, 9]
%7 = matmul %0 %6 : f32[5, 2, 9]
output %7
)"),
            (std::vector<std::string>{"gather matmul"}));
}

TEST(Fusion, NothingIsRecomputedUnderABroadcastAndChecksComeFirst) {
  EXPECT_EQ(launches(R"(
%0 = input : f32[8, 1]
%1 = input : f32[8, 9]
%2 = input : bool[]
%3 = exp %0 : f32[8, 1]
%4 = broadcast %3 : f32[8, 9]
%5 = abs %1 : f32[8, 9]
%6 = mul %5 %4 : f32[8, 9]
%7 = softmax %6 [1] : f32[8, 9]
%8 = not %2 : bool[]
check %8
output %7
)"),
            (std::vector<std::string>{"not", "check", "exp", "abs mul softmax"}));
}

TEST(Layout, FeaturesGoOutermostIfTheDeviceAsks) {
  const Graph graph = fromText(kResidual);
  EXPECT_EQ(chooseLayouts(graph, device())[6], (Axes{1, 0, 2}));
  EXPECT_EQ(chooseLayouts(graph, {})[6], (Axes{0, 1, 2}));
}

// As in the gradient of a classifier that reads the first token.
TEST(Layout, APaddedUnitAxisTakesItsPlaceAmongTheTokens) {
  const Graph graph = fromText(R"(
%0 = input : f32[#0, 8]
%1 = parameter : f32[8, 6]
%2 = matmul %0 %1 : f32[#0, 6]
%3 = reshape %2 : f32[#0, 1, 6]
%4 = constant 0 : f32[]
%5 = pad %3 %4 [0, 0, 0] : f32[#0, 5, 6]
output %5
)");
  EXPECT_EQ(chooseLayouts(graph, device())[5], (Axes{2, 0, 1}));
}

TEST(ExtractKernels, EqualLayersGiveEqualKernelsWhateverTheirSymbol) {
  const Plan plan = lower(fromText("%0 = input : f32[#0] %1 = input : f32[#1] %2 = exp %0 : f32[#0] "
                                   "%3 = exp %1 : f32[#1] output %2 output %3"),
                          device());
  EXPECT_EQ(plan.kernels.size(), 1U);
  EXPECT_EQ(plan.steps.at(1).sizes, Shape{Size::symbol(1)});
}

TEST(Memory, AChainNeedsTwoSlots) {
  std::string text = "%0 = input : f32[#0, 16]";
  for (int i = 1; i <= 6; ++i) text += fmt::format(" %{} = softmax %{} [1] : f32[#0, 16]", i, i - 1);
  EXPECT_EQ(lower(fromText(text + " output %6"), device()).arenaBytes, Size::symbol(0) * 128);
}

TEST(Memory, AnOutputThatBranchesOffDoesNotKeepItsSource) {
  std::string text = "%0 = input : f32[#0, 16]";
  for (int i = 1; i <= 6; ++i) text += fmt::format(" %{} = softmax %{} [1] : f32[#0, 16]", i, i - 1);
  for (int i = 1; i <= 4; ++i) text += fmt::format(" %{} = softmax %{} [0] : f32[#0, 16]", 6 + i, i);
  text += " output %6 output %7 output %8 output %9 output %10";
  EXPECT_EQ(lower(fromText(text), device()).arenaBytes, Size::symbol(0) * 128);
}

TEST(Passes, KeepTheResultsOfRandomGraphs) {
  for (unsigned seed = 0; seed < 150; ++seed) {
    const Graph graph = randomGraph(seed);
    const std::vector<int64_t> symbols{2, 5};
    const std::vector<Tensor> inputs = randomInputs(graph, symbols, seed);
    const Graph rewritten = removeDeadCode(simplify(foldConstants(decompose(flattenBranches(graph), {}))));
    ASSERT_EQ(difference(interpret(rewritten, inputs, symbols), interpret(graph, inputs, symbols), 0), "")
        << "seed " << seed;
  }
}

}  // namespace
}  // namespace sol::ir
