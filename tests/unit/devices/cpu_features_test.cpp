// The kernels whose lanes run over features, with live weights and with frozen ones.
#include <cmath>

#include "conformance/convolutions.h"
#include "ir/core/text.h"
#include "ir/library/arrays.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/wire.h"
#include "tests/unit/devices/cpu_suite.h"

namespace sol::ir {
namespace {

using Reach = wire::SchedulesRequest::Reach;

constexpr unsigned kMayTransform = 16;

Build drawBuild(Draws& draws, const std::string& architecture) {
  Build build{architecture, draws.of({1U, 2U, 5U}), schedules()[draws.of({0, 0, 1, 2})]};
  if (draws.of({false, true})) build.options.frozen = {1, 2};
  build.pairs = draws.of({false, true, true}) && (architecture != "avx512" || hostHasPairs());
  return build;
}

// So that #1 is the dimension of an input, and the layouts are these kernels' whatever the features' number.
void expectAgreement(const Layer& layer, Build build) {
  Graph graph = layer.graph();
  addOutput(addInput(graph, DType::U8, {Size::symbol(1)}));
  if (!suitsChannelsLast(graph, 16)) build.options.layouts = Layouts::Other;
  expectAgreement(graph, build, {{1, 1}, {2, 11}});
}

template <class Test>
void forSeeds(unsigned count, const Test& test) {
  const unsigned first = setting("SOL_TEST_SEED", 0);
  for (unsigned seed = first; seed < first + setting("SOL_TEST_GRAPHS", count) && !testing::Test::HasFailure();
       ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    test(Draws(seed));
  }
}

TEST_P(Cpu, RandomConvolutionsWithChannelsLast) {
  forSeeds(40, [](Draws draws) {
    const Layer layer = draws.layer(draws.of({1, 2, 2, 2, 3}));
    expectAgreement(layer, drawBuild(draws, GetParam()));
  });
}

TEST_P(CpuLanes, RandomDepthwiseConvolutions) {
  forSeeds(30, [](Draws draws) {
    Layer layer = draws.layer(draws.of({1, 2, 2}));
    layer.channels = layer.features = 1;
    layer.groups = draws.of({2, 16, 21, 48});
    layer.pixels.back() = layer.pixels.back() + draws.of({0, 23});
    expectAgreement(layer, drawBuild(draws, GetParam()));
  });
}

// They are copied in strips: once if the sum takes one pass, and otherwise for each portion of the weights.
TEST_P(Cpu, ProductsWithTransposedInputs) {
  for (unsigned i = 0; i < schedules().size(); ++i) {
    for (const char* order : {"[0, 1]", "[1, 0]"}) {
      const Graph graph =
          fromText(fmt::format("%0 = input : {0}[#0, #1] order [1, 0] %1 = parameter : {0}[#1, #2] order {1} "
                               "%2 = matmul %0 %1 : {0}[#0, #2] output %2",
                               i == 1 ? "f64" : "f32", order));
      expectAgreement(graph, {GetParam(), 1 + i, schedules()[i]},
                      {{4, 1, 1}, {19, 3, 531}, {67, 37, 97}, {9, 400, 70}});
    }
  }
}

TEST(CpuSchedules, NarrowTransposedWeightsDoNotScatterTheOutput) {
  const Graph graph = fromText(
      "%0 = input : f32[512, 96] order [1, 0] %1 = parameter : f32[96, 16] %2 = matmul %0 %1 : f32[512, 16] "
      "output %2 order [1, 0]");
  EXPECT_EQ(sourcesOf(graph, {"avx512"}).back().find("scatter"), std::string::npos);
}

Build winograd(Build build, const std::string& schedule = "rows=4 vectors=2 depth=64 block=16 share=2") {
  build.schedule = schedule + " winograd=1";
  build.determinism = kMayTransform;
  return build;
}

TEST_P(Cpu, WinogradMatchesTheDefinition) {
  forSeeds(6, [](Draws draws) {
    const int64_t taps = draws.of({3, 3, 5});
    Layer layer{draws.of({32, 37}), draws.of({16, 21}), {draws.of({5, 8}), Size::symbol(1) + 4}, {taps, taps}};
    layer.padding = {draws.of({0, 1, 2}), 1};
    layer.weightsChannelsLast = draws.of({false, true});
    const Build build = winograd(
        drawBuild(draws, GetParam()),
        draws.of({"rows=4 vectors=2 depth=64 block=16 share=2", "rows=3 vectors=1 depth=2000 block=999 share=99"}));
    expectAgreement(layer, build);
  });
}

TEST_P(Cpu, WinogradAlongOneDimensionMatchesTheDefinition) {
  forSeeds(10, [](Draws draws) {
    const int64_t taps = draws.of({3, 4, 5, 7, 11});
    const int64_t dilation = draws.of({1, 1, 3});
    const Size length = draws.of({Size(taps * dilation + 19), Size::symbol(1) * 5 + taps * dilation});
    Layer layer{draws.of({32, 37}), draws.of({16, 21}), {length}, {taps}, {1}, {dilation}, {draws.of({0, 2, 9})}};
    if (draws.of({false, false, true})) {  // Down the columns of an image.
      layer.pixels.emplace_back(2);
      for (Shape* each : {&layer.window, &layer.strides, &layer.dilations}) each->emplace_back(1);
      layer.padding.emplace_back(0);
    }
    if (length.isConstant()) layer.batch = 1;
    const Build build = winograd(
        drawBuild(draws, GetParam()),
        draws.of({"rows=4 vectors=2 depth=64 block=16 share=2", "rows=3 vectors=1 depth=2000 block=999 share=99"}));
    expectAgreement(layer, build);
  });
}

TEST_P(Cpu, ConvolutionsWithFewFilters) {
  forSeeds(8, [](Draws draws) {
    const int64_t taps = draws.of({1, 3});
    Layer layer{draws.of({24, 32, 37}), draws.of({1, 2, 3}), {3, Size::symbol(1) * 4 + 3}, {taps, taps}};
    layer.strides = {1, draws.of({1, 1, 2})};
    layer.padding = {draws.of({0, 1}), draws.of({0, 2})};
    layer.dtype = draws.of({DType::F32, DType::F32, DType::F64});
    expectAgreement(layer, drawBuild(draws, GetParam()));
  });
}

TEST_P(CpuLanes, WinogradSpreadsNoInfinityAndNoNaN) {
  const Graph graph = Layer{.channels = 32, .features = 16, .pixels = {9, 9}, .window = {3, 3}, .batch = 1}.graph();
  const client::Executable executable(compileForCpu(graph, winograd({GetParam()})));
  for (const double special : {HUGE_VAL, std::nan("")}) {
    for (const size_t position : {0, 40, 1377}) {
      std::vector<Tensor> inputs = randomInputs(graph, {}, 0);
      inputs[0].elements[position].real = special;
      ir::expectAgreement(executable, graph, inputs, {});
    }
  }
}

TEST(CpuSchedules, WinogradNeedsTheDeterminismFlag) {
  const Graph graph = Layer{.channels = 64, .features = 64, .pixels = {28, 28}, .window = {3, 3}}.graph();
  const Build direct{"avx2", 2, "rows=4 vectors=2 depth=64 block=16 share=2"};
  Build refused = winograd(direct);
  EXPECT_NE(sourcesOf(graph, refused), sourcesOf(graph, direct));
  refused.determinism = 0;
  EXPECT_EQ(sourcesOf(graph, refused), sourcesOf(graph, direct));
}

TEST(CpuSchedules, EveryKnobChangesTheCode) {
  const Layer conv{.channels = 256, .features = 256, .pixels = {56, 56}, .window = {3, 3}, .batch = 1};
  Layer depthwise = conv;
  std::swap(depthwise.groups, depthwise.channels);
  depthwise.features = 1;
  const std::string matmul =
      "%0 = input : f32[4096, 2048] %1 = parameter : f32[2048, 512] order [1, 0] %2 = matmul %0 %1 : f32[4096, 512] "
      "output %2";
  const Graph attention = fromText(
      "%0 = input : f32[2, 256, 64] %1 = constant 0.1 : f32[] %2 = constant 0 : f32[2, 256, 256] "
      "%3 = attention %0 %0 %0 %1 %2 : f32[2, 256, 64] output %3");
  const std::vector<std::string> all{"rows", "vectors", "depth", "block", "share"};
  const std::vector<std::string> tile{"rows", "vectors"};
  const std::vector<std::tuple<Graph, int, std::vector<std::string>>> cases{
      {conv.graph(), 0, {"rows", "vectors", "depth", "block", "share", "winograd"}},
      {conv.graph(), 1, all},
      {fromText(matmul), 0, all},
      {fromText(matmul + " order [1, 0]"), 0, all},
      {depthwise.graph(), 0, tile},
      {attention, 0, tile}};
  for (const auto& [graph, transforms, knobs] : cases) {
    const std::map<std::string, int> usual{{"rows", 4},    {"vectors", 2}, {"depth", 512},
                                           {"block", 512}, {"share", 1},   {"winograd", transforms}};
    const auto source = [&, &graph = graph](const std::map<std::string, int>& values) {
      std::string schedule;
      for (const auto& [name, value] : values) schedule += fmt::format("{}={} ", name, value);
      return sourcesOf(graph, {"avx2", 2, schedule, {}, kMayTransform});
    };
    const std::vector<std::string> before = source(usual);
    for (const std::string& knob : knobs) {
      std::map<std::string, int> changed = usual;
      changed[knob] = knob == "share" ? 1 << 20 : knob == "winograd" ? 1 : changed[knob] / 2;
      EXPECT_NE(source(changed), before) << knob << "\n" << toText(graph);
    }
  }
}

TEST(CpuSchedules, EachReachTakesInMoreAndNoRivalRepeatsAnothersCode) {
  const Graph graph = Layer{.channels = 256, .features = 128, .pixels = {28, 28}, .window = {3, 3}, .batch = 1}.graph();
  Build build{"avx2", 2, "", {}, kMayTransform};
  const auto likely = candidatesOf(graph, build, Reach::LIKELY);
  const auto neighbours = candidatesOf(graph, build, Reach::NEIGHBOURS);
  EXPECT_LT(likely.size(), neighbours.size());
  EXPECT_LT(5 * neighbours.size(), candidatesOf(graph, build, Reach::ALL).size());
  std::set sources{sourcesOf(graph, build)};
  for (const std::string& candidate : likely) {
    build.schedule = candidate;
    EXPECT_TRUE(sources.insert(sourcesOf(graph, build)).second) << candidate;
  }
}

TEST(CpuSchedules, SixtyFourThreadsEachGetWork) {
  const auto layer = [](int64_t channels, int64_t features, int64_t side, int64_t taps, int64_t groups = 1) {
    return Layer{.channels = channels,
                 .features = features,
                 .pixels = {side, side},
                 .window = {taps, taps},
                 .padding = {taps / 2, taps / 2},
                 .groups = groups,
                 .batch = 1}
        .graph();
  };
  const auto linear = [](int tokens, int inputs, int outputs) {
    return fromText(
        fmt::format("%0 = input : f32[{0}, {1}] %1 = parameter : f32[{1}, {2}] order [1, 0] "
                    "%2 = matmul %0 %1 : f32[{0}, {2}] output %2",
                    tokens, inputs, outputs));
  };
  for (const Graph& graph :
       {layer(64, 64, 56, 3), layer(256, 256, 14, 3), layer(512, 512, 7, 3), layer(1024, 256, 14, 1),
        layer(512, 2048, 7, 1), layer(1, 1, 28, 7, 192), linear(128, 768, 768), linear(128, 3072, 768),
        linear(1, 768, 3072), linear(1024, 1024, 1024)}) {
    const int64_t tasks = tasksOf(graph, {hostArchitectures().front(), 64, "", {}, kMayTransform});
    // The percentage of the threads that work, over all the rounds that the tasks take.
    EXPECT_GE(100 * tasks / ((tasks + 63) / 64 * 64), 75) << toText(graph);
  }
}

TEST(CpuTargets, PairsOfBFloatUseTheirInstruction) {
  const Graph graph =
      Layer{.channels = 16, .features = 16, .pixels = {5, 5}, .window = {3, 3}, .dtype = DType::BF16}.graph();
  for (const char* architecture : {"avx512", "neon"}) {
    const Build build{.architecture = architecture, .pairs = true};
    EXPECT_NE(sourcesOf(graph, build).back().find("= dot "), std::string::npos);
    EXPECT_TRUE(viewOf(Decoded<wire::Executable>(compileForCpu(graph, build))->getCode()).starts_with("\177ELF"));
    EXPECT_EQ(sourcesOf(graph, {architecture}).back().find("= dot "), std::string::npos);
  }
}

TEST_P(Cpu, AttentionWithTokensOutermost) {
  for (const auto& [width, dtype] : {std::pair(32, DType::F32), std::pair(80, DType::BF16), std::pair(5, DType::F32)}) {
    Graph graph;
    const auto heads = [&, width = width, dtype = dtype](int symbol) {
      return transpose(cast(addInput(graph, dtype, {1, Size::symbol(symbol), 2, width}), DType::F32), 1, 2);
    };
    const Value query = heads(0);
    const Value bias = addInput(graph, DType::F32, {1, 2, Size::symbol(0), Size::symbol(1)});
    graph.addOutput(make(Op::Attention, {query, heads(1), heads(1), number(query, 0.3), bias}).id, {0, 2, 1, 3});
    ir::expectAgreement(graph, {GetParam()}, {{1, 9}, {7, 1}, {69, 13}});
  }
}

// With the tokens outermost, it stores along the features. Wide heads of bfloat16 are multiplied in pairs.
TEST_P(CpuLanes, AttentionAndItsGradientInEachLayout) {
  for (int i = 0; i < 6; ++i) {
    Graph graph;
    const int64_t width = std::array{32, 96, 21}[i % 3];
    const auto heads = [&](const Size& tokens) {
      const DType dtype = i == 0 ? DType::F32 : DType::BF16;
      return transpose(cast(addInput(graph, dtype, {1, tokens, 2, width}), DType::F32), 1, 2);
    };
    const Size queries = Size::symbol(0);
    const Size keys = i % 2 == 0 ? queries : Size::symbol(1);
    const Value query = heads(queries);
    const Value bias = addInput(graph, DType::F32, {1, 2, queries, keys});
    std::vector operands{
        query, heads(keys), heads(keys), number(query, 0.1), bias, broadcast(number(bias, 1), bias.shape())};
    const Shape kind = attributesOf(i % 2 == 0 ? AttentionKind::Causal : AttentionKind::Softmax);
    const std::vector<Value> forward = resultsOf(make(Op::AttentionForward, operands, kind));
    operands.insert(operands.end(),
                    {heads(queries), forward[1], forward[2], addInput(graph, DType::F32, {1, 2, queries, 1})});
    const Axes order = i < 4 ? Axes{0, 2, 1, 3} : Axes{0, 1, 3, 2};
    graph.addOutput(forward[0].id, order);
    for (const Value gradient : resultsOf(make(Op::AttentionBackward, operands, kind)))
      graph.addOutput(gradient.id, order);
    addInput(graph, DType::U8, {Size::symbol(1)});
    const Build build{.architecture = GetParam(), .pairs = GetParam() != "avx512" || hostHasPairs()};
    ir::expectAgreement(graph, build, {{1, 9}, {7, 1}, {69, 13}});
    if (width != 96 || GetParam() != "avx512") continue;
    for (const std::string& source : sourcesOf(graph, {.architecture = "avx512", .pairs = true}))
      EXPECT_EQ(source.find("= dot ") != std::string::npos, source.find("attention") != std::string::npos);
  }
}

TEST_P(CpuLanes, ConcatenationsAlongTheLanes) {
  Graph graph;
  std::vector<Value> parts;
  for (const int64_t width : {32, 7, 0, 41}) parts.push_back(addInput(graph, DType::F32, {Size::symbol(0), 3, width}));
  addOutput(concat(parts, 2) + addInput(graph, DType::F32, {80}));
  ir::expectAgreement(graph, {GetParam(), 3}, {{1}, {400}});
}

}  // namespace
}  // namespace sol::ir
