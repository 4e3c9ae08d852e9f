#include "client/plans/place.h"

#include <charconv>

#include "client/remote/remote.h"
#include "runtime/host/processor.h"
#include "sdk/schemas/device.capnp.h"
#include "sdk/wire.h"
#include "support/host/device_queue.h"
#include "support/host/installation.h"
#include "support/host/plugin_library.h"
#include "support/os/cores.h"

namespace sol::client {
namespace {

// Null unless a runtime of that name lists its devices.
const SolRuntimePlugin* driverOf(const std::string& device) {
  std::filesystem::path path;
  try {
    if (device.find('/') == std::string::npos) path = runtimePath(device);
  } catch (const Error&) {
    return nullptr;
  }
  const SolRuntimePlugin* runtime = path.empty() ? nullptr : &loadRuntime(path);
  return runtime != nullptr && hasOwnMemory(*runtime) ? runtime : nullptr;
}

}  // namespace

// OMP_NUM_THREADS may list a number for each level.
unsigned defaultThreads() {
  const std::string asked = environment("OMP_NUM_THREADS");
  unsigned count = 0;
  std::from_chars(asked.data(), asked.data() + asked.size(), count);
  return count > 0 ? count : usableCores();
}

std::optional<std::vector<LocalDevice>> localDevices(const std::string& runtime) {
  const SolRuntimePlugin* driver = driverOf(runtime);
  if (driver == nullptr) return std::nullopt;
  const Decoded<wire::Description> survey(surveyDevices(*driver));
  std::vector<LocalDevice> found;
  for (const auto device : survey->getDevices())
    found.push_back({device.getModel(), device.getArchitecture(), device.getUnavailable(), device.getUuid()});
  return found;
}

Place findPlace(const std::string& device, unsigned index, unsigned threads, const std::string& via,
                const Waiting& waiting) {
  if (!via.empty()) {
    const Remote& remote = Remote::reach({via, device, index, threads}, waiting);
    return {.device = remote.target(), .threads = remote.threads(), .remote = remote.number()};
  }
  const std::string family = device.substr(0, device.find(':'));
  const SolRuntimePlugin* driver = driverOf(family);
  Place place{.device = device == sol_processor_family() ? "cpu" : device, .index = index};
  if (driver == nullptr) place.threads = threads > 0 ? threads : defaultThreads();
  if (driver == nullptr || family != device) return place;
  const std::vector<LocalDevice> devices = localDevices(family).value_or(std::vector<LocalDevice>());
  if (index >= devices.size()) fail(SOL_UNAVAILABLE, "there is no {} device {}", device, index);
  const LocalDevice& found = devices[index];
  if (!found.unavailable.empty()) fail(SOL_UNAVAILABLE, "{}: {}", device, found.unavailable);
  place.device += ":" + found.architecture;
  place.gpu = found.uuid;
  for (const LocalDevice& other : devices) {
    if (other.uuid != found.uuid) place.gpu += " " + other.uuid;
  }
  return place;
}

}  // namespace sol::client
