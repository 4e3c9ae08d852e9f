// What a driver has built, kept for the user's next process.
//
// It is machine code that the daemon has never seen, so it stays out of the shared store, in a folder that only this
// user can enter. If there can be no such folder, nothing is kept.
#pragma once

#include <string>
#include <string_view>

namespace sol::gpu {

// Empty if it is missing or damaged.
std::string recall(std::string_view key);
// Stores an entry. Once in each process, it also evicts the least recently used ones if the folder is too large.
void remember(std::string_view key, std::string_view bytes);

}  // namespace sol::gpu
