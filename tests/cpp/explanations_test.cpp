#include "daemon/explanations.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include "sdk/wire.h"
#include "tests/cpp/failure.h"

namespace sol::daemon {
namespace {

namespace fs = std::filesystem;

cache::Key keyOf(std::string_view network, unsigned threads = 2) {
  return cache::planKey(network, {"x86", "avx2", "some CPU", threads, 1, "build"}, "");
}

class Explanations : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root); }

  fs::path root = fs::temp_directory_path() / fmt::format("sol-explanations-test-{}", getpid());
  cache::Store store{root / "sol-host-00000000"};
};

TEST_F(Explanations, AMissNamesWhatChanged) {
  const auto miss = [&](const cache::Key& key) { return explainMiss(store, key, "Net", {}); };
  EXPECT_EQ(miss(keyOf("abc")), "the cache had never seen this network");
  EXPECT_EQ(miss(keyOf("abc")), "its earlier compile did not finish, or the plan was lost");
  EXPECT_EQ(miss(keyOf("abc", 4)), "since its last compile, threads was 2 and is 4");
  EXPECT_EQ(miss(keyOf("abd")), "its operators or sizes differ from those of abc, the last network of this name");
}

TEST_F(Explanations, APrefixMustNameOneNetwork) {
  const std::string plan = encode<wire::Executable>([](auto out) { out.setNotes(R"({"miss":"why"})"); });
  for (const char* network : {"abc", "abd"}) store.put(keyOf(network), plan, {{"name", "Net"}});
  EXPECT_EQ(explainNetwork(store, "abc"),
            R"([{"hash":"abc","name":"Net","target":"x86:avx2","threads":2,"miss":"why"}])");
  EXPECT_EQ(failureOf([&] { explainNetwork(store, "ab"); }),
            "several networks in the cache have a hash that starts with \"ab\"; `solctl cache list` shows them");
  EXPECT_EQ(failureOf([&] { explainNetwork(store, "f"); }),
            "no networks in the cache have a hash that starts with \"f\"; `solctl cache list` shows them");
  EXPECT_EQ(failureOf([&] { kernelSource(store, ""); }), "the kernel's source is no longer in the cache");
}

}  // namespace
}  // namespace sol::daemon
