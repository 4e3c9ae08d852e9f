// The kernels that only channels-last training has: the gradients of filters, and the sums of batch norm.
#include <cmath>

#include "conformance/convolutions.h"
#include "ir/core/text.h"
#include "ir/library/layers.h"
#include "tests/unit/devices/cpu_suite.h"

namespace sol::ir {
namespace {

constexpr unsigned kMayTransform = 16;

Value channelsLast(Graph& graph, DType dtype, const Shape& shape) {
  const auto rank = static_cast<int>(shape.size());
  return cast({&graph, graph.addInput({dtype, shape}, withAxisAt(rank, 1, rank - 1))}, widened(dtype));
}

// Its inputs are the image and the output gradient. `longEpilogue` stands for a prologue too.
Graph filterGradient(const Layer& layer, bool inParts) {
  const Graph forward = layer.graph();
  const Shape& in = forward[forward.inputs()[0].node].type.shape;
  const Shape& filters = forward[forward.inputs()[1].node].type.shape;
  Graph graph;
  Value x = layer.planarInput ? cast(addInput(graph, layer.dtype, in), widened(layer.dtype))
                              : channelsLast(graph, layer.dtype, in);
  const Value gradient = channelsLast(graph, layer.dtype, forward[forward.outputs()[0].node].type.shape);
  if (layer.longEpilogue) x = larger(x + 0.5, 0);
  const Window window{layer.window, layer.strides, layer.dilations, layer.padding};
  Value sums =
      make(Op::ConvGradient, {x, gradient}, attributesOf(window, {inParts ? in[0] : 1, layer.groups}), filters);
  if (layer.longEpilogue) sums = sums * 0.5 + 1;
  graph.addOutput(sums.id, withAxisAt(sums.rank(), 1, layer.weightsChannelsLast ? sums.rank() - 1 : 1));
  return graph;
}

// So that both symbols are dimensions of an input.
void expectAtSizes(Graph graph, const Build& build,
                   const std::vector<std::vector<int64_t>>& sizes = {{1, 1}, {3, 11}}) {
  addOutput(addInput(graph, DType::U8, {Size::symbol(0), Size::symbol(1)}));
  expectAgreement(graph, build, sizes);
}

void forDraws(unsigned count, const std::string& architecture, const std::function<void(Draws&, Build)>& test) {
  // Each architecture has seeds of its own.
  const std::vector<std::string> all = hostArchitectures();
  count = setting("SOL_TEST_GRAPHS", count);
  const unsigned first = setting("SOL_TEST_SEED", 0) + count * (std::ranges::find(all, architecture) - all.begin());
  for (unsigned seed = first; seed < first + count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Draws draws(seed);
    Build build{architecture, draws.of({1U, 2U, 5U}), schedules()[draws.of({0, 0, 1, 2})]};
    build.pairs = architecture != "avx512" || hostHasPairs();
    test(draws, build);
  }
}

Build winograd(Build build) {
  build.schedule = (build.schedule.empty() ? schedules()[1] : build.schedule) + " winograd=1";
  build.determinism = kMayTransform;
  return build;
}

TEST_P(Cpu, GradientsOfRandomFilters) {
  forDraws(8, GetParam(), [](Draws& draws, const Build& build) {
    Layer layer = draws.layer(draws.of({1, 2, 2, 2, 3}));
    // Wide enough for several boxes, or with channels enough for several blocks.
    if (draws.of({false, true}) && layer.channels * layer.features < 400) {
      layer.pixels.back() = layer.pixels.back() + (layer.pixels.size() == 1 ? 600 : 70);
    } else if (product(layer.window) == 1 && layer.pixels.size() < 3) {
      (draws.of({false, true}) ? layer.channels : layer.features) = 290;
    }
    expectAtSizes(filterGradient(layer, draws.of({false, true})), build);
  });
}

TEST_P(CpuLanes, GradientsOfRandomDepthwiseFilters) {
  forDraws(10, GetParam(), [](Draws& draws, const Build& build) {
    Layer layer = draws.layer(draws.of({1, 2, 2}));
    layer.channels = layer.features = 1;
    layer.groups = draws.of({2, 16, 21, 210});
    layer.planarInput = false;
    layer.pixels.back() = layer.pixels.back() + (layer.groups < 100 ? draws.of({0, 75}) : 0);
    if (draws.of({false, false, true})) {  // More taps than registers.
      layer.window = Shape(layer.window.size(), layer.window.size() == 1 ? 37 : 7);
      layer.padding = Shape(layer.window.size(), layer.window.size() == 1 ? 36 : 6);
    }
    expectAtSizes(filterGradient(layer, draws.of({false, true})), build);
  });
}

TEST_P(Cpu, FilterGradientsByWinogradMatchTheDefinition) {
  forDraws(2, GetParam(), [](Draws& draws, const Build& build) {
    const int64_t taps = draws.of({3, 3, 5});
    Layer layer{draws.of({32, 37}), draws.of({32, 35}), {draws.of({5, 8}), Size::symbol(1) + 4}, {taps, taps}};
    if (taps == 3) (draws.of({false, true}) ? layer.channels : layer.features) = 70;
    layer.padding = {draws.of({0, 1, 2}), 1};
    layer.weightsChannelsLast = draws.of({false, true});
    layer.longEpilogue = draws.of({false, true});
    expectAtSizes(filterGradient(layer, draws.of({false, true})), winograd(build), {{2, 1}, {1, 31}});
  });
}

// The loss ignores the pixels that see a fill value, so the true gradient has no term with one.
TEST_P(CpuLanes, FilterGradientsByWinogradSpreadNoFillValueAndNoNaN) {
  constexpr int64_t kHeight = 6;
  constexpr int64_t kWidth = 40;
  const Graph graph = filterGradient(
      {.channels = 32, .features = 32, .pixels = {kHeight, kWidth}, .window = {3, 3}, .batch = 1}, false);
  const Build build = winograd({GetParam()});
  ASSERT_NE(sourcesOf(graph, build), sourcesOf(graph, {GetParam(), 2, build.schedule}));
  const client::Executable executable(compileForCpu(graph, build));
  std::vector<Tensor> inputs = randomInputs(graph, {}, 0);
  for (size_t i = 0; i < inputs[0].elements.size(); ++i) {
    if (i % kWidth < 5) inputs[0].elements[i].real = -999999;
    if (i % kWidth < 6) inputs[1].elements[i].real = 0;
  }
  expectAgreement(executable, graph, inputs, {});
  for (const double special : {HUGE_VAL, std::nan("")}) {
    inputs = randomInputs(graph, {}, 1);
    inputs[0].elements.front().real = special;  // In a corner, which only four of the taps reach.
    expectAgreement(executable, graph, inputs, {});
  }
}

TEST_P(CpuLanes, WinogradServesOnlyTheBatchesThatGainByIt) {
  const Graph graph = Layer{.channels = 256, .features = 256, .pixels = {4, 4}, .window = {3, 3}}.graph();
  const Build chosen{GetParam(), 1, "", {}, kMayTransform};
  const auto outputOf = [&](const Build& build, int64_t batch) {
    const std::vector<int64_t> sizes{batch};
    return runCompiled(client::Executable(compileForCpu(graph, build)), graph, randomInputs(graph, sizes, 0));
  };
  EXPECT_EQ(difference(outputOf(chosen, 1), outputOf({GetParam(), 1}, 1), 0), "");
  const Outputs byWinograd = outputOf(chosen, 32);
  const Outputs direct = outputOf({GetParam(), 1}, 32);
  EXPECT_NE(difference(byWinograd, direct, 0), "");
  EXPECT_EQ(difference(byWinograd, direct, toleranceOf(graph)), "");
}

TEST_P(CpuLanes, SumsDownColumns) {
  forDraws(8, GetParam(), [](Draws& draws, const Build& build) {
    const Shape shape{Size::symbol(0), draws.of<Size>({17, 48, 1030, Size::symbol(1) + 20}), draws.of({1, 9}),
                      draws.of<Size>({8, Size::symbol(1), Size::symbol(1) * 4})};
    const Axes axes = draws.of<Axes>({{0, 2, 3}, {2, 3}, {3}});
    Graph graph;
    const Value x = channelsLast(graph, draws.of({DType::F32, DType::F32, DType::F64, DType::BF16}), shape);
    const Value term = make(Op::Tanh, {x});
    const Value centred = x - mean(term, axes);
    // Sums of one pass and of two, and outputs for each element from either.
    for (const Value output :
         {reduce(Op::ReduceSum, term * x, axes), mean(centred * centred, axes) * 2, term, centred}) {
      if (graph.outputs().empty() || draws.of({false, true, true})) graph.addOutput(output.id, {0, 2, 3, 1});
    }
    expectAtSizes(graph, build);
  });
}

// A widened tensor is computed in each kernel that reads it, and a reduction keeps its elements for the next reader.
TEST_P(CpuLanes, ReductionsLeaveViewsTheirOwnElements) {
  for (const int axis : {0, 1}) {
    for (const bool forEachElement : {false, true}) {
      Graph graph;
      const Value x = cast(addInput(graph, DType::BF16, {19, 21}), DType::F32);
      addOutput(reduce(Op::ReduceSum, x, {axis}) + (forEachElement ? flip(x, axis) + x : slice(x, axis, 5, 1)));
      expectAgreement(graph, {GetParam()}, {{}});
    }
  }
}

// Of a channels-last tensor.
Graph variances(const Shape& shape) {
  Graph graph;
  const Moments moments = momentsOf(channelsLast(graph, DType::F32, shape), {0, 2, 3});
  for (const Value output : {moments.mean, moments.scaledVariance}) addOutput(output);
  return graph;
}

DeviceTraits channelsLastDevice() {
  return {.fusionLimit = 48, .channelBlock = 16, .mostOutputs = 8, .rowsOfGroup = 8};
}

TEST(ColumnSums, BatchNormReadsItsInputOnce) {
  const Graph split = splitColumnSums(variances({Size::symbol(0), 24, 28, 28}), channelsLastDevice());
  const Plan plan = lower(split, channelsLastDevice());
  const auto readsWhole = [&](const Step& step) {
    if (!step.isLaunch()) return false;
    const Kernel& kernel = plan.kernels[step.kernel];
    return std::ranges::any_of(axesBetween(0, kernel.size()), [&](NodeId id) {
      return kernel[id].op == Op::ReduceSum && kernel[kernel[id].operands[0]].type.shape.back() == 28;
    });
  };
  EXPECT_EQ(std::ranges::count_if(plan.steps, readsWhole), 1) << toText(split);
}

TEST_P(CpuLanes, MergedVariancesNeitherCancelNorOverflow) {
  const Graph graph = variances({3, 20, 24, 24});
  const Graph split = removeDeadCode(splitColumnSums(graph, channelsLastDevice()));
  ASSERT_NE(toText(split), toText(removeDeadCode(graph)));
  const client::Executable executable(compileForCpu(split, {GetParam()}));
  for (const auto [offset, slope, noise] : {std::array{1e4, 0.1, 1.0}, {0, 0, 1e30}, {7, 0, 0}, {-3, 1e3, 1e-3}}) {
    std::vector<Tensor> inputs = randomInputs(graph, {}, 0);
    for (size_t i = 0; Scalar& element : inputs[0].elements) {
      const auto line = static_cast<double>(i++ / 24 % 24);
      element = Scalar::ofReal(DType::F32, offset + slope * line + noise * element.real);
    }
    expectAgreement(executable, graph, inputs, {});
  }
}

TEST(CpuSchedules, ManyThreadsEachGetWorkInTraining) {
  const auto gradient = [](int64_t channels, int64_t features, int64_t side, int64_t taps, int64_t groups = 1) {
    const Layer layer{channels, features, {side, side}, {taps, taps}, {1, 1}, {1, 1}, {taps / 2, taps / 2}, groups, 16};
    return filterGradient(layer, side > 14);
  };
  Graph sums;
  sums.addOutput(reduce(Op::ReduceSum, channelsLast(sums, DType::F32, {16, 96, 56, 56}), {3}).id, {0, 2, 3, 1});
  for (const Graph& graph :
       {gradient(64, 64, 56, 3), gradient(256, 256, 14, 3), gradient(512, 512, 7, 3), gradient(1024, 256, 14, 1),
        gradient(64, 256, 56, 1), gradient(1, 1, 28, 3, 192), gradient(1, 1, 7, 3, 960), sums}) {
    for (const int64_t threads : {16, 64}) {
      const Build build{hostArchitectures().front(), static_cast<unsigned>(threads), "", {}, kMayTransform};
      const int64_t tasks = tasksOf(graph, build);
      // The percentage of the threads that work, over all the rounds that the tasks take.
      EXPECT_GE(100 * tasks / ((tasks + threads - 1) / threads * threads), 75) << threads << "\n" << toText(graph);
    }
  }
}

}  // namespace
}  // namespace sol::ir
