// What the stand-ins for NVIDIA's libraries share.
#pragma once

#include <cuda.h>

#include "tests/drivers/rack.h"

namespace sol::testing {

Rack& nvidia();
// The card of the thread's current context.
int currentCard();
std::array<char, 16> uuidOf(int card);
int capabilityOf(int card);

}  // namespace sol::testing
