#pragma once

#include "client/flow/schedule.h"

namespace sol::flow {

// The segment's outputs by the IR's interpreter, with no pass and no kernel. It is thousands of times as slow as a
// plan, and serves to settle a difference over one node.
std::vector<Array> interpret(const std::string& framework, const Segment& segment, std::span<const Array> inputs);

}  // namespace sol::flow
