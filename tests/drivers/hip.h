// What the stand-ins for AMD's libraries share.
#pragma once

#include "tests/drivers/rack.h"

namespace sol::testing {

Rack& amd();
// The card of the thread's device.
int amdCard();

}  // namespace sol::testing
