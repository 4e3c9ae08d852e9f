// Generated functions against the C library's, in extended precision. The bounds are those of ir/loop/series.h.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <random>

#include "tests/unit/devices/cpu_suite.h"

namespace sol::ir {
namespace {

using Exact = long double;

struct Function {
  Op op;
  Exact (*exact)(Exact);
};

constexpr auto kFunctions = std::to_array<Function>({{Op::Exp, expl},
                                                     {Op::Log, logl},
                                                     {Op::Tanh, tanhl},
                                                     {Op::Erf, erfl},
                                                     {Op::Erfc, erfcl},
                                                     {Op::Sin, sinl},
                                                     {Op::Cos, cosl},
                                                     {Op::Atan, atanl},
                                                     {Op::Expm1, expm1l},
                                                     {Op::Log1p, log1pl}});

Graph graphOf(Op op, DType dtype) {
  Graph graph;
  std::vector<Value> operands(infoOf(op).operands);
  for (Value& operand : operands) operand = addInput(graph, dtype, {Size::symbol(0)});
  addOutput(make(op, operands));
  return graph;
}

std::vector<Scalar> evaluate(Op op, DType dtype, const std::vector<Tensor>& inputs, const std::string& architecture) {
  const Graph graph = graphOf(op, dtype);
  const Outputs outputs = runCompiled(client::Executable(compileForCpu(graph, {architecture})), graph, inputs);
  return outputs ? outputs->front().elements : std::vector<Scalar>();
}

// Every magnitude, a fine grid over the range in which the functions change, and the zeros of sin, cos and log.
Tensor arguments(DType dtype) {
  std::vector<Scalar> all = edgeValues(dtype);
  const auto add = [&](double x) { all.insert(all.end(), {Scalar::ofReal(dtype, x), Scalar::ofReal(dtype, -x)}); };
  for (int i = -149 * 64; i < 128 * 64; ++i) add(std::exp2(i / 64.0));
  for (int i = -1074 * 3; i < 1024 * 3; ++i) add(std::exp2(i / 3.0));
  for (int i = 0; i < 110000; i += 7) add(i / 1000.0);
  for (int i = 0; i < 4000; ++i) {
    add(i / 997.0);
    add(700 + i / 79.0);
    add(i * std::numbers::pi / 2);
  }
  for (int i = 0; i < 54; ++i) {
    add(1 + std::ldexp(1, -i));
    add(1 - std::ldexp(1, -i));
  }
  return vectorTensor(all);
}

double precisionOf(DType dtype) { return dtype == DType::F32 ? 5e-7 : 1e-15; }

// Zeros and infinities must have the right sign.
bool isClose(DType dtype, double got, Exact exact, Exact allowed) {
  const Scalar rounded = Scalar::ofReal(dtype, static_cast<double>(exact));
  if (std::isnan(exact)) return std::isnan(got);
  if (exact == 0 || std::isinf(rounded.real)) return Scalar{0, got} == rounded;
  return std::fabs(got - exact) <= allowed + (dtype == DType::F32 ? FLT_TRUE_MIN : DBL_TRUE_MIN);
}

Exact allowedError(Op op, DType dtype, Exact x, Exact exact) {
  const Exact error = precisionOf(dtype) * std::fabs(exact);
  if (op == Op::Sin || op == Op::Cos) return std::fabs(x) < 1 ? error : error + 1e-18L;
  return op == Op::Erfc && x > 0 ? error * (x * x + 1) : error;
}

TEST_P(CpuLanes, MathIsAccurateEverywhere) {
  for (const DType dtype : {DType::F32, DType::F64}) {
    const Tensor x = arguments(dtype);
    for (const auto& [op, function] : kFunctions) {
      const std::vector<Scalar> got = evaluate(op, dtype, {x}, GetParam());
      ASSERT_EQ(got.size(), x.elements.size());
      int wrong = 0;
      for (size_t i = 0; i < got.size(); ++i) {
        const double argument = x.elements[i].real;
        const Exact exact = function(argument);
        if (isClose(dtype, got[i].real, exact, allowedError(op, dtype, argument, exact)) || ++wrong > 3) continue;
        ADD_FAILURE() << fmt::format("{} {}({}) is {}, not {}", nameOf(dtype), infoOf(op).name, argument, got[i].real,
                                     exact);
      }
    }
  }
}

TEST_P(CpuLanes, TheDivisorOfASigmoidIsAsAccurate) {
  for (const DType dtype : {DType::F32, DType::F64}) {
    Graph graph;
    addOutput(make(Op::Exp, {addInput(graph, dtype, {Size::symbol(0)})}) + 1);
    const Tensor x = arguments(dtype);
    const Outputs got = runCompiled(client::Executable(compileForCpu(graph, {GetParam()})), graph, {&x, 1});
    if (!got) FAIL() << "the plan did not hold";
    for (size_t i = 0; i < x.elements.size(); ++i) {
      const Exact exact = expl(x.elements[i].real) + 1;
      ASSERT_TRUE(isClose(dtype, got->front().elements[i].real, exact, precisionOf(dtype) * exact))
          << nameOf(dtype) << " " << x.elements[i].real;
    }
  }
}

// With scores of 0 and x, and values of 0 and 1, attention is the sigmoid of x.
TEST_P(CpuLanes, AttentionWeighsKeysThatAreFarBehind) {
  for (const DType dtype : {DType::F32, DType::F64}) {
    Graph graph;
    const Value bias = addInput(graph, dtype, {1, Size::symbol(0), 2});
    const Value values = addInput(graph, dtype, {1, 2, 1});
    const Value queries = addInput(graph, dtype, {1, Size::symbol(0), 1});
    addOutput(make(Op::Attention, {queries, values, values, number(bias, 1), bias}));
    std::vector<Scalar> xs = arguments(dtype).elements;
    std::erase_if(xs, [](Scalar x) { return x.real > 0; });
    Tensor scores{{1, std::ssize(xs), 2}};
    for (const Scalar x : xs) scores.elements.insert(scores.elements.end(), {Scalar(), x});
    const std::vector<Tensor> inputs{scores,
                                     {{1, 2, 1}, {Scalar(), Scalar::ofReal(dtype, 1)}},
                                     {{1, std::ssize(xs), 1}, std::vector<Scalar>(xs.size())}};
    const Outputs got = runCompiled(client::Executable(compileForCpu(graph, {GetParam()})), graph, inputs);
    if (!got) FAIL() << "the plan did not hold";
    const Exact flushed = expl(dtype == DType::F32 ? -86 : -707);
    for (size_t i = 0; i < xs.size(); ++i) {
      const Exact exact = 1 / (1 + expl(-xs[i].real));
      ASSERT_TRUE(isClose(dtype, got->front().elements[i].real, exact,
                          precisionOf(dtype) * exact + (exact < flushed ? exact : 0)))
          << nameOf(dtype) << " " << xs[i].real;
    }
  }
}

// Code that goes on to take acos, or sqrt(1 - x * x), depends on it.
TEST_P(CpuLanes, SinAndCosReachOneAndNoMore) {
  for (const DType dtype : {DType::F32, DType::F64}) {
    for (const auto& [op, peak] : {std::pair(Op::Sin, std::numbers::pi / 2), std::pair(Op::Cos, 0.0)}) {
      std::vector<Scalar> angles;
      for (int i = -2000; i <= 2000; ++i)
        angles.push_back(Scalar::ofReal(dtype, peak + i * i * 1e-9 * (i < 0 ? -1 : 1)));
      const std::vector<Scalar> got = evaluate(op, dtype, {vectorTensor(angles)}, GetParam());
      EXPECT_EQ(got.at(2000).real, 1) << nameOf(dtype) << " " << infoOf(op).name;
      EXPECT_EQ(std::ranges::max(got, {}, &Scalar::real).real, 1) << nameOf(dtype) << " " << infoOf(op).name;
    }
  }
}

TEST_P(CpuLanes, PowAndAtan2FollowTheCLibrary) {
  for (const DType dtype : {DType::F32, DType::F64}) {
    std::vector<Scalar> values = edgeValues(dtype);
    for (const double x : {0.7, 1.001, 10.0, 31.0, 310.0, 1023.0, 1024.0}) {
      values.insert(values.end(), {Scalar::ofReal(dtype, x), Scalar::ofReal(dtype, -x)});
    }
    const std::vector<Tensor> pairs = allPairs(values);
    for (const Op op : {Op::Pow, Op::Atan2}) {
      const std::vector<Scalar> got = evaluate(op, dtype, pairs, GetParam());
      ASSERT_EQ(got.size(), pairs[0].elements.size());
      int wrong = 0;
      for (size_t i = 0; i < got.size(); ++i) {
        const double a = pairs[0].elements[i].real;
        const double b = pairs[1].elements[i].real;
        const Exact exact = op == Op::Pow ? powl(a, b) : atan2l(a, b);
        // A float64 power has no wider type in which to hide the error that its exponent magnifies.
        const bool magnified = op == Op::Pow && dtype == DType::F64 && a != 1;
        const Exact growth = magnified ? 1 + std::fabs(logl(std::fabs(exact))) + std::min(std::fabs(b), 1024.0) / 8 : 1;
        if (isClose(dtype, got[i].real, exact, precisionOf(dtype) * growth * std::fabs(exact)) || ++wrong > 8) continue;
        ADD_FAILURE() << fmt::format("{} {}({}, {}) is {}, not {}", nameOf(dtype), infoOf(op).name, a, b, got[i].real,
                                     exact);
      }
    }
  }
}

TEST_P(CpuLanes, RemaindersOfAnyFloatsAreExact) {
  for (const DType dtype : {DType::F32, DType::F64}) {
    std::mt19937_64 random(bytesOf(dtype));
    std::vector<Scalar> values(60);
    for (Scalar& value : values) value = Scalar::ofBits(dtype, random());
    const std::vector<Tensor> pairs = allPairs(values);
    expectIdentity(graphOf(Op::Rem, dtype), pairs, pairs[0].shape);
  }
}

TEST(CpuTargets, EveryFunctionCompilesAndLinks) {
  for (const DType dtype : {DType::F32, DType::F64}) {
    for (const Function& function : kFunctions) expectToLink(graphOf(function.op, dtype), "neon");
    for (const Function& function : kFunctions) expectToLink(graphOf(function.op, dtype), "avx512");
  }
}

}  // namespace
}  // namespace sol::ir
