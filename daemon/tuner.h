#pragma once

#include "daemon/kernels.h"

namespace sol::daemon {

using Progress = std::function<void(size_t done, size_t total)>;

struct Tuning {
  unsigned trials = 0;
  std::vector<std::string> records;  // The ids of those that were applied.
};

// Gives each kernel the schedule in its tuning record. Until the budget is spent, it first makes the records that are
// missing, hottest kernel first.
Tuning tune(KernelForge& forge, std::vector<KernelOrder>& kernels, double budgetSeconds, const Progress& progress);

}  // namespace sol::daemon
