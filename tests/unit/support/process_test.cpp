#include "support/os/process.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "support/os/descriptor.h"
#include "tests/unit/failure.h"

namespace sol {
namespace {

std::string outputOf(const std::string& script, Distance distance) {
  const Descriptor output(memfd_create("output", MFD_CLOEXEC));
  EXPECT_EQ(reap(spawn({{"/bin/sh", "-c", script}, {"OWN=yes"}, {{output.get(), STDOUT_FILENO}}, -1, distance})), 0);
  return readWhole(output);
}

TEST(Process, AChildGetsNoOtherDescriptor) {
  std::vector<Descriptor> inheritable(300);  // More than one read of their folder lists.
  for (Descriptor& each : inheritable) each = Descriptor(open("/dev/null", O_RDONLY));
  EXPECT_EQ(outputOf("ls /proc/$$/fd; true", Distance::Session), "0\n1\n2\n");
}

TEST(Process, OnlyADistantChildLeavesTheFolderAndTheEnvironment) {
  EXPECT_EQ(outputOf("pwd -P; echo $OWN", Distance::Group), "/\nyes\n");
  EXPECT_EQ(outputOf("pwd -P; echo $OWN", Distance::None), std::filesystem::current_path().string() + "\n\n");
}

TEST(Process, ADistantChildLeadsItsGroupOrItsSession) {
  const std::string script = "set -- $(cat /proc/$$/stat); echo $(($5 == $$)) $(($6 == $$))";
  EXPECT_EQ(outputOf(script, Distance::None), "0 0\n");
  EXPECT_EQ(outputOf(script, Distance::Group), "1 0\n");
  EXPECT_EQ(outputOf(script, Distance::Session), "1 1\n");
}

TEST(Process, AChildIgnoresAndBlocksNoSignal) {
  const auto before = std::signal(SIGPIPE, SIG_IGN);
  EXPECT_EQ(outputOf("exec grep -E '^Sig(Blk|Ign)' /proc/self/status", Distance::None),
            "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
  std::signal(SIGPIPE, before);
}

TEST(Process, AProgramThatIsMissingIsNamed) {
  EXPECT_EQ(failureOf([] { spawn({{"/absent/program"}}); }), "cannot start /absent/program: No such file or directory");
}

}  // namespace
}  // namespace sol
