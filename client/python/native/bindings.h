// The parts of sol._native, each from the source file of its name, and what they share.
#pragma once

#include <nanobind/nanobind.h>

#include "client/connection/daemon.h"

namespace sol::python {

void bindAllocator(nanobind::module_& module);
void bindDeployment(nanobind::module_& module);
// Executable, and the Execution that takes one call through its forward and backward stages.
void bindExecution(nanobind::module_& module);
void bindGuards(nanobind::module_& module);
void bindMembers(nanobind::module_& module);
void bindPatterns(nanobind::module_& module);
void bindProfile(nanobind::module_& module);
void bindPrograms(nanobind::module_& module);
// Requests to the daemon, the devices that they can be for, and the counters.
void bindRequests(nanobind::module_& module);

// Messages may quote paths and names, which need not be UTF-8.
nanobind::object decoded(const std::string& text);

// It calls the listener's methods, and takes the GIL for that. The listener must outlive it.
client::Observer observerOf(const nanobind::object& listener);

}  // namespace sol::python
