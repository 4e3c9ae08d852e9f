// What a worker has open when it starts. Its standard error is a pipe, whose last lines the daemon logs if it dies.
#pragma once

namespace sol::worker {

// A pipe that nothing is written to. Its other end closes when the daemon dies.
inline constexpr int kLifeline = 0;
// A Setup comes first, and then Tasks.
inline constexpr int kSocket = 3;
inline constexpr int kProgram = 4;
inline constexpr int kPlugin = 5;

}  // namespace sol::worker
