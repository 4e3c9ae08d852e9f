// Other people's binaries depend on these layouts and bytes.
#include <capnp/schema.h>
#include <gtest/gtest.h>
#include <sol/plugin.h>

#include "sdk/channel.h"
#include "sdk/dtype.h"
#include "sdk/schemas/graph.capnp.h"
#include "sdk/schemas/protocol.capnp.h"
#include "sdk/wire.h"
#include "tests/cpp/failure.h"

namespace sol {
namespace {

TEST(Abi, FieldsStayWhereTheyAre) {
  EXPECT_EQ(offsetof(SolSink, write), 16U);
  EXPECT_EQ(offsetof(SolPluginHeader, abi_version), 8U);
  EXPECT_EQ(offsetof(SolPluginHeader, version), 24U);
  EXPECT_EQ(offsetof(SolFrameworkPlugin, parse), 32U);
  EXPECT_EQ(offsetof(SolCompilerPlugin, describe), 32U);
  EXPECT_EQ(offsetof(SolCompilerPlugin, link), 56U);
  EXPECT_EQ(offsetof(SolLaunch, sizes), 24U);
  EXPECT_EQ(offsetof(SolRuntimePlugin, open), 32U);
  EXPECT_EQ(offsetof(SolRuntimePlugin, load), 80U);
  EXPECT_EQ(offsetof(SolRuntimePlugin, finish), 112U);
  EXPECT_EQ(offsetof(SolRuntimePlugin, measure), 120U);
  EXPECT_EQ(offsetof(SolRuntimePlugin, devices), 128U);
  EXPECT_EQ(offsetof(SolRuntimePlugin, allocate_image), 136U);
  EXPECT_EQ(offsetof(SolRuntimePlugin, follow), 144U);
  EXPECT_EQ(offsetof(SolRuntimePlugin, scratch_bytes), 160U);
  EXPECT_EQ(offsetof(SolLaunch, scratch), 32U);
  EXPECT_EQ(offsetof(SolCeilings, cache_bytes), 32U);
}

TEST(Wire, DTypesAreNumberedAsInTheSchema) {
  const auto names = capnp::Schema::from<wire::DType>().getEnumerants();
  ASSERT_EQ(names.size(), kDTypes.size());
  for (unsigned i = 0; i < names.size(); ++i) EXPECT_EQ(viewOf(names[i].getProto().getName()), kDTypes.at(i).name);
}

TEST(Wire, TheGreetingIsPinned) {
  const std::string bytes = frame(encode<wire::ClientMessage>([](auto out) {
    out.setHello(wire::PROTOCOL_VERSION);
    out.setRevision(1);
  }));
  EXPECT_EQ(fmt::format("{:02x}", fmt::join(std::vector<uint8_t>(bytes.begin(), bytes.end()), "")),
            "28000000"
            "0000000004000000"
            "0000000002000100"
            "0100000000000100"
            "0000000000000000"
            "0000000000000000");
}

TEST(Wire, TheGreetingOfRevisionZeroIsStillRead) {
  std::string bytes(
      "\x20\0\0\0"
      "\0\0\0\0\3\0\0\0"
      "\0\0\0\0\1\0\1\0"
      "\1\0\0\0\0\0\0\0"
      "\0\0\0\0\0\0\0\0",
      36);
  const Decoded<wire::ClientMessage> message(takeFrame(bytes).value_or(""));
  ASSERT_TRUE(message->isHello());
  EXPECT_EQ(message->getHello(), wire::PROTOCOL_VERSION);
  EXPECT_EQ(message->getRevision(), 0);
  EXPECT_FALSE(message->getAll());
}

TEST(Wire, FramesComeApartAndOversizedOnesFailAtOnce) {
  std::string buffer = frame("one") + frame("two").substr(0, 5);
  EXPECT_EQ(takeFrame(buffer), "one");
  EXPECT_EQ(takeFrame(buffer), std::nullopt);
  buffer += "wo";
  EXPECT_EQ(takeFrame(buffer), "two");
  buffer = "\xff\xff\xff\x7f";
  EXPECT_EQ(failureOf([&] { takeFrame(buffer); }), "a message of 2147483647 bytes is past the limit of 256 MiB");
}

}  // namespace
}  // namespace sol
