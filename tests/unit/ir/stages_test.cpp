// What the forward pass saves, what the backward pass computes again, and where it is cut into stages.
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include "ir/core/text.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

using Lines = std::vector<std::string>;

DeviceTraits device() {
  return {{Op::Softmax, Op::Normalize, Op::Attention, Op::AttentionForward, Op::AttentionBackward}, true, 48};
}

std::string describe(const Node& node) { return fmt::format("{} {}", infoOf(node.op).name, node.type.text()); }

Lines saved(std::string_view text) {
  const Derivative derivative = differentiate(saveAttentionStatistics(fromText(text), device()));
  const std::vector<bool> chosen = rematerialize(derivative, device());
  Lines found;
  for (NodeId id = 0; id < derivative.graph.size(); ++id) {
    if (chosen[id]) found.push_back(describe(derivative.graph[id]));
  }
  return found;
}

// For each backward stage: the outputs that seed it, the ports whose gradients it yields, and its matmuls.
Lines stages(std::string_view text) {
  const Stages split = splitStages(differentiate(fromText(text)), device());
  Lines found;
  for (size_t i = 1; i < split.stages.size(); ++i) {
    std::vector<int> seeds;
    std::vector<int> gradients;
    int products = 0;
    for (const OutputGradient& seed : split.stages[i].outputGradients) seeds.push_back(seed.output);
    for (const Gradient& gradient : split.stages[i].gradients) gradients.push_back(gradient.of);
    for (NodeId id = 0; id < split.graphs[i].size(); ++id) products += split.graphs[i][id].op == Op::Matmul ? 1 : 0;
    found.push_back(fmt::format("seeds {} gradients {} matmuls {}", seeds, gradients, products));
  }
  return found;
}

TEST(Saving, AChainFromOneInputIsComputedAgain) {
  EXPECT_EQ(saved(R"(
%0 = input : f32[8, 4] differentiable
%1 = tanh %0 : f32[8, 4]
%2 = exp %1 : f32[8, 4]
%3 = reduce_sum %2 [1] : f32[8, 1]
output %3 differentiable
)"),
            Lines{});
}

TEST(Saving, AChainFromTwoTensorsIsSavedOnce) {
  EXPECT_EQ(saved(R"(
%0 = input : f32[8, 4] differentiable
%1 = input : f32[8, 4]
%2 = add %0 %1 : f32[8, 4]
%3 = tanh %2 : f32[8, 4]
%4 = exp %3 : f32[8, 4]
%5 = reduce_sum %4 [1] : f32[8, 1]
output %5 differentiable
)"),
            Lines{"tanh f32[8, 4]"});
}

TEST(Saving, AGatedProductIsComputedAgainFromItsFactors) {
  EXPECT_EQ(saved(R"(
%0 = input : f32[8, 4]
%1 = parameter : f32[4, 6] differentiable
%2 = parameter : f32[4, 6] differentiable
%3 = parameter : f32[6, 4] differentiable
%4 = matmul %0 %1 : f32[8, 6]
%5 = silu %4 : f32[8, 6]
%6 = matmul %0 %2 : f32[8, 6]
%7 = mul %5 %6 : f32[8, 6]
%8 = matmul %7 %3 : f32[8, 4]
output %8 differentiable
)"),
            (Lines{"matmul f32[8, 6]", "matmul f32[8, 6]"}));
}

TEST(Saving, GeluKeepsOnlyItsOperand) {
  EXPECT_EQ(saved(R"(
%0 = input : f32[8, 4]
%1 = parameter : f32[4, 6] differentiable
%2 = parameter : f32[6, 2] differentiable
%3 = matmul %0 %1 : f32[8, 6]
%4 = gelu %3 : f32[8, 6]
%5 = matmul %4 %2 : f32[8, 2]
output %5 differentiable
)"),
            Lines{"matmul f32[8, 6]"});
}

TEST(Saving, AttentionKeepsNoWeights) {
  EXPECT_EQ(saved(R"(
%0 = input : f32[9, 4] differentiable
%1 = constant 0.5 : f32[]
%2 = constant 0 : f32[9, 9]
%3 = attention %0 %0 %0 %1 %2 : f32[9, 4]
output %3 differentiable
)"),
            (Lines{"result f32[9, 4]", "result f32[9, 1]", "result f32[9, 1]"}));
}

// Three layers, with a mark after the first two layers' nodes.
std::string layers(std::string_view mark) {
  return fmt::format(R"(
%0 = input : f32[8, 4]
%1 = parameter : f32[4, 5] differentiable
%2 = parameter : f32[5, 6] differentiable
%3 = parameter : f32[6, 7] differentiable
%4 = matmul %0 %1 : f32[8, 5] {0}
%5 = relu %4 : f32[8, 5] {0}
%6 = matmul %5 %2 : f32[8, 6] {0}
%7 = relu %6 : f32[8, 6] {0}
%8 = matmul %7 %3 : f32[8, 7]
output %8 differentiable
)",
                     mark);
}

TEST(Saving, ACheckpointKeepsOnlyWhatLeavesIt) {
  EXPECT_EQ(saved(layers("")), (Lines{"relu f32[8, 5]", "relu f32[8, 6]"}));
  EXPECT_EQ(stages(layers("")), Lines{"seeds [0] gradients [3, 2, 1] matmuls 5"});
  EXPECT_EQ(saved(layers("checkpoint 1")), Lines{"relu f32[8, 6]"});
  EXPECT_EQ(stages(layers("checkpoint 1")), Lines{"seeds [0] gradients [3, 2, 1] matmuls 6"});
}

TEST(Stages, LargeGradientsAreHandedOverOnceTheirWeightsHaveBeenRead) {
  EXPECT_EQ(stages(R"(
%0 = input : f32[8, 1024]
%1 = parameter : f32[1024, 1024] differentiable
%2 = parameter : f32[1024, 1024] differentiable
%3 = parameter : f32[1024, 1024] differentiable
%4 = matmul %0 %1 : f32[8, 1024]
%5 = matmul %4 %2 : f32[8, 1024]
%6 = matmul %5 %3 : f32[8, 1024]
output %6 differentiable
)"),
            (Lines{"seeds [0] gradients [] matmuls 1", "seeds [] gradients [3] matmuls 2",
                   "seeds [] gradients [1, 2] matmuls 2"}));
}

// The first output is port 3, after the inputs.
TEST(Stages, OneEndsAtAnOutputThatTheNetworkGoesOnToUse) {
  EXPECT_EQ(stages(R"(
%0 = input : f32[8, 4]
%1 = parameter : f32[4, 4] differentiable
%2 = parameter : f32[4, 4] differentiable
%3 = matmul %0 %1 : f32[8, 4]
%4 = matmul %3 %2 : f32[8, 4]
output %3 differentiable
output %4 differentiable
)"),
            (Lines{"seeds [1] gradients [2, 3] matmuls 2", "seeds [0] gradients [1] matmuls 1"}));
}

// The types of the saved tensors that the backward pass of a plan may write over.
Lines overwritten(const std::string& text, bool simt = false) {
  DeviceTraits traits = device();
  traits.writesInPlace = true;
  traits.simt = simt;
  const Plan plan = lower(fromText(text), traits);
  Lines found;
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.alias >= 0) found.push_back(plan.buffers[buffer.alias].type.text());
  }
  return found;
}

TEST(Stages, TheGradientOfALossTakesTheMemoryOfTheLogits) {
  const std::string head = R"(
%0 = input : f32[4, 32, 8]
%1 = parameter : f32[8, 1000] differentiable
%2 = matmul %0 %1 : f32[4, 32, 1000]
%3 = slice %2 [0, 0, 0, 1, 1, 1] : f32[4, 31, 1000]
%4 = reshape %3 : f32[124, 1000]
%5 = mul %4 %4 : f32[124, 1000]
%6 = reduce_sum %5 [1] : f32[124, 1]
output %6 differentiable
)";
  EXPECT_EQ(overwritten(head), Lines{"f32[4, 32, 1000]"});
  EXPECT_EQ(overwritten(head + "output %2 differentiable\n"), Lines{"f32[4, 32, 1000]"});
  EXPECT_EQ(overwritten(head, true), Lines{});
}

TEST(Stages, ASavedTensorThatAMatmulReadsTooIsNotOverwritten) {
  EXPECT_EQ(overwritten(R"(
%0 = input : f32[128, 8]
%1 = parameter : f32[8, 1000] differentiable
%2 = parameter : f32[1000, 1] differentiable
%3 = matmul %0 %1 : f32[128, 1000]
%4 = mul %3 %3 : f32[128, 1000]
%5 = reduce_sum %4 [1] : f32[128, 1]
%6 = matmul %3 %2 : f32[128, 1]
%7 = add %5 %6 : f32[128, 1]
output %7 differentiable
)"),
            Lines{});
}

TEST(Stages, EachGradientNamesTheOutputsThatItComesFrom) {
  const Derivative derivative = differentiate(fromText(R"(
%0 = input : f32[4] differentiable
%1 = input : f32[4] differentiable
%2 = input : f32[4] differentiable
%3 = exp %0 : f32[4]
%4 = mul %0 %1 : f32[4]
%5 = neg %2 : f32[4]
output %3 differentiable
output %4 differentiable
output %5
)"));
  std::map<int, std::vector<int>> sources;
  for (const Gradient& gradient : derivative.gradients) sources[gradient.of] = gradient.sources;
  EXPECT_EQ(sources, (std::map<int, std::vector<int>>{{0, {0, 1}}, {1, {1}}}));
}

}  // namespace
}  // namespace sol::ir
