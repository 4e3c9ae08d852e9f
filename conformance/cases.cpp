// Sizes are odd and variable wherever they can be, so that small graphs take every path of a schedule.
#include <cfloat>
#include <cmath>

#include "conformance/convolutions.h"
#include "conformance/networks.h"
#include "conformance/suite.h"
#include "ir/core/text.h"
#include "ir/library/functions.h"
#include "ir/library/random.h"
#include "sdk/determinism.h"

namespace sol::conformance {
namespace {

using namespace ir;
using Cases = std::vector<Case>;
using In = const Values&;

Size rows() { return Size::symbol(0); }
Size columns() { return Size::symbol(1); }

// So that every symbol is a dimension of an input.
Graph withSymbols(Graph graph) {
  addOutput(addInput(graph, DType::U8, {rows(), columns()}));
  return graph;
}

void addRandom(Cases& cases) {
  for (unsigned seed = 0; seed < 120; ++seed) {
    LoweringOptions options{.layouts = static_cast<Layouts>(seed / 2 % 3)};
    if (seed % 2 == 1) options.frozen = {1, 2, 4};
    cases.push_back(
        {fmt::format("random/{}", seed), [=] { return randomGraph(seed); }, {{1, 1}, {3, 9}, {17, 2}}, options});
  }
}

// Devices may take a subnormal operand for zero.
std::vector<Scalar> normalEdges(DType dtype) {
  std::vector<Scalar> values = edgeValues(dtype);
  std::erase_if(
      values, [&](Scalar x) { return x.real != 0 && std::fabs(x.real) <= (dtype == DType::F64 ? DBL_MIN : FLT_MIN); });
  return values;
}

void addDTypes(Cases& cases) {
  for (const DType dtype : allDTypes()) {
    const std::vector<Scalar> values = normalEdges(dtype);
    const double relative = dtype == DType::F64 ? 1e-15 : 5e-7;
    if (computes(dtype)) {
      cases.push_back({.name = fmt::format("arithmetic/{}", nameOf(dtype)),
                       .graph = [=] { return arithmetic(dtype); },
                       .sizes = {{std::ssize(values) * std::ssize(values)}},
                       .prepare = [=](std::vector<Tensor>& inputs) { inputs = allPairs(values); },
                       .relative = relative});
    }
    const auto edges = [=](std::vector<Tensor>& inputs) {
      for (size_t to = 0; to < inputs.size(); ++to) {
        std::ranges::transform(values, inputs[to].elements.begin(),
                               [&](Scalar x) { return converts(x, dtype, static_cast<DType>(to)) ? x : Scalar(); });
      }
    };
    cases.push_back({.name = fmt::format("casts/{}", nameOf(dtype)),
                     .graph = [=] { return casts(dtype); },
                     .sizes = {{std::ssize(values)}},
                     .prepare = edges,
                     .relative = 1e-17});
    const auto moves = [=] {
      Graph graph;
      const Value x = addInput(graph, dtype, {rows(), 36});
      const Value padded = padAxis(slice(x, 1, 0, 18, 2), 1, 2, 36, number(x, 1.5));
      addOutput(concat({padded, select(addInput(graph, DType::Bool, {36}), flip(x, 1), x)}, 0));
      return graph;
    };
    cases.push_back({fmt::format("moves/{}", nameOf(dtype)), moves, {{1}, {21}}});
  }
}

void addFunctions(Cases& cases) {
  for (const DType dtype : {DType::F32, DType::F64}) {
    std::vector<Scalar> values = normalEdges(dtype);
    for (int i = -400; i < 400; ++i) values.push_back(Scalar::ofReal(dtype, i * std::abs(i) / 1999.0));
    for (const Op op : {Op::Exp, Op::Log, Op::Tanh, Op::Erf, Op::Sin, Op::Cos, Op::Atan, Op::Sigmoid, Op::Log1p}) {
      const auto graph = [=] {
        Graph made;
        addOutput(make(op, {addInput(made, dtype, {rows()})}));
        return made;
      };
      cases.push_back({.name = fmt::format("functions/{}-{}", infoOf(op).name, nameOf(dtype)),
                       .graph = graph,
                       .sizes = {{std::ssize(values)}},
                       .prepare = [=](auto& inputs) { inputs = {vectorTensor(values)}; },
                       .relative = dtype == DType::F64 ? 4e-15 : 2e-6});
    }
  }
}

void addSerial(Cases& cases) {
  for (const DType dtype : {DType::F32, DType::I8, DType::U64, DType::Bool, DType::F64}) {
    cases.push_back(
        {fmt::format("scans/{}", nameOf(dtype)), [=] { return scans(dtype); }, {{1, 1}, {3, 37}, {90, 50}}});
    cases.push_back(
        {fmt::format("scatters/{}", nameOf(dtype)), [=] { return scatters(dtype); }, {{1, 1}, {3, 37}, {40, 16}}});
    const auto ties = [=](std::vector<Tensor>& inputs) {
      const std::vector<Scalar> values = normalEdges(dtype);
      for (size_t i = 0; Scalar& x : inputs[0].elements) x = values[(i++ * 7919 >> 2U) % values.size()];
    };
    cases.push_back({.name = fmt::format("sorts/{}", nameOf(dtype)),
                     .graph = [=] { return sorts(dtype); },
                     .sizes = {{1, 1}, {2, 16}, {33, 7}, {3, 100}},
                     .prepare = ties});
  }
  cases.push_back({"scans/long",
                   [] { return fromText("%0 = input : f32[2, 1111] %1 = scan_sum %0 [1] : f32[2, 1111] output %1"); }});
  const auto look = [] {
    return withGradients(networkOf(DType::F32, {{rows(), 20}}, [](In in) {
      return Values{lookUp(in[0], 0, scattered(*in[0].graph, {rows() + 9}, rows()))};
    }));
  };
  cases.push_back({"scatters/look-up", look, {{1}, {700}}});
  const auto many = [] {
    return fromText(
        "%0 = input : i32[7] %1 = input : i32[#0] %2 = input : i64[#0] %3 = scatter_sum %0 %1 %2 : i32[7] output %3");
  };
  cases.push_back({"scatters/many", many, {{150001}}});
}

void addRows(Cases& cases) {
  for (const Op op : {Op::ReduceSum, Op::ReduceMax, Op::Softmax, Op::Normalize}) {
    for (const int axis : {0, 1}) {
      const auto graph = [=] {
        Graph made;
        for (const Shape& shape : {matrix(), Shape{rows(), 24}}) {
          const Value x = addInput(made, DType::F32, shape);
          addOutput(make(op, op == Op::Normalize ? Values{x + 8, number(x, 0.1)} : Values{x}, {axis}));
        }
        return made;
      };
      cases.push_back(
          {fmt::format("rows/{}-{}", infoOf(op).name, axis), graph, {{1, 1}, {5, 1100}, {700, 3}, {37, 70}}});
    }
  }
  const auto pieces = [] {
    Graph made;
    const Value x = addInput(made, DType::F32, {rows(), 3, 49});
    addOutput(make(Op::Normalize, {x, number(x, 0.1)}, {0, 2}));
    addOutput(reduce(Op::ReduceMax, padAxis(x, 0, 20, rows() + 21, number(x, -1)), {0, 2}));
    return made;
  };
  cases.push_back({"rows/in-pieces", pieces, {{1}, {50}}});
  const auto turned = [] {
    Graph made;
    addOutput(transpose(addInput(made, DType::F32, {2, rows(), columns()}), 1, 2) * 2);
    addOutput(transpose(addInput(made, DType::F32, {32, 48}), 0, 1));
    return made;
  };
  cases.push_back({"rows/transposed", turned, {{1, 1}, {16, 35}, {37, 3}}});
  const auto tenths = [](std::vector<Tensor>& inputs) {
    std::ranges::fill(inputs[0].elements, Scalar::ofReal(DType::F32, 0.1));
  };
  cases.push_back(
      {.name = "rows/long",
       .graph = [] { return fromText("%0 = input : f32[#0, #1] %1 = reduce_sum %0 [1] : f32[#0, 1] output %1"); },
       .sizes = {{3, 70001}, {1, 1000003}},
       .prepare = tenths});
}

Graph linearLayer(DType stored, const Shape& left, const Shape& right, unsigned layouts) {
  const auto order = [&](size_t rank, unsigned bit) {
    Axes axes = axesBetween(0, static_cast<int>(rank));
    if ((layouts & bit) != 0) std::swap(axes[rank - 1], axes[rank - 2]);
    return axes;
  };
  Graph graph;
  const Value x{&graph, graph.addInput({stored, left}, order(left.size(), 1))};
  const Value weights{&graph, graph.addInput({stored, right}, order(right.size(), 2), true)};
  const Value y = make(Op::Matmul, {cast(x, widened(stored)), cast(weights, widened(stored))});
  const Value sum = y + addInput(graph, y.dtype(), {right.back()});
  graph.addOutput((layouts % 3 == 0 ? make(Op::Gelu, {sum}) : sum).id, order(left.size(), 4));
  return graph;
}

void addProducts(Cases& cases) {
  const Size depth = Size::symbol(2);
  for (const DType dtype : {DType::F32, DType::F16, DType::BF16, DType::F64}) {
    for (unsigned layouts = 0; layouts < (dtype == DType::F32 || dtype == DType::F16 ? 8 : 2); ++layouts) {
      const std::string name = fmt::format("products/{}-{}", nameOf(dtype), layouts);
      cases.push_back({name + "-variable",
                       [=] { return linearLayer(dtype, {rows(), depth}, {depth, columns()}, layouts); },
                       {{1, 1, 1}, {3, 21, 137}, {9, 2, 5}, {70, 67, 37}}});
      cases.push_back({name + "-aligned",
                       [=] { return linearLayer(dtype, {rows(), 4, 48}, {48, 80}, layouts); },
                       {{1}, {19}},
                       {.frozen = layouts % 2 == 0 ? std::set{1} : std::set<int>()}});
      cases.push_back(
          {name + "-batched", [=] { return linearLayer(dtype, {2, rows(), 32}, {2, 32, 48}, layouts); }, {{35}, {2}}});
    }
  }
  cases.push_back(
      {"products/large", [] { return linearLayer(DType::F32, {rows(), 1, 132, 9}, {rows(), 1, 9, 128}, 1); }, {{1}}});
  for (const DType dtype : {DType::F32, DType::F16}) {
    const unsigned layouts = dtype == DType::F32 ? 1 : 2;
    cases.push_back({fmt::format("products/{}-deep", nameOf(dtype)),
                     [=] { return linearLayer(dtype, {2, rows(), columns()}, {2, columns(), 8}, layouts); },
                     {{5, 70}, {1, 70001}, {9, 777}, {5, 70001}}});
  }
  cases.push_back({"products/empty",
                   [] { return withSymbols(linearLayer(DType::F32, {rows(), columns() - 1}, {columns() - 1, 8}, 1)); },
                   {{1, 1}, {5, 1}}});
}

void addConvolutions(Cases& cases) {
  const auto add = [&](const std::string& name, const Layer& layer, unsigned seed, unsigned determinism) {
    LoweringOptions options{.layouts = seed % 4 == 3 ? Layouts::RowMajor : Layouts::Chosen};
    if (seed % 3 == 1) options.frozen = {1, 2};
    cases.push_back({fmt::format("{}/{}", name, seed),
                     [=] { return withSymbols(layer.graph()); },
                     {{1, 1}, {2, 11}},
                     options,
                     determinism | (seed % 2 == 0 ? 0 : kConvNoTextureMemory)});
  };
  for (unsigned seed = 0; seed < 32; ++seed) {
    Draws draws(seed);
    add("convolutions", draws.layer(draws.of({1, 2, 2, 2, 2, 3})), seed, 0);
  }
  for (unsigned seed = 0; seed < 12; ++seed) {
    Draws draws(seed + 100);
    Layer layer = draws.layer(2);
    layer.groups = draws.of({3, 16, 21});
    layer.channels = 1;
    layer.features = draws.of({1, 1, 2});
    add("depthwise", layer, seed, 0);
  }
  for (unsigned seed = 0; seed < 4; ++seed) {
    add("winograd",
        {.channels = 32 + seed,
         .features = 36 - seed,
         .pixels = {14, seed < 2 ? 15 : columns() + 13},
         .window = {3, 3},
         .padding = {1, seed % 2 + 1},
         .batch = 1},
        seed, kConvNonDeterministic);
    cases.back().sizes = {{1, 2}};
    if (seed == 0)
      cases.back().prepare = [](auto& inputs) {
        inputs[0].elements[20].real = HUGE_VAL, inputs[0].elements[100].real = NAN;
      };
  }
}

// A device may round the operands, so they are eighths, which no format changes.
void addRounded(Cases& cases) {
  const auto eighths = [](std::vector<Tensor>& inputs) {
    for (Tensor& tensor : inputs) {
      for (Scalar& x : tensor.elements) x.real = std::round(x.real * 8) / 8;
    }
  };
  const auto add = [&](const std::string& name, std::function<Graph()> graph, std::vector<std::vector<int64_t>> sizes,
                       unsigned flags) {
    cases.push_back({"rounded/" + name, std::move(graph), std::move(sizes), {}, flags | kConvNoTextureMemory, eighths});
  };
  for (const auto& [name, flag] : {std::pair("tf32", kGemmTf32), {"bf16", kGemmBFloat}, {"f16", kGemmFloat16}}) {
    for (unsigned layouts = 0; layouts < (flag == kGemmTf32 ? 4 : 1); ++layouts)
      add(
          fmt::format("{}-{}", name, layouts),
          [=] { return linearLayer(DType::F32, {rows(), 4, 52}, {52, 72}, layouts); }, {{1}, {19}}, flag);
  }
  add("large", [] { return linearLayer(DType::F32, {rows(), 1, 132, 20}, {rows(), 1, 20, 128}, 2); }, {{1}}, kGemmTf32);
  for (const DType stored : {DType::F32, DType::F16}) {
    const auto graph = [=] {
      Graph made;
      const Value image{&made, made.addInput({stored, {rows(), 8, 7, 6}}, {0, 2, 3, 1})};
      const Value weights = addInput(made, stored, {24, 8, 3, 3});
      addOutput(convolve(cast(image, DType::F32), cast(weights, DType::F32), {{3, 3}, {1, 1}, {1, 1}, {1, 1}}, 1));
      return made;
    };
    add(fmt::format("convolution-{}", nameOf(stored)), graph, {{1}, {3}}, kConvTf32);
  }
}

// Each convolution's result is the next one's operand, which a device may keep in a texture.
void addChains(Cases& cases) {
  for (unsigned seed = 0; seed < 6; ++seed) {
    const auto graph = [=] {
      const DType stored = seed % 3 == 2 ? DType::F16 : DType::F32;
      const int64_t channels = seed % 2 == 0 ? 8 : 7;
      const Window same{{3, 3}, {1, 1}, {1, 1}, {1, 1}};
      Graph made;
      const auto weights = [&](int64_t features, int64_t each) {
        return addInput(made, DType::F32, {features, each, 3, 3}) * 0.25;
      };
      Value x = cast(addInput(made, stored, {rows(), 3, 9, 6}), DType::F32);
      x = make(Op::Relu, {convolve(x, weights(channels, 3), same, 1)});
      x = convolve(x, weights(channels, 1), same, channels) + x;
      x = pool(seed % 2 == 0 ? Op::PoolMax : Op::PoolSum, x, {{3, 3}, {2, 1}, {1, 1}, {1, 1}});
      addOutput(mean(convolve(x, weights(channels, channels), same, 1) + x, {2, 3}));
      return made;
    };
    cases.push_back({fmt::format("chains/{}", seed), graph, {{1}, {3}}, {.layouts = static_cast<Layouts>(seed / 2)}});
  }
}

void addAttention(Cases& cases) {
  for (const auto [depth, width] : {std::array{17, 6}, {16, 64}, {4, 300}, {8, 16}}) {
    const std::vector<Shape> shapes{
        {2, rows(), depth}, {2, columns(), depth}, {2, columns(), width}, {}, {2, rows(), columns()}};
    const auto graph = [=] {
      Graph made;
      Values in;
      for (const Shape& shape : shapes) in.push_back(addInput(made, DType::F32, shape));
      in.back() = select(less(in.back(), 0.2), -HUGE_VAL, in.back() * 20);
      if (width == 64) in.push_back(addInput(made, DType::F32, shapes.back()));
      const auto kind = width == 16 ? AttentionKind::Causal : AttentionKind::Plain;
      addOutput(make(Op::Attention, in, attributesOf(width == 300 ? AttentionKind::Softmax : kind)));
      return made;
    };
    cases.push_back({fmt::format("attention/{}", width), graph, {{1, 1}, {9, 2}, {1, 150}, {37, 70}}});
  }
}

void addGradients(Cases& cases) {
  const auto add = [&](const std::string& name, const std::vector<Shape>& shapes, const Formula& formula) {
    cases.push_back({"gradients/" + name,
                     [=] { return withSymbols(withGradients(networkOf(DType::F32, shapes, formula))); },
                     {{1, 1}, {2, 11}},
                     {.layouts = Layouts::RowMajor},
                     kConvNoTextureMemory});
  };
  const Size n = rows();
  const Size m = columns();
  const Window plain{{3, 3}, {1, 1}, {1, 1}, {1, 1}};
  const Window strided{{3, 3}, {2, 2}, {1, 1}, {1, 1}};
  using Convolution = std::tuple<Shape, Shape, Window>;
  for (int number = 0; const auto& [image, weights, window] :
                       std::vector<Convolution>{{{n, 9, 5, m}, {19, 9, 3, 3}, plain},
                                                {{n, 2, 8, 12}, {7, 2, 3, 3}, plain},
                                                {{n, 3, m, 21}, {5, 3, 3, 3}, strided},
                                                {{n, 17, m, 7}, {17, 1, 3, 3}, strided},
                                                {{n, 6, m, 5}, {10, 3, 2, 3}, {{}, {1, 2}, {2, 1}, {1, 1}}},
                                                {{n, 16, 4, 4}, {24, 16, 1, 1}, {{}, {1, 1}, {1, 1}, {0, 0}}},
                                                {{n, 5, m}, {33, 5, 5}, {{}, {3}, {2}, {4}}}}) {
    const int64_t groups = (image[1] / weights[1]).constant();
    add(fmt::format("convolution-{}", number++), {image, weights},
        [=, window = window](In in) { return Values{tanh(convolve(in[0], in[1] * 0.25, window, groups))}; });
  }
  for (const Op op : {Op::PoolMax, Op::PoolSum})
    add(std::string(infoOf(op).name), {{n, 5, m, 9}}, [=](In in) { return Values{pool(op, in[0], strided)}; });
  add("attention", {{2, m, 9}, {2, n * 5, 9}, {2, n * 5, 9}, {}, {2, m, n * 5}},
      [](In in) { return Values{make(Op::Attention, in)}; });
  add("causal-attention", {{2, m * 4, 9}, {2, n * 19, 9}, {2, n * 19, 9}, {}, {2, m * 4, n * 19}},
      [](In in) { return Values{make(Op::Attention, in, attributesOf(AttentionKind::Causal))}; });
  add("layer", {{n, m, 12}, {7, 12}, {12}}, [](In in) {
    const Value x = make(Op::Normalize, {in[0], number(in[0], 0.1)}, {2}) * in[2];
    const Value factors = dropoutFactors(extent(*x.graph, 123456789012), x.shape(), number(x, 0.25));
    return Values{make(Op::Softmax, {make(Op::Matmul, {x * factors, transpose(in[1], 0, 1)})}, {2})};
  });
}

}  // namespace

std::vector<Case> allCases() {
  Cases cases;
  for (const auto add :
       {addDTypes, addFunctions, addRows, addSerial, addProducts, addConvolutions, addRounded, addChains, addAttention,
        addGradients, addStructureCases, addTrainingCases, addIntegerCases, addDecodingCases, addRandom})
    add(cases);
  return cases;
}

}  // namespace sol::conformance
