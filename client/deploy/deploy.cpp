#include "client/deploy/deploy.h"

#include <sys/mman.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "client/deploy/folder.h"
#include "client/deploy/quantized.h"
#include "client/deploy/sources.h"
#include "client/remote/runtime_files.h"
#include "runtime/deployed/tables.h"
#include "support/host/installation.h"
#include "support/os/process.h"
#include "support/text/text.h"

namespace sol::deploy {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

client::NetworkRequest requestFor(const FrozenModel& frozen) {
  client::NetworkRequest request{frozen.model};
  for (uint32_t i = 0; i < frozen.sources.size(); ++i) {
    const std::vector<int64_t>& shape = frozen.source(i).array.shape;
    request.dimensions.insert(request.dimensions.end(), shape.begin(), shape.end());
    if (frozen.isWeight(i)) request.frozen.push_back(i);
  }
  return request;
}

// With a quantizing precision, it first adds the small weights to the module.
std::vector<Version> compileVersions(Module& module, const Targets& targets, client::PlanSource& given) {
  client::CompileRequest settings = given.settings();
  const bool quantizes = settings.precision.quantizes();
  settings.precision.purpose = client::Precision::Purpose::Import;
  client::PlanSource imports(settings, given.observer());
  client::PlanSource& plans = quantizes ? imports : given;
  std::vector<client::NetworkRequest> requests;
  for (Method& method : module.methods) {
    for (FrozenModel& frozen : method.plans) {
      requests.push_back(requestFor(frozen));
      if (quantizes) addQuantizedWeights(frozen, requests.back(), plans);
    }
  }
  std::vector<Version> versions;
  for (const client::Place& place : targets.places) {
    versions.push_back({place.device});
    for (size_t i = 0; const FrozenModel* frozen : module.plans())
      versions.back().plans.push_back(compiledPlanOf(*frozen, plans.compile(requests[i++], place).executable));
  }
  return versions;
}

// The weights that no version reads, because it has their codes.
std::set<const Tensor*> replacedWeights(const std::vector<Version>& versions) {
  std::set<const Tensor*> replaced;
  std::set<const Tensor*> read;
  for (const Version& version : versions) {
    for (const CompiledPlan& compiled : version.plans) {
      for (int32_t i = 0; i < compiled.plan.inputs(); ++i) {
        if (compiled.frozen.isWeight(i)) (compiled.reads(i) ? read : replaced).insert(&compiled.frozen.source(i));
      }
    }
  }
  std::erase_if(replaced, [&](const Tensor* weight) { return read.contains(weight); });
  return replaced;
}

Operands operandsOf(const Module& module, const client::Precision& precision) {
  const auto holdsCodes = [](const Tensor& weight) {
    return (weight.array.dtype == DType::I8 || weight.array.dtype == DType::U8) && weight.array.shape.size() > 1;
  };
  const auto hasCodes = [&](const FrozenModel* plan) { return std::ranges::any_of(plan->weights, holdsCodes); };
  if (precision.quantizes() || std::ranges::any_of(module.plans(), hasCodes)) return Operands::Codes;
  return precision.dtype == "bfloat16" ? Operands::BFloats : Operands::Floats;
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
  const fs::path source = client::runtimeFolder() / "source";
  const std::string& runtime = sources.tables.runtime;
  if (!runtime.empty() && !fs::exists(source / "runtimes" / (runtime + ".cmake")))
    fail(SOL_UNSUPPORTED, "the {} runtime cannot be built for {}", runtime, sources.system);
  const fs::path project = sources.name + "_project";
  for (const auto& entry : fs::recursive_directory_iterator(source)) {
    if (entry.is_regular_file())
      folder.add(project / entry.path().lexically_relative(source)).write(client::contentsOf(entry.path()));
  }
  folder.add(project / "model.o").write(pack(sources, {"object"}));
  folder.add(project / "model.cmake").write(sources.project());
}

// False if this installation lacks a part for that system.
bool addLibrary(Folder& folder, const Sources& sources, const std::string& runtimeFile) {
  const std::string& runtime = sources.tables.runtime;
  const auto archive = client::runtimeFileFor(sources.system, "libsol_runtime.a");
  const auto half = runtime.empty() ? std::nullopt : client::runtimeHalf(sources.system, runtime);
  if (!archive || (!runtime.empty() && !half)) return false;
  const std::string bytes =
      sources.isStatic ? pack(sources, {"static", *archive}) : pack(sources, {"shared", *archive, sources.library()});
  folder.add(sources.library(), sources.isStatic ? 0666 : 0777).write(bytes);
  if (half) folder.add(runtimeFile, 0777).write(client::contentsOf(*half));
  return true;
}

// The licences of the third-party code in a deployment. A project includes the sources of the runtime halves too.
std::string notices(bool withRuntime) {
  return client::contentsOf(client::runtimeFolder() / (withRuntime ? "runtime_notices.txt" : "notices.txt"));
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

Json describeInterface(const std::string& name, const Tables& tables) {
  Json interface = Json::object();
  for (const Signature& method : tables.methods) {
    const Json ports{{"inputs", describe(method.inputs)}, {"outputs", describe(method.outputs)}};
    if (method.name.empty()) {
      interface.update(ports);
    } else {
      interface["methods"].push_back({{"name", method.name}, {"prefix", prefixOf(name, method.name)}});
      interface["methods"].back().update(ports);
    }
  }
  if (!tables.state.empty()) interface["state"] = describe(tables.state);
  return interface;
}

void requireDistinctMethods(const std::string& name, const Module& module) {
  std::map<std::string, std::string> titles;
  for (const Method& method : module.methods) {
    const auto [other, isNew] = titles.try_emplace(prefixOf(name, method.name), method.name);
    if (isNew) continue;
    fail(SOL_INVALID, "the methods \"{}\" and \"{}\" would both be {}_run in C; rename one",
         printable(clipped(other->second, 64)), printable(clipped(method.name, 64)), other->first);
  }
}

}  // namespace

std::string deploy(Module module, const Options& options, client::PlanSource& plans) {
  const std::string name = nameInC(options.name);
  requireDistinctMethods(name, module);
  const std::string runtimeFile = fmt::format("lib{}_runtime.so", name);
  Folder folder(options.folder, name);
  const Targets targets =
      targetsFor(options.destination, operandsOf(module, plans.settings().precision), plans.observer());
  const std::vector<Version> versions = compileVersions(module, targets, plans);
  const SharedWeights shared(
      module, plans.settings().precision.quantizes() ? replacedWeights(versions) : std::set<const Tensor*>());
  const WeightsFile weights(name, shared.tensors());
  const Tables tables(name, module, shared, weights, versions, runtimeFile);
  Sources sources{name, targets.system, {}, options.isStatic, tables};
  for (const Version& version : versions) sources.targets.push_back(version.target);

  Json description{{"format", kDescriptionFormat}, {"version", SOL_DEPLOYED_FORMAT}, {"name", name},
                   {"title", options.name},        {"system", sources.system},       {"targets", sources.targets},
                   {"library", sources.library()}};
  if (!addLibrary(folder, sources, runtimeFile)) {
    addProject(folder, sources);
    description["project"] = name + "_project";
    if (plans.observer().notice) {
      plans.observer().notice(
          fmt::format("{} still has to be built for {}: see {}", sources.library(), sources.system,
                      (fs::path(options.folder) / (name + "_project") / "CMakeLists.txt").string()));
    }
  }
  if (!tables.runtime.empty()) description["runtime"] = runtimeFile;
  for (size_t i = 0; i < tables.archives.size(); ++i)
    folder.add(i == 0 ? name + "_kernels.a" : fmt::format("{}_kernels.{}.a", name, i)).write(tables.archives[i]);
  weights.writeTo(folder.add(name + ".safetensors"));
  folder.add(name + ".h").write(sources.header());
  folder.add(name + "_example.c").write(sources.example());
  folder.add(name + "Config.cmake").write(sources.package());
  folder.add(name + "_notices.txt").write(notices(!tables.runtime.empty() || description.contains("project")));
  description["weights"] = name + ".safetensors";
  description.update(describeInterface(name, tables));
  description["files"] = folder.checksums();
  const std::string text = description.dump(1, ' ', false, Json::error_handler_t::replace);
  folder.add(name + ".json").write(text + "\n");
  folder.finish();
  return text;
}

}  // namespace sol::deploy
