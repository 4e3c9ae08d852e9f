#include "client/place.h"

#include <charconv>

#include "client/remote/remote.h"
#include "kit/processor.h"
#include "sdk/cores.h"
#include "sdk/installation.h"
#include "sdk/schemas/device.capnp.h"
#include "sdk/wire.h"

namespace sol::client {
namespace {

// OMP_NUM_THREADS may list a number for each level.
unsigned defaultThreads() {
  const std::string asked = environment("OMP_NUM_THREADS");
  unsigned count = 0;
  std::from_chars(asked.data(), asked.data() + asked.size(), count);
  return count > 0 ? count : usableCores();
}

// Null unless a runtime of that name lists its devices. The daemon knows the others.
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

Place Place::find(const std::string& device, unsigned index, unsigned threads, const std::string& via,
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
  const Decoded<wire::Description> survey(surveyDevices(*driver));
  if (index >= survey->getDevices().size()) fail(SOL_UNAVAILABLE, "there is no {} device {}", device, index);
  const auto found = survey->getDevices()[index];
  if (found.getUnavailable().size() > 0) fail(SOL_UNAVAILABLE, "{}: {}", device, viewOf(found.getUnavailable()));
  place.device += fmt::format(":{}", viewOf(found.getArchitecture()));
  place.card = found.getUuid();
  return place;
}

void Place::writeTo(CompileRequest& request) const {
  std::tie(request.device, request.threads, request.card, request.remote) = std::tie(device, threads, card, remote);
}

std::shared_ptr<Offload> Place::load(const Compiled& compiled, std::vector<uint32_t> frozen) const {
  return std::make_shared<Offload>(compiled.executable, remote.value_or(index), std::move(frozen),
                                   remote ? &remoteRuntime() : nullptr);
}

}  // namespace sol::client
