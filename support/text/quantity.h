// Sizes and durations as people write them. Letter case and spaces do not matter.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace sol {

// "4096", "10G", "10 GiB" or "1.5GB". A bare letter is a power of 1024, as it is to df and systemd.
uint64_t parseBytes(std::string_view text);

// "90", "90s", "5 min", "2h" or "30 days".
double parseSeconds(std::string_view text);

// Both functions round to about three digits.
std::string bytesText(uint64_t bytes);
std::string secondsText(double seconds);

}  // namespace sol
