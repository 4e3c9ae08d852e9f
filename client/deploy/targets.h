// What a library is made for.
#pragma once

#include "client/place.h"

namespace sol::deploy {

struct Destination {
  std::string devices;  // Names and targets between commas. A target may have several architectures, between pluses.
  std::string system;   // By default, what the devices imply, or else this machine's.
  std::string via;
  unsigned index = 0;
  unsigned threads = 0;
};

struct Targets {
  std::string system;
  std::vector<client::Place> places;  // In the order in which the library tries them.
};

// With `extended`, this machine's processor keeps the extensions that it has beyond its architecture.
Targets targetsFor(const Destination& destination, bool extended, const client::Observer& observer);

}  // namespace sol::deploy
