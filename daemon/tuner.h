#pragma once

#include "daemon/cards.h"
#include "daemon/sharing.h"
#include "daemon/tuning_record.h"
#include "sdk/wire.h"

namespace sol::daemon {

using Progress = std::function<void(size_t done, size_t total)>;

// What a request wants of the tuner.
struct Ambition {
  Effort effort = Effort::Likely;
  double seconds = 0;
  bool revisits = false;  // Whether provisional records are measured again.
  bool insists = true;    // Whether it goes on when the machine is busy.
  std::string card;       // As in RequestPolicy.
};

struct Tuning {
  unsigned trials = 0;
  unsigned problems = 0;
  unsigned unfinished = 0;  // The problems whose records are missing, provisional or from less effort.
  bool disturbed = false;
  std::vector<std::string> records;  // The ids of those that were applied.
};

// Gives each kernel the schedule in its tuning record. Until its time is spent, it first brings the records up to the
// effort, hottest kernel first. Each round of trials is stored as it ends.
Tuning tune(KernelForge& forge, Cards& cards, Sharing& sharing, std::vector<KernelOrder>& kernels,
            const Ambition& ambition, const Progress& progress);

// Whether this machine or the client can time the forge's kernels.
bool isMeasurable(const KernelForge& forge);

// Times some rivals, given by their numbers, in turns.
using Race = std::function<Decoded<wire::Measurement>(const std::vector<size_t>& rivals)>;

struct Verdict {
  size_t winner = 0;
  bool disturbed = false;
  std::vector<double> seconds;  // As in a Measurement.
};

// Rival 0 is the incumbent. Another wins only by a clear margin, twice, on a quiet machine.
Verdict judge(size_t rivals, const Race& race);

}  // namespace sol::daemon
