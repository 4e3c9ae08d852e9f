// Other people's binaries depend on these layouts and bytes.
#include <capnp/schema.h>
#include <gtest/gtest.h>
#include <sol/reader.h>
#include <sol/sol.h>

#include "runtime/deployed/types.h"
#include "runtime/runner/runner.h"
#include "sdk/dtype.h"
#include "sdk/schemas/graph.capnp.h"
#include "sdk/schemas/protocol.capnp.h"
#include "sdk/wire.h"
#include "support/os/channel.h"
#include "tests/unit/failure.h"

namespace sol {
namespace {

// Each struct's fields in order, by their offsets, and then its size. A new field may only follow the last.
#define SOL_OFFSET(field) offsetof(Struct, field),
#define SOL_EXPECT_LAYOUT(Type, FIELDS, ...)                                                                          \
  {                                                                                                                   \
    using Struct = Type;                                                                                              \
    EXPECT_EQ((std::vector<size_t>{FIELDS(SOL_OFFSET) sizeof(Struct)}), (std::vector<size_t>{__VA_ARGS__})) << #Type; \
  }

// clang-format off
#define BYTES(F) F(data) F(size)
#define SINK(F) F(struct_size) F(context) F(write)
#define HEADER(F) F(struct_size) F(abi_version) F(name) F(version)
#define FRAMEWORK(F) F(header) F(parse)
#define COMPILER(F) F(header) F(describe) F(schedules) F(compile) F(link)
#define LAUNCH(F) F(struct_size) F(kernel) F(buffers) F(sizes) F(scratch) F(buffer_count) F(size_count)
#define CEILINGS(F) F(struct_size) F(operations_per_second) F(memory_bytes_per_second) F(cache_bytes_per_second) F(cache_bytes)
#define RUNTIME(F) F(header) F(open) F(close) F(allocate) F(release) F(upload) F(download) F(load) F(unload) F(find) \
  F(launch) F(finish) F(measure) F(devices) F(allocate_image) F(follow) F(submit) F(scratch_bytes) F(clock) F(library_calls)
#define STORAGE(F) F(struct_size) F(context) F(allocate)
#define READER(F) F(header) F(read)
#define NETWORK_OPTIONS(F) F(struct_size) F(device) F(via) F(index) F(threads) F(budget_seconds) F(no_autotuning) F(no_compiling)
#define TENSOR(F) F(data) F(bytes) F(dtype) F(rank) F(shape)
#define MESSAGE(F) F(text)
#define OPEN_OPTIONS(F) F(struct_size) F(threads) F(device) F(target) F(runtime)
#define ORDER(F) F(kind) F(arguments) F(bytes)
#define ANSWER(F) F(status) F(value) F(bytes)
// clang-format on

TEST(Abi, ThePluginsFieldsStayWhereTheyAre) {
  SOL_EXPECT_LAYOUT(SolBytes, BYTES, 0, 8, 16);
  SOL_EXPECT_LAYOUT(SolSink, SINK, 0, 8, 16, 24);
  SOL_EXPECT_LAYOUT(SolPluginHeader, HEADER, 0, 8, 16, 24, 32);
  SOL_EXPECT_LAYOUT(SolFrameworkPlugin, FRAMEWORK, 0, 32, 40);
  SOL_EXPECT_LAYOUT(SolCompilerPlugin, COMPILER, 0, 32, 40, 48, 56, 64);
  SOL_EXPECT_LAYOUT(SolLaunch, LAUNCH, 0, 8, 16, 24, 32, 40, 48, 56);
  SOL_EXPECT_LAYOUT(SolCeilings, CEILINGS, 0, 8, 16, 24, 32, 40);
  SOL_EXPECT_LAYOUT(SolRuntimePlugin, RUNTIME, 0, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 128, 136, 144, 152,
                    160, 168, 176, 184);
  SOL_EXPECT_LAYOUT(SolStorage, STORAGE, 0, 8, 16, 24);
  SOL_EXPECT_LAYOUT(SolReaderPlugin, READER, 0, 32, 40);
  EXPECT_EQ((std::vector<int>{SOL_ABI_VERSION, SOL_OK, SOL_INVALID, SOL_UNSUPPORTED, SOL_UNAVAILABLE, SOL_INTERNAL}),
            (std::vector{1, 0, 1, 2, 3, 4}));
}

TEST(Abi, SoDoThoseOfClientsDeployedModelsAndRunners) {
  SOL_EXPECT_LAYOUT(SolNetworkOptions, NETWORK_OPTIONS, 0, 8, 16, 24, 28, 32, 40, 44, 48);
  SOL_EXPECT_LAYOUT(SolTensor, TENSOR, 0, 8, 16, 20, 24, 152);
  SOL_EXPECT_LAYOUT(SolMessage, MESSAGE, 0, 1024);
  SOL_EXPECT_LAYOUT(SolOpenOptions, OPEN_OPTIONS, 0, 8, 12, 16, 24, 32);
  SOL_EXPECT_LAYOUT(SolOrder, ORDER, 0, 8, 40, 48);
  SOL_EXPECT_LAYOUT(SolAnswer, ANSWER, 0, 8, 16, 24);
  EXPECT_EQ((std::vector<int>{SOL_ORDER_START, SOL_ORDER_CLOSE, SOL_ORDER_LAUNCH}), (std::vector{0, 9, 13}));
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
