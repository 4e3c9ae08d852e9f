#include "daemon/worker/outline.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include "ir/core/text.h"

namespace sol::worker {
namespace {

using Lines = std::vector<std::string>;

Lines between(const std::string& before, const std::string& after) {
  return differences(ir::fromText(before), ir::fromText(after));
}

TEST(Differences, NameEachTraitOfAPort) {
  EXPECT_EQ(between("%0 = input : f32[#0, 2] output %0", "%0 = input : bf16[#0, 2] output %0"),
            (Lines{"input 0: float32 → bfloat16", "output 0: float32 → bfloat16"}));
  EXPECT_EQ(between("%0 = input : u8[4] %1 = parameter : f32[#0, 2]",
                    "%0 = parameter : f32[3, 2] order [1, 0] differentiable"),
            (Lines{"number of inputs: 1 → 0",
                   "parameter 0: [#0, 2] → [3, 2], row-major → order [1, 0], no gradient → gradient"}));
}

TEST(Differences, AreFew) {
  const auto parameters = [](const char* dtype) {
    std::string text;
    for (int i = 0; i < 50; ++i) text += fmt::format("%{} = parameter : {}[1] ", i, dtype);
    return text;
  };
  const Lines lines = between(parameters("i64"), parameters("bool"));
  EXPECT_EQ(Lines(lines.begin() + 2, lines.end()), (Lines{"parameter 2: int64 → bool", "47 more parameters"}));
}

TEST(Differences, ComeDownToALine) {
  EXPECT_EQ(between("%0 = input : f32[#0] assume #0 - 2 output %0", "%0 = input : f32[#0] assume #0 - 9 output %0"),
            Lines{"`assume #0 - 2` → `assume #0 - 9`"});
}

}  // namespace
}  // namespace sol::worker
