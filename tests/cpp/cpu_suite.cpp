#include "tests/cpp/cpu_suite.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "ir/text.h"
#include "sdk/installation.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/wire.h"

namespace sol::ir {
namespace {

std::vector<std::string> oneForEachWidth() {
  std::vector<std::string> names = hostArchitectures();
  std::erase(names, "neon-shaped");
  if (std::ranges::count(names, "avx512") > 0) std::erase(names, "avx512-shaped");
  return names;
}

std::string testName(const testing::TestParamInfo<std::string>& info) {
  std::string name = info.param;
  std::ranges::replace(name, '-', '_');
  return name;
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(Host, Cpu, testing::ValuesIn(hostArchitectures()), testName);
INSTANTIATE_TEST_SUITE_P(Host, CpuLanes, testing::ValuesIn(oneForEachWidth()), testName);

void CpuLanes::expectIdentity(const Graph& graph, const std::vector<Tensor>& inputs,
                              const std::vector<int64_t>& sizes) {
  const Outputs got = runCompiled(client::Executable(compileForCpu(graph, {GetParam()})), graph, inputs);
  const Outputs wanted = interpret(graph, inputs, sizes);
  if (!got || !wanted) FAIL() << "no result\n" << toText(graph);
  for (size_t output = 0; output < wanted->size(); ++output) {
    ASSERT_EQ(got->at(output).shape, wanted->at(output).shape);
    for (size_t i = 0; i < wanted->at(output).elements.size(); ++i) {
      const Scalar a = got->at(output).elements[i];
      const Scalar b = wanted->at(output).elements[i];
      ASSERT_TRUE(a == b || (std::isnan(a.real) && std::isnan(b.real)))
          << fmt::format("output {} element {} is {}/{}, not {}/{}\n", output, i, a.real, a.integer, b.real, b.integer)
          << toText(graph);
    }
  }
}

const std::vector<std::string>& schedules() {
  static const std::vector<std::string> all{"", "rows=4 vectors=3 depth=5 block=1 share=1",
                                            "rows=5 vectors=2 depth=16 block=2 share=1000"};
  return all;
}

unsigned setting(const char* name, unsigned fallback) {
  return environment(name).empty() ? fallback : std::stoul(environment(name));
}

double toleranceOf(const Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].type.dtype == DType::F32) return 2e-5;
  }
  return 1e-13;
}

void expectAgreement(const Graph& graph, const Build& build, const std::vector<std::vector<int64_t>>& sizes) {
  SCOPED_TRACE(fmt::format("schedule \"{}\"", build.schedule));
  const client::Executable executable(compileForCpu(graph, build));
  for (size_t i = 0; i < sizes.size() && !testing::Test::HasFailure(); ++i) {
    expectAgreement(executable, graph, randomInputs(graph, sizes[i], i), sizes[i]);
  }
}

void expectAgreement(const client::Executable& executable, const Graph& graph, const std::vector<Tensor>& inputs,
                     const std::vector<int64_t>& sizes) {
  const Outputs wanted = interpret(graph, inputs, sizes);
  ASSERT_TRUE(wanted.has_value());
  for (const bool fenceAtEnd : {true, false}) {
    ASSERT_EQ(difference(runCompiled(executable, graph, inputs, fenceAtEnd), wanted, toleranceOf(graph)), "")
        << fmt::format("sizes {}\n", fmt::join(sizes, " ")) << toText(graph);
  }
}

void expectToLink(const Graph& graph, const std::string& architecture) {
  const Decoded<wire::Executable> executable(compileForCpu(graph, {architecture}));
  EXPECT_TRUE(viewOf(executable->getImage()).starts_with("\177ELF")) << architecture << "\n" << toText(graph);
}

std::vector<DType> allDTypes() {
  std::vector<DType> all(kDTypes.size());
  for (size_t i = 0; i < all.size(); ++i) all[i] = static_cast<DType>(i);
  return all;
}

Value addInput(Graph& graph, DType dtype, const Shape& shape) {
  return {&graph, graph.addInput({dtype, shape}, axesBetween(0, static_cast<int>(shape.size())))};
}

void addOutput(Value value) { value.graph->addOutput(value.id, axesBetween(0, value.rank())); }

std::vector<Scalar> edgeValues(DType dtype) {
  std::set<Scalar> values;
  if (isFloat(dtype)) {
    for (const double size : {0.0,
                              0x1p-1074,
                              0x3p-1074,
                              0x1p-1022,
                              0x1p-149,
                              0x3p-149,
                              0x1p-126,
                              0x1p-24,
                              0.1,
                              0.5,
                              1.0,
                              1.5,
                              2.0,
                              2.5,
                              3.0,
                              127.9,
                              255.0,
                              65504.0,
                              0x1p23 + 1,
                              0x1p31,
                              0x1p32 - 256,
                              0x1p52 + 1,
                              0x1.8p63,
                              0x1.fffffep127,
                              0x1.fffffffffffffp1023,
                              HUGE_VAL,
                              std::nan("")}) {
      values.insert({Scalar::ofReal(dtype, size), Scalar::ofReal(dtype, -size)});
    }
    return {values.begin(), values.end()};
  }
  for (const int bit : {0, 1, 3, 4, 5, 6, 7, 8, 15, 16, 24, 31, 32, 53, 63}) {
    const uint64_t power = uint64_t{1} << bit;
    // The last is just past a tie in float32, and becomes one if it is rounded to float64 first.
    for (const uint64_t bits : {power - 1, power, power + 1, -power, power + (power >> 24) + 1}) {
      values.insert(Scalar::ofBits(dtype, bits));
    }
  }
  return {values.begin(), values.end()};
}

Tensor vectorTensor(std::vector<Scalar> elements) { return {{std::ssize(elements)}, std::move(elements)}; }

std::vector<Tensor> allPairs(const std::vector<Scalar>& values) {
  std::vector<Scalar> first;
  std::vector<Scalar> second;
  for (const Scalar& value : values) {
    first.insert(first.end(), values.size(), value);
    second.insert(second.end(), values.begin(), values.end());
  }
  return {vectorTensor(first), vectorTensor(second)};
}

}  // namespace sol::ir
