// For plugins written in C++: turns exceptions into the ABI's statuses.
#pragma once

#include <sol/plugin.h>

#include <string>
#include <string_view>

#include "sdk/error.h"

namespace sol {

inline void writeTo(const SolSink* sink, std::string_view bytes) {
  sink->write(sink->context, {bytes.data(), bytes.size()});
}

template <class Body>
SolStatus guarded(const SolSink* sink, Body&& body) noexcept {
  try {
    body();
    return SOL_OK;
  } catch (...) {
    const Error error = currentError();
    writeTo(sink, error.what());
    return error.status();
  }
}

// Wraps a function from bytes to bytes as a SolCall.
template <std::string (*function)(std::string_view)>
SolStatus exported(SolBytes request, const SolSink* answer) noexcept {
  return guarded(answer, [&] { writeTo(answer, function({request.data, request.size})); });
}

}  // namespace sol
