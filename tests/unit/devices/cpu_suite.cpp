#include "tests/unit/devices/cpu_suite.h"

#include <algorithm>
#include <cmath>

#include "ir/core/text.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/wire.h"
#include "support/host/installation.h"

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
  EXPECT_TRUE(viewOf(executable->getCode()).starts_with("\177ELF")) << architecture << "\n" << toText(graph);
}

}  // namespace sol::ir
