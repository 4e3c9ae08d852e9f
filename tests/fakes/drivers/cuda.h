// What the stand-ins for NVIDIA's libraries share.
#pragma once

#include <cuda.h>

#include "tests/fakes/drivers/fake_gpus.h"

namespace sol::testing {

FakeGpus& nvidia();
// The GPU of the thread's current context.
int currentCard();
std::array<char, 16> uuidOf(int card);
int capabilityOf(int card);

}  // namespace sol::testing
