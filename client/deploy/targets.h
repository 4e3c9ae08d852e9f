// What a library is made for.
#pragma once

#include "client/plans/place.h"

namespace sol::deploy {

struct Destination {
  std::string devices;  // Comma-separated names and targets. A target may join several architectures with "+".
  std::string system;   // By default, what the devices imply, or else this machine's.
  std::string via;
  unsigned index = 0;
  unsigned threads = 0;
};

struct Targets {
  std::string system;
  std::vector<client::Place> places;  // In the order in which the library tries them.
};

// What a library multiplies. Any but plain floats gain from a processor's extensions.
enum class Operands : uint8_t { Floats, BFloats, Codes };

Targets targetsFor(const Destination& destination, Operands operands, const client::Observer& observer);

}  // namespace sol::deploy
