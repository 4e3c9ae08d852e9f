#include "support/os/cores.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <map>

namespace sol {
namespace {

namespace fs = std::filesystem;

unsigned quotaWith(const std::string& membership, std::map<std::string, std::string> files) {
  const fs::path root = fs::temp_directory_path() / ("sol-cgroup-" + std::to_string(getpid()));
  files["membership"] = membership;
  for (const auto& [name, text] : files) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << "\n";
  }
  const unsigned quota = cgroupQuota(root / "membership", root);
  fs::remove_all(root);
  return quota;
}

TEST(Cores, TheLowestQuotaOnTheWayCounts) {
  EXPECT_EQ(quotaWith("0::/a/b", {{"a/cpu.max", "250000 100000"}, {"a/b/cpu.max", "800000 100000"}}), 3U);
  EXPECT_EQ(quotaWith("0::/a/b", {{"a/cpu.max", "max 100000"}, {"a/b/cpu.max", "10000 100000"}}), 1U);
  EXPECT_EQ(quotaWith("0::/outside/the/container", {{"cpu.max", "400000 100000"}}), 4U);
  EXPECT_EQ(quotaWith("0::/a", {{"a/cpu.max", "max 100000"}, {"b/cpu.max", "100000 100000"}}), 0U);
}

TEST(Cores, TheFirstVersionOfControlGroups) {
  const auto with = [](const char* quota) {
    return quotaWith("5:cpuset:/other\n4:cpu,cpuacct:/job",
                     {{"cpu,cpuacct/job/cpu.cfs_quota_us", quota}, {"cpu,cpuacct/job/cpu.cfs_period_us", "100000"}});
  };
  EXPECT_EQ(with("200000"), 2U);
  EXPECT_EQ(with("-1"), 0U);
}

}  // namespace
}  // namespace sol
