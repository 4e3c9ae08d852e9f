// The conformance suite for AArch64's kernels, run by the runner under qemu.
#include <gtest/gtest.h>

#include "client/remote/remote.h"
#include "conformance/suite.h"
#include "tests/unit/devices/cpu_suite.h"

namespace sol::conformance {
namespace {

class Arm : public testing::TestWithParam<std::pair<const char*, const char*>> {};

TEST_P(Arm, AgreesWithTheInterpreter) {
  const auto [architecture, processor] = GetParam();
  const client::Remote& remote = client::Remote::reach({fmt::format("qemu-aarch64 -cpu {}", processor), "arm64"}, {});
  const Harness harness(
      {.plugin = CPU_PLUGIN, .index = remote.number(), .target = architecture, .runtime = &client::remoteRuntime()});
  const std::vector<Case> cases = allCases();
  // Each architecture takes other cases, or all with SOL_TEST_SHARE=1.
  const unsigned every = ir::setting("SOL_TEST_SHARE", 29);
  for (size_t i = std::string_view(architecture).size() % every; i < cases.size(); i += every) {
    for (const unsigned draw : {0U, static_cast<unsigned>(i + 1)})
      EXPECT_EQ(check(harness, cases[i], draw, {}), "") << cases[i].name;
  }
}

// SVE's code is for a least length, so one of these has longer registers than it needs.
INSTANTIATE_TEST_SUITE_P(Emulated, Arm,
                         testing::Values(std::pair("neon", "cortex-a53"), std::pair("android", "cortex-a76"),
                                         std::pair("sve128", "max,sve128=on"), std::pair("sve", "max,sve512=on"),
                                         std::pair("sve512", "a64fx")),
                         [](const auto& each) { return each.param.first; });

}  // namespace
}  // namespace sol::conformance
