// How kernels divide their work among many threads. Each task runs alone, to see which results it writes.
#include <algorithm>

#include "ir/core/text.h"
#include "tests/unit/devices/cpu_suite.h"

namespace sol::ir {
namespace {

using Writes = std::vector<std::vector<int64_t>>;

// The percentage of the threads' time in which they work, if each takes the next task when it is free.
int64_t busyPercent(const Writes& writes, unsigned threads) {
  std::vector<int64_t> loads(threads);
  int64_t total = 0;
  for (const std::vector<int64_t>& task : writes) {
    *std::ranges::min_element(loads) += std::ssize(task);
    total += std::ssize(task);
  }
  return 100 * total / (std::ranges::max(loads) * threads);
}

void expectEachResultOnce(const Writes& writes, int64_t results) {
  std::vector<int> counts(results);
  for (const std::vector<int64_t>& task : writes) {
    for (const int64_t position : task) ++counts[position];
  }
  EXPECT_EQ(std::ranges::count(counts, 1), results);
}

// How many tasks read each column of the weights, on average.
int64_t readersOfWeights(const Writes& writes, int64_t n) {
  int64_t columns = 0;
  for (const std::vector<int64_t>& task : writes) {
    std::vector<bool> read(n);
    for (const int64_t position : task) read[position % n] = true;
    columns += std::ranges::count(read, true);
  }
  return columns / n;
}

Graph linear(const std::string& tokens, int64_t k, int64_t n, const char* order) {
  return fromText(
      fmt::format("%0 = input : f32[{0}, {1}] %1 = parameter : f32[{1}, {2}] order {3} "
                  "%2 = matmul %0 %1 : f32[{0}, {2}] output %2",
                  tokens, k, n, order));
}

class CpuDivision : public testing::TestWithParam<unsigned> {
 protected:
  static Build build() { return {hostArchitectures().front(), GetParam()}; }
};

TEST_P(CpuDivision, LinearLayersAreBalancedAndShareFewWeights) {
  for (const int64_t n : {768, 2304}) {
    for (const int64_t tokens : {128, 512, 1024}) {
      SCOPED_TRACE(fmt::format("{} tokens, {} features", tokens, n));
      const Writes writes = writesOfTasks(linear("#0", 192, n, "[1, 0]"), build(), {tokens});
      expectEachResultOnce(writes, tokens * n);
      EXPECT_GE(busyPercent(writes, GetParam()), tokens == 128 ? 70 : 85);
      EXPECT_LE(readersOfWeights(writes, n), tokens / 32);
    }
  }
}

TEST_P(CpuDivision, OneTokenReadsEachWeightOnce) {
  for (const auto& [n, order, frozen] :
       {std::tuple(256, "[1, 0]", false), std::tuple(3072, "[0, 1]", false), std::tuple(3072, "[1, 0]", true)}) {
    Build own = build();
    if (frozen) own.options.frozen = {1};
    const Writes writes = writesOfTasks(linear("#0", n == 256 ? 4096 : 768, n, order), own, {1});
    expectEachResultOnce(writes, n);
    EXPECT_GE(busyPercent(writes, GetParam()), 70) << n << order;
  }
}

TEST_P(CpuDivision, BatchesOfMatmulsFillTheirLastRound) {
  const Graph graph = fromText(
      "%0 = input : f32[12, 256, 64] %1 = input : f32[12, 64, 256] %2 = matmul %0 %1 : f32[12, 256, 256] output %2");
  const Writes writes = writesOfTasks(graph, build(), {});
  expectEachResultOnce(writes, int64_t{12} * 256 * 256);
  EXPECT_GE(busyPercent(writes, GetParam()), 75);
}

TEST_P(CpuDivision, AttentionOfOneSequenceHasEnoughPanels) {
  const Graph graph = fromText(
      "%0 = input : f32[#0, 12, 128, 64] %1 = constant 0.1 : f32[] %2 = constant 0 : f32[#0, 12, 128, 128] "
      "%3 = attention %0 %0 %0 %1 %2 : f32[#0, 12, 128, 64] output %3");
  const Writes writes = writesOfTasks(graph, build(), {1});
  expectEachResultOnce(writes, int64_t{12} * 128 * 64);
  EXPECT_GE(busyPercent(writes, GetParam()), 75);
}

INSTANTIATE_TEST_SUITE_P(Threads, CpuDivision, testing::Values(16, 64));

}  // namespace
}  // namespace sol::ir
