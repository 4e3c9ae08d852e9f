// Every rule against central differences in float64, and the choices at kinks, where those say nothing.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "conformance/networks.h"
#include "conformance/random_graph.h"
#include "ir/core/text.h"
#include "ir/library/arrays.h"
#include "ir/library/control.h"
#include "ir/library/functions.h"
#include "ir/library/integers.h"
#include "ir/passes/activity.h"
#include "ir/passes/passes.h"
#include "tests/unit/failure.h"

namespace sol::ir {
namespace {

using Networks = std::vector<Graph>;
using In = const Values&;

constexpr std::array<int64_t, 1> kSymbols{3};

Graph network(const std::vector<Shape>& shapes, const std::function<Value(In)>& formula) {
  return networkOf(DType::F64, shapes, [&](In in) { return Values{formula(in)}; });
}

Networks elementwiseNetworks() {
  const Shape shape{2, Size::symbol(0), 3};
  Networks all;
  for (const Op op : {Op::Neg, Op::Abs, Op::Floor, Op::Exp, Op::Tanh, Op::Erf, Op::Erfc, Op::Sin, Op::Cos, Op::Atan,
                      Op::Relu, Op::Sigmoid, Op::Silu, Op::Gelu, Op::GeluTanh, Op::Trunc, Op::Round, Op::Expm1}) {
    all.push_back(network({shape}, [&](In in) { return make(op, {in[0] * 3}); }));
  }
  for (const Op op : {Op::Sqrt, Op::Log, Op::Log1p})
    all.push_back(network({shape}, [&](In in) { return make(op, {in[0] + 1.5}); }));
  for (const Op op : {Op::Add, Op::Sub, Op::Mul, Op::Max, Op::Min, Op::Atan2})
    all.push_back(network({shape, {3}}, [&](In in) { return elementwise(op, in); }));
  for (const Op op : {Op::Div, Op::Rem})
    all.push_back(network({shape, shape}, [&](In in) { return binary(op, in[0] * 9, in[1] - 2); }));
  all.push_back(network({shape, shape}, [](In in) { return binary(Op::Pow, in[0] + 1.5, in[1] * 3); }));
  all.push_back(network({shape}, [](In in) { return binary(Op::Pow, in[0], 3); }));
  all.push_back(network({shape, shape, shape}, [](In in) { return elementwise(Op::Clamp, in); }));
  all.push_back(network({shape, shape}, [](In in) { return select(less(in[0], 0), in[0] * 2, in[1]); }));
  all.push_back(network({shape}, [](In in) { return make(Op::Pack, in); }));
  all.push_back(network({shape}, [](In in) { return customGradient(floor(in[0]) + (in[0] - floor(in[0])), in[0]); }));
  for (const auto function : {asin, acos, sinh, cosh, asinh, atanh, logSigmoid})
    all.push_back(network({shape}, [&](In in) { return function(in[0] * 0.9); }));
  all.push_back(network({shape}, [](In in) { return acosh(in[0] + 2.5) * logarithm(in[0] + 2, 10); }));
  for (const auto function : {hypot, logAddExp, copySign, floorRemainder})
    all.push_back(network({shape, shape}, [&](In in) { return function(in[0], in[1]) + in[1]; }));
  return all;
}

Networks arrayNetworks() {
  const Size n = Size::symbol(0);
  Networks all;
  const auto add = [&](const std::function<Value(Value)>& formula) {
    all.push_back(network({{n, 2, 7}}, [&](In in) { return formula(in[0]); }));
  };
  add([&](Value x) { return reshape(permute(x, {1, 2, 0}), {7, n * 2}); });
  add([&](Value x) { return broadcast(withAxis(x, 1), {2, n, 3, 2, 7}); });
  for (const int64_t step : {1, 2, 3, -1, -2, -3})
    add([&](Value x) { return slice(flip(x, 0), 2, step > 0 ? 1 : 5, 2, step); });
  add([&](Value x) { return slice(x, 0, n - 1, ceilDiv(n, 2), -2); });
  add([&](Value x) { return slice(x, 2, 3, 0); });
  add([&](Value x) { return concat({slice(x, 2, 3, 4), exp(slice(x, 2, 0, 3)), x}, 2); });
  add([&](Value x) { return slice(x, 2, 3, 4) * slice(x, 2, 0, 4); });
  add([&](Value x) {
    return lookUp(x, 2, scattered(*x.graph, {2, 5}, 11) - 2) * lookUp(x, 2, ramp(*x.graph, 2, 0, 2));
  });
  for (const int64_t count : {1, 4})
    add([&](Value x) { return gather(x, coordinatesAlong(scattered(*x.graph, {n, 2, count}, 11) - 3, 2)); });
  for (const Axes& axes : {Axes{0}, Axes{2}, Axes{0, 1, 2}}) {
    for (const Op op : {Op::ReduceSum, Op::ReduceMax, Op::ReduceMin, Op::ReduceProduct})
      add([&](Value x) { return reduce(op, x * 2, axes); });
    add([&](Value x) { return make(Op::ScanSum, {x}, {axes.back()}); });
  }
  add([&](Value x) { return update(x, exp(slice(x, 2, 0, 3)), {0, 0, 2}); });
  add([&](Value x) {
    for (int64_t i = 1; i < 7; ++i) x = update(x, slice(x, 2, i - 1, 1) * slice(x, 2, i, 1), {0, 0, i});
    return x;
  });
  for (const Shape& before : {Shape{1, 2}, Shape{0, -2}, Shape{-1, 4}})
    all.push_back(network({{n, 5}, {}}, [&](In in) { return make(Op::Pad, in, before, {n + 1, 7}); }));
  for (const Op op : {Op::ScatterSet, Op::ScatterSum, Op::ScatterMax, Op::ScatterMin}) {
    all.push_back(network({{n, 5}, {n, 4}}, [&](In in) {
      Graph& graph = *in[0].graph;
      const Value index = op == Op::ScatterSet ? 4 - iota(graph, {n, 4}, 1) : scattered(graph, {n, 4}, 7) - 1;
      return scatter(op, in[0], in[1], coordinatesAlong(index, 1));
    }));
  }
  return all;
}

// Strides whose product is past 8 take the second way of transposedConvolution().
Networks windowNetworks() {
  const Size n = Size::symbol(0);
  const std::vector<std::pair<Shape, Window>> geometries{
      {{7}, {{3}, {1}, {1}, {1}}},
      {{9}, {{3}, {2}, {2}, {1}}},
      {{8}, {{2}, {3}, {1}, {0}}},
      {{n + 9}, {{4}, {4}, {2}, {3}}},
      {{11}, {{3}, {2}, {3}, {2}}},
      {{n * 7}, {{3}, {9}, {2}, {1}}},
      {{5, 4}, {{1, 1}, {2, 2}, {1, 1}, {0, 0}}},
      {{n + 2, 6}, {{3, 2}, {2, 1}, {1, 2}, {1, 0}}},
      {{7, 5}, {{4, 2}, {3, 3}, {1, 2}, {2, 1}}},
      {{3, 4, 3}, {{2, 3, 1}, {2, 2, 2}, {1, 1, 1}, {1, 1, 0}}},
      {{4, 3, 3}, {{2, 2, 2}, {3, 2, 2}, {2, 1, 1}, {1, 0, 1}}},
  };
  Networks all;
  for (const auto& [sizes, window] : geometries) {
    const auto shape = [](Shape first, const Shape& rest) {
      first.insert(first.end(), rest.begin(), rest.end());
      return first;
    };
    for (const auto [channels, filters, groups] : {std::array{1, 2, 1}, {2, 1, 1}, {4, 2, 2}, {2, 4, 2}}) {
      all.push_back(
          network({shape({groups == 1 ? 2 : 1, channels}, sizes), shape({filters, channels / groups}, window.extents)},
                  [&](In in) { return convolve(in[0], in[1], window, groups); }));
    }
    for (const Op op : {Op::PoolSum, Op::PoolMax}) {
      for (const Shape& leading : {Shape{n, 1}, Shape{1, n}})
        all.push_back(network({shape(leading, sizes)}, [&](In in) { return pool(op, in[0], window); }));
    }
  }
  return all;
}

Networks layerNetworks() {
  const Size n = Size::symbol(0);
  Networks all;
  for (const Shape& right : {Shape{4, 5}, Shape{2, 4, 5}})
    all.push_back(network({{2, n, 4}, right}, [](In in) { return make(Op::Matmul, in); }));
  all.push_back(network({{2, n, 4}, {5, 4}}, [](In in) { return make(Op::Matmul, {in[0], transpose(in[1], 0, 1)}); }));
  for (const int axis : {0, 2})
    all.push_back(network({{2, n, 4}}, [&](In in) { return make(Op::Softmax, in, {axis}); }));
  for (const Shape& axes : {Shape{2}, Shape{0, 2}, Shape{1, 2}}) {
    for (const Shape& weights : {Shape{}, Shape{n, 1}, Shape{4}}) {
      all.push_back(network({{2, n, 4}, {}, weights},
                            [&](In in) { return make(Op::Normalize, {in[0], exp(in[1])}, axes) * in[2]; }));
    }
  }
  for (const auto& [keys, width] : {std::pair<Size, Size>{n, 4}, {2, 4}, {5, 4}, {5, 3}}) {
    std::vector<Shape> shapes{{2, n, 4}, {2, keys, 4}, {2, keys, width}, {}, {2, n, keys}};
    all.push_back(network(shapes, [](In in) { return make(Op::Attention, in); }));
    all.push_back(network(shapes, [](Values in) {  // The first query sees no key.
      in[4] =
          select(less(iota(*in[4].graph, in[4].shape(), 2), iota(*in[4].graph, in[4].shape(), 1)), in[4], -HUGE_VAL);
      return make(Op::Attention, in);
    }));
    shapes.push_back(shapes.back());
    all.push_back(network(shapes, [](In in) { return make(Op::Attention, in); }));
  }
  for (size_t i = 0, count = all.size(); i < count; ++i) {
    if (all[i].inputs().size() > AttentionView::kBias)
      all.push_back(saveAttentionStatistics(all[i], {{Op::AttentionForward}}));
  }
  return all;
}

Networks controlNetworks() {
  const Size n = Size::symbol(0);
  const std::vector<Shape> shapes{{2, 3}, {n, 2, 3}, {3, 3}};
  Networks all;
  for (const bool reverses : {false, true}) {
    for (const int result : {0, 1, 2}) {
      all.push_back(network(shapes, [&](In in) {
        return scan({in[0], exp(in[0])}, {in[1]}, reverses, [&](Region& body, In states, In rows) {
          const Value next = tanh(make(Op::Matmul, {states[0] + rows[0], body.capture(in[2])}));
          return Values{next * states[1], states[0], next};
        })[result];
      }));
    }
  }
  for (const int taken : {0, 1}) {
    all.push_back(network(shapes, [&](In in) {
      Region then;
      Region otherwise;
      const Value product = make(Op::Matmul, {then.capture(in[0]), then.capture(in[2])});
      const Value sum = exp(otherwise.capture(in[0])) + take(otherwise.capture(in[1]), 0, 1);
      return addIf(equal(extent(*in[0].graph, n % 2), taken), then, {product}, otherwise, {sum}).front();
    }));
  }
  return all;
}

// Unlike those of randomInputs(), no two are equal, and none lies at a kink.
std::vector<Tensor> smoothInputs(const Graph& graph) {
  std::mt19937 random(graph.size());
  std::vector<Tensor> inputs = randomInputs(graph, kSymbols, 0);
  for (Tensor& tensor : inputs) {
    for (Scalar& element : tensor.elements) element.real = std::ldexp(static_cast<double>(random()), -31) - 1;
  }
  return inputs;
}

// The interpreter's gradient of each input, which has no elements if there is none. As a framework would, this adds
// the gradient of an output that the network goes on to use to that output's seed.
std::vector<Tensor> gradientsOf(const Derivative& derivative, std::vector<Tensor> inputs) {
  const size_t count = derivative.forward.inputs().size();
  const size_t results = derivative.forward.outputs().size();
  for (const OutputGradient& seed : derivative.outputGradients) {
    if (seed.presence >= 0) inputs[seed.presence].elements = {{1}};
  }
  std::vector<Tensor> gradients(count + results);
  for (const OutputGradient& seed : derivative.outputGradients) {
    for (size_t i = 0; const Scalar& element : gradients[count + seed.output].elements)
      inputs[seed.buffer].elements[i++].real += element.real;
    const std::vector<Tensor> outputs = interpret(derivative.graph, inputs, kSymbols).value_or(std::vector<Tensor>());
    for (size_t i = 0; i < derivative.gradients.size(); ++i)
      gradients[derivative.gradients[i].of] = outputs[results + i];
  }
  gradients.resize(count);
  return gradients;
}

void expectCentralDifferences(const Graph& graph) {
  constexpr double kStep = 1e-6;
  const Derivative derivative = differentiate(graph);
  const std::vector<Tensor> given = smoothInputs(derivative.graph);
  const std::vector<Tensor> gradients = gradientsOf(derivative, given);
  std::vector inputs(given.begin(), given.begin() + std::ssize(gradients));
  const auto lossAt = [&](Scalar& element, double shift) {
    const double before = std::exchange(element.real, element.real + shift);
    const std::vector<Tensor> results = interpret(graph, inputs, kSymbols).value();
    element.real = before;
    double loss = 0;
    for (const OutputGradient& seed : derivative.outputGradients) {
      for (size_t i = 0; const Scalar& weight : given[seed.buffer].elements)
        loss += results[seed.output].elements[i++].real * weight.real;
    }
    return loss;
  };
  for (size_t input = 0; input < inputs.size(); ++input) {
    ASSERT_EQ(gradients[input].shape, inputs[input].shape) << toText(graph);
    for (size_t i = 0; Scalar& element : inputs[input].elements) {
      const double slope = (lossAt(element, kStep) - lossAt(element, -kStep)) / (2 * kStep);
      ASSERT_NEAR(gradients[input].elements.at(i).real, slope, 1e-7 * (1 + std::fabs(slope)))
          << fmt::format("input {} element {}\n", input, i) << toText(graph);
      ++i;
    }
  }
}

TEST(GradientRules, OfElementwiseOperators) { std::ranges::for_each(elementwiseNetworks(), expectCentralDifferences); }
TEST(GradientRules, OfArrays) { std::ranges::for_each(arrayNetworks(), expectCentralDifferences); }
TEST(GradientRules, OfWindows) { std::ranges::for_each(windowNetworks(), expectCentralDifferences); }
TEST(GradientRules, OfLayers) { std::ranges::for_each(layerNetworks(), expectCentralDifferences); }
TEST(GradientRules, OfLoopsAndBranches) { std::ranges::for_each(controlNetworks(), expectCentralDifferences); }

TEST(GradientRules, OfOutputsThatAreRepeatedOrUsedAgain) {
  expectCentralDifferences(networkOf(DType::F64, {{2, 3}, {3, 3}}, [](In in) {
    const Value first = tanh(make(Op::Matmul, in));
    const Value second = make(Op::Matmul, {first, in[1]}) + in[0];
    return Values{second * first, first, in[0], second, first, transpose(second, 0, 1)};
  }));
}

// The gradients of the sum of the formula's result, one input after another.
std::vector<double> slopesAt(const std::vector<std::vector<double>>& points, const std::function<Value(In)>& formula) {
  std::vector<Shape> shapes;
  shapes.reserve(points.size());
  for (const auto& point : points) shapes.push_back({std::ssize(point)});
  const Derivative derivative = differentiate(network(shapes, formula));
  std::vector<Tensor> inputs = smoothInputs(derivative.graph);
  for (size_t input = 0; input < inputs.size(); ++input) {
    for (size_t i = 0; Scalar& element : inputs[input].elements)
      element.real = input < points.size() ? points[input][i++] : 1;
  }
  std::vector<double> slopes;
  for (const Tensor& gradient : gradientsOf(derivative, inputs)) {
    for (const Scalar& element : gradient.elements) slopes.push_back(element.real);
  }
  return slopes;
}

using Slopes = std::vector<double>;

TEST(GradientRules, AtKinks) {
  const auto of = [](Op op) { return [op](In in) { return elementwise(op, in); }; };
  EXPECT_EQ(slopesAt({{-1, 0, 1}}, of(Op::Relu)), (Slopes{0, 0, 1}));
  EXPECT_EQ(slopesAt({{-1, 0, 1}}, of(Op::Abs)), (Slopes{-1, 0, 1}));
  EXPECT_EQ(slopesAt({{1, 2}, {1}, {2}}, of(Op::Clamp)), (Slopes{1, 1, 0, 0}));
  EXPECT_EQ(slopesAt({{1}, {1}}, of(Op::Max)), (Slopes{0.5, 0.5}));
  EXPECT_EQ(slopesAt({{1}, {1}}, of(Op::Min)), (Slopes{0.5, 0.5}));
  EXPECT_EQ(slopesAt({{0, 0}, {0, 2}}, of(Op::Pow)), (Slopes{0, 0, 0, 0}));
  EXPECT_EQ(slopesAt({{0}, {0}}, of(Op::Atan2)), (Slopes{0, 0}));
}

TEST(GradientRules, AtTiesAndZeros) {
  const auto of = [](Op op) { return [op](In in) { return reduce(op, in[0], {0}); }; };
  EXPECT_EQ(slopesAt({{3, 1, 3}}, of(Op::ReduceMax)), (Slopes{0.5, 0, 0.5}));
  EXPECT_EQ(slopesAt({{3, 0, 2}}, of(Op::ReduceProduct)), (Slopes{0, 6, 0}));
  EXPECT_EQ(slopesAt({{0, 0, 2}}, of(Op::ReduceProduct)), (Slopes{0, 0, 0}));
  const auto pooled = [](In in) { return pool(Op::PoolMax, reshape(in[0], {1, 1, 4}), {{3}, {1}, {1}, {0}}); };
  EXPECT_EQ(slopesAt({{1, 3, 3, 3}}, pooled), (Slopes{0, 2, 0, 0}));
  const auto scatteredOnOne = [](In in) { return scatter(Op::ScatterMax, in[0], in[1], {ramp(*in[0].graph, 4)}); };
  EXPECT_EQ(slopesAt({{2}, {2, 2, 1, 2}}, scatteredOnOne), (Slopes{0.25, 0.25, 0.25, 0, 0.25}));
}

// Central differences would see the roundings, and the value rather than its stand-in.
TEST(GradientRules, OfCastsAndSurrogates) {
  for (const DType dtype : {DType::F32, DType::F16, DType::BF16}) {
    EXPECT_EQ(slopesAt({{0.1}}, [&](In in) { return cast(cast(in[0] * 3, dtype), DType::F64); }), (Slopes{3}));
  }
  EXPECT_EQ(slopesAt({{5}}, [](In in) { return in[0] * cast(cast(in[0], DType::I32), DType::F64); }), (Slopes{5}));
  EXPECT_EQ(slopesAt({{5}}, [](In in) { return in[0] * bitcast(bitcast(in[0], DType::I64), DType::F64); }),
            (Slopes{5}));
  EXPECT_EQ(slopesAt({{5}}, [](In in) { return in[0] * detached(in[0]); }), (Slopes{5}));
  EXPECT_EQ(slopesAt({{5}}, [](In in) { return customGradient(exp(in[0]), in[0] * 2); }), (Slopes{2}));
}

// These take only float32.
TEST(GradientRules, OfQuantizedArithmetic) {
  const auto narrow = [](Value x) { return cast(x, DType::F32); };
  const auto fused = [&](In in) { return cast(multiplyAdd(narrow(in[0]), narrow(in[1]), narrow(in[2])), DType::F64); };
  EXPECT_EQ(slopesAt({{2}, {3}, {4}}, fused), (Slopes{3, 2, 1}));
  const auto scaled = [&](In in) {
    const Value codes = cast(in[0], DType::U8);
    return cast(dequantize(codes, narrow(in[0]), number(codes, 9)), DType::F64);
  };
  EXPECT_EQ(slopesAt({{5}}, scaled), (Slopes{-4}));
}

TEST(GradientRules, EveryOneHasACase) {
  // These yield no float, or are gone by then. Casts and MultiplyAdd have the tests above.
  std::set<Op> seen{Op::Equal, Op::Less, Op::LessEqual, Op::PoolPlace, Op::Cast, Op::Bitcast};
  seen.insert({Op::Quantize, Op::Calibrated, Op::MultiplyAdd});
  // Passes make these after the gradients.
  seen.insert({Op::PowOfMagnitude, Op::ReduceSquares, Op::Hadamard, Op::PartialAttention});
  // These have no meaning but PyTorch's, as in test_libraries.py.
  seen.insert({Op::LibraryMatmul, Op::LibraryConv, Op::LibraryAttention, Op::LibraryConvGradient,
               Op::LibraryAttentionGradient});
  for (const auto networks : {elementwiseNetworks, arrayNetworks, windowNetworks, layerNetworks, controlNetworks}) {
    for (const Graph& graph : networks()) {
      Activity activity(graph);
      for (NodeId id = 0; id < graph.size(); ++id) {
        if (activity.of(id)) seen.insert(graph[id].op);
      }
    }
  }
  for (const OpInfo& info : operators()) {
    const bool takesFloats = info.operands != 0 && info.domain != Domain::Integer && info.domain != Domain::Bits;
    EXPECT_TRUE(!takesFloats || lacksGradient(info.op) || seen.contains(info.op)) << info.name;
  }
}

TEST(GradientRules, AMissingOneIsNamed) {
  const Graph graph = network({{3}}, [](In in) { return make(Op::ScanProduct, in, {0}); });
  EXPECT_EQ(failureOf([&] { differentiate(graph); }), "scan_product: SOL lacks its gradient");
}

}  // namespace
}  // namespace sol::ir
