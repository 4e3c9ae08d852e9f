#pragma once

#include "plugins/devices/gpu/lowering/lowering.h"

namespace sol::gpu {

// Adds a program that writes the output elementwise. If `anchor` is set, it gives the anchor's value for each element.
void lowerMap(Lowering& out, const std::function<Value(Builder&, const Shape&)>& anchor = {});

}  // namespace sol::gpu
