#pragma once

#include <string>

#include "daemon/worker/task.capnp.h"

namespace sol::worker {

std::string runTask(wire::Task::Reader task);

// Times rival builds of one kernel against each other.
std::string measure(wire::MeasureRequest::Reader request);

}  // namespace sol::worker
