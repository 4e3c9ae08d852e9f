#include "daemon/tuning/tuner.h"

#include <gtest/gtest.h>

#include <cmath>

namespace sol::daemon {
namespace {

struct Heat {
  std::vector<double> seconds;
  bool disturbed = false;
};

// Each heat must be asked for.
Verdict verdictOn(const std::vector<Heat>& heats) {
  size_t run = 0;
  Verdict verdict = judge(heats.front().seconds.size(), [&](const std::vector<size_t>&) {
    const Heat& heat = heats.at(run++);
    return Decoded<wire::Measurement>(encode<wire::Measurement>([&](auto out) {
      fillList(out.initSeconds(heat.seconds.size()), heat.seconds);
      out.setDisturbed(heat.disturbed);
    }));
  });
  EXPECT_EQ(run, heats.size());
  return verdict;
}

TEST(Judge, ARivalWinsByAClearMarginTwice) {
  EXPECT_EQ(verdictOn({{{10, NAN, 9, HUGE_VAL, 8}}, {{10, 8}}}).winner, 4U);
  EXPECT_EQ(verdictOn({{{10, 9.9}}}).winner, 0U);
  EXPECT_EQ(verdictOn({{{10, 8}}, {{10, 9.9}}}).winner, 0U);
}

TEST(Judge, NobodyWinsOnABusyMachine) {
  for (const Verdict& verdict : {verdictOn({{{10, 1}, true}}), verdictOn({{{10, 1}}, {{10, 1}, true}})}) {
    EXPECT_EQ(verdict.winner, 0U);
    EXPECT_TRUE(verdict.disturbed);
  }
}

TEST(TuningRecords, OneWithOnlyAWinnerAndItsTrialsIsStillRead) {
  const TuningRecord record =
      recordFrom(Json::parse(R"({"provisional":false,"trials":[{"schedule":"","seconds":0.5}],"winner":"rows=8"})"));
  EXPECT_EQ(record.winner, "rows=8");
  EXPECT_EQ(record.effort, Effort::Likely);
  EXPECT_TRUE(record.hasTried(""));
}

}  // namespace
}  // namespace sol::daemon
