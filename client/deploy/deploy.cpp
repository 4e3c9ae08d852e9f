#include "client/deploy/deploy.h"

#include <sys/mman.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "client/deploy/folder.h"
#include "client/deploy/sources.h"
#include "client/kit.h"
#include "kit/program.h"
#include "sdk/installation.h"
#include "sdk/process.h"

namespace sol::deploy {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

std::vector<Version> compileVersions(const Network& network, const Targets& targets, client::PlanSource& plans) {
  flow::PlanRequest request{network.model};
  for (uint32_t i = 0; i < network.sources.size(); ++i) {
    const std::vector<int64_t>& shape = network.source(i).array.shape;
    request.dimensions.insert(request.dimensions.end(), shape.begin(), shape.end());
    if (network.sources[i] >= network.inputs.size()) request.frozen.push_back(i);
  }
  std::vector<Version> versions;
  versions.reserve(targets.places.size());
  for (const client::Place& place : targets.places)
    versions.push_back({place.device, plans.compile(request, place).executable});
  return versions;
}

std::string pack(const Sources& sources, std::vector<std::string> words) {
  const Descriptor module = sealedFile(sources.exports());
  const Descriptor file(memfd_create("library", MFD_CLOEXEC));
  const Descriptor complaints(memfd_create("complaints", MFD_CLOEXEC));
  if (!file || !complaints) failSystem("cannot make the library");
  words.insert(words.begin(), programPath("sol-pack"));
  const int status =
      reap(spawn({words,
                  passedVariables(),
                  {{module.get(), STDIN_FILENO}, {file.get(), STDOUT_FILENO}, {complaints.get(), STDERR_FILENO}}}));
  std::string bytes = readWhole(file);
  if (status != 0 || bytes.empty()) fail(SOL_INTERNAL, "cannot make the library: {}", readWhole(complaints));
  return bytes;
}

void addProject(Folder& folder, const Sources& sources) {
  const fs::path kit = client::kitFolder() / "source";
  const std::string& runtime = sources.program.runtime;
  if (!runtime.empty() && !fs::exists(kit / "runtimes" / (runtime + ".cmake")))
    fail(SOL_UNSUPPORTED, "the {} runtime cannot be built for {}", runtime, sources.system);
  const fs::path project = sources.name + "_project";
  for (const auto& entry : fs::recursive_directory_iterator(kit)) {
    if (entry.is_regular_file())
      folder.add(project / entry.path().lexically_relative(kit)).write(client::contentsOf(entry.path()));
  }
  folder.add(project / "model.o").write(pack(sources, {"object"}));
  folder.add(project / "model.cmake").write(sources.project());
}

// False if this installation lacks a part for that system.
bool addLibrary(Folder& folder, const Sources& sources, const std::string& runtimeFile) {
  const std::string& runtime = sources.program.runtime;
  const auto kit = client::kitFile(sources.system, "libsol_kit.a");
  const auto half = runtime.empty() ? std::nullopt : client::runtimeHalf(sources.system, runtime);
  if (!kit || (!runtime.empty() && !half)) return false;
  const std::string bytes =
      sources.isStatic ? pack(sources, {"static", *kit}) : pack(sources, {"shared", *kit, sources.library()});
  folder.add(sources.library(), sources.isStatic ? 0666 : 0777).write(bytes);
  if (half) folder.add(runtimeFile, 0777).write(client::contentsOf(*half));
  return true;
}

// The licences of the code of others that a deployment holds. A project has the sources of the runtime halves too.
std::string notices(bool withRuntime) {
  return client::contentsOf(client::kitFolder() / (withRuntime ? "runtime_notices.txt" : "notices.txt"));
}

Json describe(const std::vector<Port>& ports) {
  Json list = Json::array();
  for (const Port& port : ports) {
    Json shape = Json::array();
    for (const std::string& size : port.shape)
      shape.push_back(std::isdigit(size.front()) != 0 ? Json(std::stoll(size)) : Json(size));
    list.push_back({{"name", port.name}, {"dtype", longNameOf(port.dtype)}, {"shape", shape}});
  }
  return list;
}

}  // namespace

std::string deploy(const Network& network, const Order& order, client::PlanSource& plans) {
  const std::string name = nameInC(order.name);
  const std::string runtimeFile = fmt::format("lib{}_runtime.so", name);
  Folder folder(order.folder, name);
  const Targets targets =
      targetsFor(order.destination, plans.settings().precision.dtype == "bfloat16", plans.observer());
  const std::vector<Version> versions = compileVersions(network, targets, plans);
  const WeightsFile weights(name, network.weights);
  const Program program(name, network, weights, versions, runtimeFile);
  Sources sources{name, targets.system, {}, order.isStatic, program};
  for (const Version& version : versions) sources.targets.push_back(version.target);

  Json description{{"format", kDescriptionFormat}, {"version", SOL_DEPLOYED_FORMAT}, {"name", name},
                   {"title", order.name},          {"system", sources.system},       {"targets", sources.targets},
                   {"library", sources.library()}};
  if (!addLibrary(folder, sources, runtimeFile)) {
    addProject(folder, sources);
    description["project"] = name + "_project";
    if (plans.observer().notice) {
      plans.observer().notice(fmt::format("{} still has to be built for {}: see {}", sources.library(), sources.system,
                                          (fs::path(order.folder) / (name + "_project") / "CMakeLists.txt").string()));
    }
  }
  if (!program.runtime.empty()) description["runtime"] = runtimeFile;
  if (!program.objects.empty()) folder.add(name + "_kernels.a").write(program.objects);
  weights.writeTo(folder.add(name + ".safetensors"));
  folder.add(name + ".h").write(sources.header());
  folder.add(name + "_example.c").write(sources.example());
  folder.add(name + "Config.cmake").write(sources.package());
  folder.add(name + "_notices.txt").write(notices(!program.runtime.empty() || description.contains("project")));
  description.update({{"weights", name + ".safetensors"},
                      {"inputs", describe(program.inputs)},
                      {"outputs", describe(program.outputs)},
                      {"files", folder.checksums()}});
  const std::string text = description.dump(1, ' ', false, Json::error_handler_t::replace);
  folder.add(name + ".json").write(text + "\n");
  folder.finish();
  return text;
}

}  // namespace sol::deploy
