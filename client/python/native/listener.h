#pragma once

#include <nanobind/nanobind.h>

#include "client/daemon.h"

namespace sol::python {

// Messages may quote paths and names, which need not be UTF-8.
nanobind::object decoded(const std::string& text);

// It calls the listener's methods, and takes the GIL for that. The listener must outlive it.
client::Observer observerOf(const nanobind::object& listener);

}  // namespace sol::python
