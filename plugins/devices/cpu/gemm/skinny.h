#pragma once

#include "plugins/devices/cpu/gemm/contraction.h"

namespace sol::cpu {

// Emits the `tiled` loops. If B suits it, it also emits a skinny GEMM, which runs instead when M is small.
Grid withSkinnyGemm(Builder& b, const Contraction& contraction, const Machine& machine,
                    const std::function<Grid()>& tiled);

}  // namespace sol::cpu
