// Chains of convolutions and pools, and the passes that prepare them.
#include <cmath>
#include <limits>

#include "conformance/convolutions.h"
#include "ir/core/text.h"
#include "tests/unit/devices/cpu_suite.h"

namespace sol::ir {
namespace {

using Names = std::vector<std::string>;

Window square(int64_t extent) { return {{extent, extent}, {1, 1}, {1, 1}, {extent / 2, extent / 2}}; }

// Builds a convolutional network whose image is its first input. All other inputs are parameters.
class ConvNet {
 public:
  explicit ConvNet(const Shape& image, bool planar = false)
      : image_{&graph_, graph_.addInput({DType::F32, image}, planar ? Axes{0, 1, 2, 3} : Axes{0, 2, 3, 1})} {}

  Value image() const { return image_; }

  Value parameter(const Shape& shape) {
    frozen_.insert(static_cast<int>(graph_.inputs().size()));
    return {&graph_, graph_.addInput({DType::F32, shape}, axesBetween(0, static_cast<int>(shape.size())), true)};
  }

  Value conv(Value x, int64_t features, const Window& window = square(1), int64_t groups = 1) {
    const Value weights = parameter({features, x.shape()[1] / groups, window.extents[0], window.extents[1]});
    return convolve(x, weights, window, groups) * 0.125 + along(parameter({features}), 1, 4);
  }

  Value depthwise(Value x, const Window& window) {
    return conv(x, x.shape()[1].constant(), window, x.shape()[1].constant());
  }

  Value invertedResidual(Value x, int64_t hidden) {
    const Value wide = larger(depthwise(larger(conv(x, hidden), 0), square(3)), 0);
    return x + conv(wide, x.shape()[1].constant());
  }

  Value squeezeAndExcite(Value x) { return x * make(Op::Sigmoid, {conv(mean(x, {2, 3}), x.shape()[1].constant())}); }

  const Graph& returning(Value result) {
    graph_.addOutput(result.id, {0, 2, 3, 1});
    return graph_;
  }

  // With the channels last, however few they are.
  Build build(const std::string& architecture, unsigned threads, const std::string& schedule, bool freezes) const {
    Build build{architecture, threads, schedule};
    if (freezes) build.options.frozen = frozen_;
    if (!suitsChannelsLast(graph_, 16)) build.options.layouts = Layouts::Other;
    return build;
  }

 private:
  Graph graph_;
  Value image_;
  std::set<int> frozen_;
};

// The anchors of each launch.
Names anchorsOf(const Graph& graph, bool chains = true) {
  const Plan plan = lower(graph, {.fusionLimit = 48, .channelBlock = 16, .mostOutputs = 8, .chains = chains});
  return mapped(plan.steps, [&](const Step& step) {
    const Kernel& kernel = plan.kernels[step.kernel];
    Names names;
    for (NodeId id = 0; id < kernel.size(); ++id) {
      if (isAnchor(kernel[id])) names.emplace_back(infoOf(kernel[id].op).name);
    }
    return fmt::format("{}", fmt::join(names, " "));
  });
}

Shape openImage(int64_t channels) { return {Size::symbol(0), channels, Size::symbol(1), Size::symbol(2)}; }

TEST(Chains, EachInvertedResidualBlockIsOne) {
  ConvNet net({Size::symbol(0), 16, 28, 28});
  const Graph& graph = net.returning(net.invertedResidual(net.invertedResidual(net.image(), 96), 96));
  EXPECT_EQ(anchorsOf(graph), (Names{"conv conv conv", "conv conv conv"}));
  EXPECT_EQ(anchorsOf(graph, false), Names(6, "conv"));
}

TEST(Chains, SmallImagesAndManyWeightsHaveNone) {
  for (const auto& [side, channels] : {std::pair(14, 16), std::pair(28, 256)}) {
    ConvNet net({1, channels, side, side});
    EXPECT_EQ(anchorsOf(net.returning(net.invertedResidual(net.image(), 512))), Names(3, "conv"));
  }
}

TEST(Chains, TheyEndAtASecondHaloAndAtASharedTensor) {
  ConvNet net(openImage(16));
  Value x = net.image();
  for (int i = 0; i < 3; ++i) x = net.depthwise(x, square(3));
  EXPECT_EQ(anchorsOf(net.returning(net.conv(x, 16) + x)), (Names{"conv conv", "conv", "conv"}));
}

TEST(Chains, SqueezeAndExciteMakesNoPassOfItsOwn) {
  ConvNet net(openImage(16));
  const Value wide = net.depthwise(net.conv(net.image(), 48), square(5));
  EXPECT_EQ(anchorsOf(net.returning(net.conv(net.squeezeAndExcite(wide), 16))),
            (Names{"conv conv reduce_sum", "reduce_sum", "conv", "conv"}));
}

TEST(Chains, ADepthwiseLayerSumsTheRowsOfASmallerImage) {
  for (const int64_t side : {7, 14}) {
    ConvNet net({1, 16, side, side});
    const Graph& graph = net.returning(mean(net.depthwise(net.conv(net.image(), 48), square(3)), {2, 3}));
    EXPECT_EQ(anchorsOf(graph), (Names{"conv", side == 7 ? "conv" : "conv reduce_sum", "reduce_sum"}));
  }
}

TEST(Chains, TheirLaunchCountsEveryStagesArithmetic) {
  ConvNet net({1, 16, 20, 20});
  const Plan plan = lower(net.returning(net.invertedResidual(net.image(), 32)),
                          {.fusionLimit = 48, .channelBlock = 16, .chains = true});
  ASSERT_EQ(plan.steps.size(), 1U);
  EXPECT_EQ(plan.steps[0].elements * plan.steps[0].operations, 2 * 400 * 32 * (16 + 9 + 16));
}

TEST(Chains, ThreadsDivideTheRowsOfOneImage) {
  ConvNet net({1, 32, 56, 56});
  const Graph& graph = net.returning(net.invertedResidual(net.image(), 192));
  EXPECT_EQ(tasksOf(graph, {"avx2", 16}), 16);
  EXPECT_EQ(tasksOf(graph, {"avx2", 64}), 56);
}

TEST(Chains, TheyLinkForOtherProcessors) {
  ConvNet net(openImage(16));
  const Graph& graph = net.returning(net.invertedResidual(net.image(), 48));
  for (const char* architecture : {"neon", "sve"}) expectToLink(graph, architecture);
}

Window drawWindow(Draws& draws) {
  Window window;
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t extent = draws.of({1, 2, 3, 3, 5});
    window.extents.emplace_back(extent);
    window.strides.emplace_back(draws.of({1, 1, 2, 3}));
    window.dilations.emplace_back(draws.of({1, 1, 1, 2}));
    // Some windows lie wholly in the padding.
    window.padding.push_back(ceilDiv((extent - 1) * window.dilations.back(), 2) + draws.of({0, 0, 1, 3}));
  }
  return window;
}

TEST_P(Cpu, RandomChains) {
  const unsigned first = setting("SOL_TEST_SEED", 0);
  for (unsigned seed = first; seed < first + setting("SOL_TEST_GRAPHS", 12) && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Draws draws(seed);
    const int64_t channels = draws.of({3, 8, 17});
    const bool isOpen = draws.of({false, true, true});
    ConvNet net(isOpen ? openImage(channels) : Shape{Size::symbol(0), channels, 23, 19}, draws.of({false, true}));
    const bool isStem = isOpen && draws.of({false, true});
    Value x = net.conv(net.image(), draws.of({16, 21, 40}), isStem ? drawWindow(draws) : square(1));
    x = draws.of({false, true}) ? larger(x, 0) : make(Op::Silu, {x});
    const Op op = draws.of({Op::Conv, Op::Conv, Op::PoolMax, Op::PoolSum});
    x = op == Op::Conv ? net.depthwise(x, drawWindow(draws)) : larger(pool(op, x, drawWindow(draws)), -9);
    if (draws.of({false, false, true})) x = net.squeezeAndExcite(x);
    if (draws.of({false, true, true})) x = net.conv(x, draws.of({8, 13}));
    const Graph& graph = net.returning(x);
    const Build build =
        net.build(GetParam(), draws.of({1U, 2U, 7U}), schedules()[draws.of({0, 1, 2})], draws.of({false, true}));
    ASSERT_NE(fmt::format("{}", fmt::join(sourcesOf(graph, build), "")).find("call function1"), std::string::npos);
    using Sizes = std::vector<std::vector<int64_t>>;
    expectAgreement(graph, build, isOpen ? Sizes{{1, 1, 1}, {3, 2, 9}, {1, 29, 5}, {2, 14, 11}} : Sizes{{1}, {3}});
  }
}

TEST_P(CpuLanes, AChainReadsResidualsInAnyLayoutAndMayEndInAMean) {
  for (const bool planar : {false, true}) {
    ConvNet net(openImage(10), planar);
    const Value block = net.invertedResidual(net.image(), 24);
    const Graph& graph = net.returning(planar ? block : mean(block, {2, 3}));
    expectAgreement(graph, net.build(GetParam(), 3, schedules()[1], planar), {{1, 1, 1}, {2, 13, 6}});
  }
}

TEST_P(CpuLanes, ANarrowMlpOverAnImageIsAChain) {
  ConvNet net(openImage(12));
  const Value x = permute(net.image(), {0, 2, 3, 1});
  const Value hidden = make(Op::Gelu, {make(Op::Matmul, {x, net.parameter({12, 50})}) + net.parameter({50})});
  const Value y = permute(make(Op::Matmul, {hidden, net.parameter({50, 12})}), {0, 3, 1, 2}) + net.image();
  const Graph& graph = net.returning(net.depthwise(y, square(3)));
  EXPECT_EQ(anchorsOf(graph), (Names{"matmul matmul", "conv"}));
  for (const bool freezes : {false, true})
    expectAgreement(graph, net.build(GetParam(), 3, schedules()[1], freezes), {{1, 1, 1}, {2, 13, 6}});
}

TEST_P(CpuLanes, NeitherBandsNorThreadsChangeAChainsBits) {
  ConvNet net(openImage(16));
  const Graph& graph = net.returning(net.invertedResidual(net.image(), 40));
  for (const bool freezes : {false, true}) {
    const client::Executable whole(compileForCpu(graph, net.build(GetParam(), 1, "block=4096", freezes)));
    const client::Executable banded(compileForCpu(graph, net.build(GetParam(), 5, "block=1", freezes)));
    for (const std::vector<int64_t>& sizes : {std::vector<int64_t>{2, 17, 9}, std::vector<int64_t>{1, 30, 1}}) {
      std::vector<Tensor> inputs = randomInputs(graph, sizes, 0);
      inputs[0].elements[77].real = std::numeric_limits<double>::quiet_NaN();
      expectAgreement(banded, graph, inputs, sizes);
      EXPECT_EQ(difference(runCompiled(whole, graph, inputs), runCompiled(banded, graph, inputs), 0), "");
    }
  }
}

TEST_P(CpuLanes, WhatFollowsAPermutedMatmulIsItsEpilogue) {
  ConvNet net({Size::symbol(0), 20, 3, 5});
  const Value product = make(Op::Matmul, {permute(net.image(), {0, 2, 3, 1}), net.parameter({20, 20})});
  const Value scaled = along(net.parameter({20}), 1, 4) * permute(product + net.parameter({20}), {0, 3, 1, 2});
  const Graph& graph = net.returning(net.depthwise(scaled * 0.5 + net.image(), square(3)));
  EXPECT_EQ(anchorsOf(graph), (Names{"matmul", "conv"}));
  for (const bool freezes : {false, true}) expectAgreement(graph, net.build(GetParam(), 2, "", freezes), {{1}, {3}});
}

}  // namespace
}  // namespace sol::ir
