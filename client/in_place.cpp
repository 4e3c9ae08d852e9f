#include "client/in_place.h"

namespace sol::client {

Prepared InPlace::prepareIn(void* stream, const Sizes& sizes, std::span<void* const> inputs,
                            std::vector<std::string> names, Shelf& shelf) const {
  const auto lock = device().lock();
  device().queue().follow(stream);
  return prepare(sizes, std::move(names), [&](uint32_t input) { return inputs[input]; }, shelf);
}

bool InPlace::runIn(void* stream, size_t stage, const Sizes& sizes, std::span<void* const> addresses, void* arena,
                    std::vector<Timing>* timings, const Prepared* prepared) const {
  const auto lock = device().lock();
  device().queue().follow(stream);
  if (timings != nullptr) device().queue().finish();
  return runStage(stage, sizes, addresses, arena, timings, prepared);
}

}  // namespace sol::client
