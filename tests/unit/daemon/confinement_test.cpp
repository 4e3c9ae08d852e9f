// What a worker that runs a GPU's driver can do, under each of the kernel's two mechanisms alone.
#include "daemon/worker/confinement.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <seccomp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "daemon/worker/landlock.h"
#include "sdk/wire.h"

namespace sol::worker {
namespace {

namespace fs = std::filesystem;

class DriverWorker : public testing::Test {
 protected:
  void SetUp() override {
    fs::create_directories(root / "home");
    std::ofstream(file) << "kept";
  }
  void TearDown() override { fs::remove_all(root); }

  // Whether `attempt` succeeds in a confined child, whose kernel lacks the calls in `missing`.
  bool succeeds(const std::vector<int>& missing, const std::function<bool()>& attempt) const {
    const Decoded<wire::Setup> setup(
        encode<wire::Setup>([&](auto out) { out.setDriverHome((root / "home").string()); }));
    const pid_t child = fork();
    if (child == 0) {
      void* kernel = seccomp_init(SCMP_ACT_ALLOW);
      for (const int call : missing) seccomp_rule_add_array(kernel, SCMP_ACT_ERRNO(ENOSYS), call, 0, nullptr);
      seccomp_load(kernel);
      confine(*setup);
      _exit(attempt() ? 0 : 1);
    }
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_TRUE(WIFEXITED(status));
    return WEXITSTATUS(status) == 0;
  }

  fs::path root = fs::temp_directory_path() / fmt::format("sol-confinement-test-{}", getpid());
  fs::path file = root / "file";
  std::vector<int> noLandlock{landlock::kCreateRuleset};
  std::vector<int> noSeccomp{SYS_seccomp};
};

TEST_F(DriverWorker, RewritesItsOwnFilesAndEmptiesNoOthers) {
  const fs::path own = root / "home/own";
  std::ofstream(own) << "old";
  EXPECT_TRUE(succeeds({}, [&] { return open(own.c_str(), O_WRONLY | O_TRUNC) >= 0; }));
  EXPECT_TRUE(succeeds({}, [&] { return open(file.c_str(), O_RDONLY) >= 0; }));
  const auto truncates = [&] { return open(file.c_str(), O_RDONLY | O_TRUNC) >= 0; };
  EXPECT_FALSE(succeeds(noLandlock, truncates));
  EXPECT_NE(succeeds(noSeccomp, truncates), (landlock::offered().files & landlock::kTruncate) != 0);
}

TEST_F(DriverWorker, SignalsNoOtherProcess) {
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  const Descriptor near(ends[0]);
  const Descriptor far(ends[1]);
  pid_t daemon = getpid();
  EXPECT_FALSE(succeeds(noLandlock, [&] { return fcntl(near.get(), F_SETOWN, daemon) == 0; }));
  EXPECT_FALSE(succeeds(noLandlock, [&] { return ioctl(near.get(), FIOSETOWN, &daemon) == 0; }));
  EXPECT_TRUE(succeeds(noLandlock, [&] { return fcntl(near.get(), F_SETFL, O_NONBLOCK) == 0; }));
  EXPECT_NE(succeeds(noSeccomp, [&] { return kill(daemon, 0) == 0; }), landlock::offered().scopes != 0);
}

}  // namespace
}  // namespace sol::worker
