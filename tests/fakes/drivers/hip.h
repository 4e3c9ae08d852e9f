// What the stand-ins for AMD's libraries share.
#pragma once

#include "tests/fakes/drivers/fake_gpus.h"

namespace sol::testing {

FakeGpus& amd();
// The GPU of the thread's device.
int amdCard();

}  // namespace sol::testing
