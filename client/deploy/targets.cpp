#include "client/deploy/targets.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "client/remote/remote.h"
#include "client/remote/runtime_files.h"
#include "runtime/host/processor.h"
#include "sdk/error.h"
#include "support/text/text.h"

namespace sol::deploy {
namespace {

using client::findPlace;
using client::isProcessor;
using client::Place;

constexpr auto kSystems = std::to_array<std::string_view>({"x86_64-linux", "aarch64-linux", "android"});
constexpr auto kBestFirst =
    std::to_array<std::string_view>({"x86:avx512-vnni", "x86:avx2-vnni", "x86:avx512", "x86:avx2", "arm64:i8mm",
                                     "arm64:dotprod", "arm64:sve512", "arm64:sve", "arm64:sve128"});
// The default for a different kind of machine, whose core count is unknown.
constexpr unsigned kUsualThreads = 4;

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
    std::erase(part, ' ');
    if (!part.empty()) parts.push_back(part);
  }
  return parts;
}

std::vector<std::string> devicesIn(const std::string& text) {
  std::vector<std::string> devices;
  for (const std::string& part : split(text, ',')) {
    const size_t start = part.find(':') + 1;
    for (const std::string& architecture : split(part.substr(start), '+'))
      devices.push_back(part.substr(0, start) + architecture);
  }
  if (devices.empty()) fail(SOL_INVALID, "\"{}\" names no device", printable(clipped(text, 64)));
  return devices;
}

std::vector<std::string> namedTargets(const client::Observer& observer) {
  std::vector<std::string> all;
  for (const auto& plugin : nlohmann::json::parse(client::report(client::Topic::Plugins, {.notice = observer.notice})))
    std::ranges::move(split(plugin.value("targets", ""), ' '), std::back_inserter(all));
  return all;
}

// The system that a device implies. Empty if it implies none.
std::string systemOf(const std::string& device) {
  return device == "arm64:android"     ? "android"
         : device.starts_with("arm64") ? "aarch64-linux"
         : device.starts_with("x86")   ? "x86_64-linux"
                                       : "";
}

std::string chooseSystem(const Destination& destination, const std::vector<std::string>& devices,
                         const Waiting& waiting) {
  std::string system = destination.system;
  if (!system.empty() && std::ranges::count(kSystems, system) == 0)
    fail(SOL_INVALID, "there is no system \"{}\"; did you mean \"{}\"?", printable(clipped(system, 64)),
         nearestWord(clipped(system, 64), kSystems));
  if (system.empty() && std::ranges::count(devices, "arm64:android") > 0) system = "android";
  if (system.empty() && !destination.via.empty())
    system = client::Remote::reach({destination.via, devices.front(), destination.index, destination.threads}, waiting)
                 .system();
  for (const std::string& device : devices) {
    const std::string own =
        system == "android" && (device == "arm64" || device == "arm64:neon") ? system : systemOf(device);
    if (system.empty()) system = own;
    if (!own.empty() && own != system)
      fail(SOL_INVALID, "{} cannot be part of a library for {}", printable(device), printable(system));
  }
  if (!system.empty() && std::ranges::count(kSystems, system) == 0)
    fail(SOL_UNSUPPORTED, "the runner's system is unknown");
  return system.empty() ? SOL_SYSTEM : system;
}

// A library for "x86" is for such machines in general, and one for "cpu" for machines like this one.
std::vector<std::string> spelledOut(const std::string& device, const std::string& system, bool remote,
                                    Operands operands) {
  const bool hasCodes = operands == Operands::Codes;
  if (isProcessor(device) && system == "android") return {"arm64:android"};
  if (!isProcessor(device) || remote || device.find(':') != std::string::npos) return {device};
  const bool here = device == "cpu" && system == SOL_SYSTEM;
  if (here && operands != Operands::Floats) return {device};
  if (system == "aarch64-linux" && hasCodes) return {"arm64:i8mm", "arm64:dotprod", "arm64:neon"};
  if (system == "aarch64-linux") return {"arm64:neon"};
  if (hasCodes) return {"x86:avx512-vnni", "x86:avx2-vnni", "x86:avx2"};
  const char* own = here ? sol_processor_architecture() : nullptr;
  return own != nullptr ? std::vector{fmt::format("x86:{}", own)} : std::vector<std::string>{"x86:avx512", "x86:avx2"};
}

Place placeOf(const std::string& device, const Destination& destination, const std::string& system,
              const client::Observer& observer) {
  const bool foreign = system != SOL_SYSTEM && destination.via.empty();
  const unsigned threads = destination.threads == 0 && foreign ? kUsualThreads : destination.threads;
  if (!destination.via.empty() || device == "cpu")
    return findPlace(device, isProcessor(device) ? 0 : destination.index, threads, destination.via, observer.waiting);
  std::vector<std::string> named = namedTargets(observer);
  if (device.find(':') != std::string::npos) {
    if (!named.empty() && std::ranges::count(named, device) == 0) {
      fail(SOL_INVALID, "there is no target \"{}\"; did you mean \"{}\"? `solctl plugins` lists them",
           printable(clipped(device, 64)),
           nearestWord(clipped(device, 64), std::vector<std::string_view>(named.begin(), named.end())));
    }
    return findPlace(device, 0, threads, "");
  }
  std::erase_if(named, [&](const std::string& target) { return !target.starts_with(device + ":"); });
  std::string absence =
      fmt::format("this machine's {} device says nothing about one under {}", printable(device), system);
  try {
    if (!foreign) return findPlace(device, destination.index, threads, "");
  } catch (const Error& error) {
    absence = error.what();
  }
  if (named.size() != 1)
    fail(SOL_UNAVAILABLE, "{}{}{}", absence, named.empty() ? "" : "; name one of ", fmt::join(named, ", "));
  if (observer.notice) observer.notice(fmt::format("{}; it is compiled for {} all the same", absence, named.front()));
  return findPlace(named.front(), 0, threads, "");
}

}  // namespace

Targets targetsFor(const Destination& destination, Operands operands, const client::Observer& observer) {
  const std::vector<std::string> devices = devicesIn(destination.devices);
  Targets targets{chooseSystem(destination, devices, observer.waiting)};
  for (const std::string& each : devices) {
    for (const std::string& device : spelledOut(each, targets.system, !destination.via.empty(), operands)) {
      Place place = placeOf(device, destination, targets.system, observer);
      if (std::ranges::count(targets.places, place.device, &Place::device) == 0)
        targets.places.push_back(std::move(place));
    }
  }
  std::ranges::stable_sort(targets.places, {}, [](const Place& place) {
    return isProcessor(place.device) ? std::ranges::find(kBestFirst, place.device) - kBestFirst.begin() : -1;
  });
  return targets;
}

}  // namespace sol::deploy
