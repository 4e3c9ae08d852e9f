// A deployment with a quantizing precision stores the codes and their scales, and not the float weights.
#pragma once

#include "client/deploy/frozen_model.h"
#include "client/plans/plan_source.h"

namespace sol::deploy {

// Quantizes the weights on this machine's processor, and adds the results to them, as the plan for
// Precision::Purpose::Import takes them. `network` is the request for the model's plan.
void addQuantizedWeights(FrozenModel& frozen, const client::NetworkRequest& network, const client::PlanSource& plans);

}  // namespace sol::deploy
