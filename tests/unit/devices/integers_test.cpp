// The conformance suite's integer contractions, with each way in which a processor multiplies bytes.
#include <gtest/gtest.h>

#include "client/remote/remote.h"
#include "conformance/suite.h"
#include "tests/unit/devices/cpu_suite.h"

namespace sol::conformance {
namespace {

// Each architecture takes other cases, or all with SOL_TEST_SHARE=1.
void expectAgreement(const Harness& harness, size_t first) {
  std::vector<Case> cases;
  addIntegerCases(cases);
  const unsigned every = ir::setting("SOL_TEST_SHARE", 7);
  for (size_t i = first % every; i < cases.size(); i += every)
    EXPECT_EQ(check(harness, cases[i], i % 2 == 0 || every == 1 ? 0 : i, {}), "") << cases[i].name;
}

TEST(Integers, AreExactOnEachArchitectureOfTheHost) {
  for (size_t i = 0; const std::string& architecture : ir::hostArchitectures(true)) {
    if (architecture.ends_with("shaped")) continue;  // It is no target.
    SCOPED_TRACE(architecture);
    expectAgreement(Harness({.plugin = CPU_PLUGIN, .target = architecture}), i++);
  }
}

TEST(Integers, AreExactOnEmulatedArm) {
  constexpr auto kProcessors = std::to_array<std::pair<const char*, const char*>>(
      {{"neon", "cortex-a53"}, {"dotprod", "cortex-a76"}, {"i8mm", "max"}});
  for (size_t i = 0; const auto& [architecture, processor] : kProcessors) {
    SCOPED_TRACE(architecture);
    const client::Remote& remote = client::Remote::reach({fmt::format("qemu-aarch64 -cpu {}", processor), "arm64"}, {});
    expectAgreement(Harness({.plugin = CPU_PLUGIN,
                             .index = remote.number(),
                             .target = architecture,
                             .runtime = &client::remoteRuntime()}),
                    i++);
  }
}

}  // namespace
}  // namespace sol::conformance
