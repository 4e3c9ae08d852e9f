#pragma once

#include "daemon/tuning/gpu_selection.h"
#include "daemon/tuning/tuning_record.h"
#include "sdk/wire.h"

namespace sol::daemon {

using Progress = std::function<void(size_t done, size_t total)>;

// Brings these tuning records into the store, if another machine has better ones.
using FetchRecords = std::function<void(const std::vector<cache::Key>& keys)>;

// How much effort and time a request allows the tuner.
struct TuningBudget {
  Effort effort = Effort::Likely;
  double seconds = 0;
  bool revisits = false;  // Whether provisional records are measured again.
  bool insists = true;    // Whether it goes on when the machine is busy.
  std::string gpu;        // As in RequestPolicy.
};

struct Tuning {
  unsigned trials = 0;
  unsigned problems = 0;
  unsigned unfinished = 0;  // The problems whose records are missing, provisional or from less effort.
  bool disturbed = false;
  std::vector<std::string> records;  // The ids of those that were applied.
};

// Gives each kernel the schedule in its tuning record. While the budget lasts, it first tunes the records up to the
// budget's effort, hottest kernel first. Each round of trials is stored as it ends.
Tuning tune(KernelBuilder& builder, GpuSelection& gpus, const FetchRecords& fetchRecords,
            std::vector<KernelJob>& kernels, const TuningBudget& budget, const Progress& progress);

// Whether this machine or the client can time the builder's kernels.
bool isMeasurable(const KernelBuilder& builder);

// Times the candidates with these indices, interleaved.
using Benchmark = std::function<Decoded<wire::Measurement>(const std::vector<size_t>& candidates)>;

struct Verdict {
  size_t winner = 0;
  bool disturbed = false;
  std::vector<double> seconds;  // As in a Measurement.
};

// Candidate 0 is the incumbent. Another wins only by a clear margin, twice, on a quiet machine.
Verdict judge(size_t candidates, const Benchmark& benchmark);

}  // namespace sol::daemon
