#pragma once

#include <nlohmann/json.hpp>

#include "ir/core/graph.h"

namespace sol::frontend {

// Puts an Op::Calibrated on each weight that the "calibration" of a trace or a segment lists.
ir::Graph withCalibration(const ir::Graph& graph, const nlohmann::json& model);

}  // namespace sol::frontend
