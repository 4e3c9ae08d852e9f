// What the trials of kernels and of plans share.
#pragma once

#include "sdk/trials/trials.h"

namespace sol::trials {

double now();

// Runs each rival once a round, so that a change in the machine's speed hits all alike, and returns a Measurement.
// `run` returns a rival's seconds. After three rounds it stops once `seconds` have passed, and before them at
// `deadline`.
std::string timeInTurns(Venue& venue, size_t rivals, const std::function<double(size_t rival)>& run, unsigned threads,
                        double seconds, double deadline);

}  // namespace sol::trials
