#include "client/solctl/models.h"

#include <algorithm>
#include <charconv>
#include <random>

#include "client/flow/network.h"
#include "client/offload.h"
#include "client/solctl/commands.h"
#include "client/solctl/npy.h"
#include "sdk/cores.h"
#include "sdk/determinism.h"
#include "sdk/installation.h"
#include "sdk/schemas/device.capnp.h"
#include "sdk/text.h"
#include "sdk/wire.h"

namespace sol::solctl {
namespace {

namespace fs = std::filesystem;
using flow::Array;

std::vector<int64_t> shapeIn(std::string_view text) {
  std::vector<int64_t> shape;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find_first_of(",x"));
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), shape.emplace_back());
    if (error != std::errc() || end != word.data() + word.size() || shape.back() < 0)
      fail(SOL_INVALID, "\"{}\" is not a shape, such as 1,3,224,224", text);
    rest.remove_prefix(std::min(word.size() + 1, rest.size()));
  }
  return shape;
}

// OMP_NUM_THREADS may list a number for each level.
unsigned defaultThreads() {
  const std::string asked = environment("OMP_NUM_THREADS");
  unsigned count = 0;
  std::from_chars(asked.data(), asked.data() + asked.size(), count);
  return count > 0 ? count : usableCores();
}

class Model {
 public:
  Model(const std::string& path, const ModelJob& job, const client::Manner& manner)
      : flow_(flow::Flow::open("onnx", path)), job_(job), inputs_(flow_->inputs.size()) {
    request_ = {.framework = flow_->framework,
                .name = printable(flow_->name),
                .threads = job.threads > 0 ? job.threads : defaultThreads(),
                .autotuning = job.autotuning,
                .budgetSeconds = job.budgetSeconds,
                .determinism = kConvNonDeterministic | kConvTf32};
    observer_.notice = manner.notice;
    chooseDevice();
    for (const auto* list : {&job.inputs, &job.files}) {
      for (const std::string& given : *list) {
        const auto [position, file] = claim(given);
        inputs_[position] = readNpy(file);
      }
    }
    real_ = std::ranges::all_of(inputs_, [](const Array& x) { return x.data != nullptr; });
    for (const std::string& given : job.shapes) {
      const auto [position, text] = claim(given);
      const size_t own = flow_->inputs.size();
      inputs_[position] = Array::zeros(
          position < own ? flow_->inputs[position].dtype : flow_->stored[live_[position - own]].array.dtype,
          shapeIn(text));
    }
  }

  // With real inputs, it can reach the plans that depend on values.
  Json compile() {
    for (size_t i = 0; i < flow_->inputs.size(); ++i) {
      if (!inputs_[i].data) inputs_[i] = exampleOf(flow_->inputs[i]);
    }
    const flow::Network network(flow_, live_, {});
    bool complete = network.compile(inputs_, planner());
    if (!complete && real_ && job_.device.find(':') == std::string::npos) {
      network.run(inputs_, planner());
      complete = true;
    }
    if (!complete && observer_.notice)
      observer_.notice(
          "some of the model's plans depend on its inputs' values, and are compiled when it runs; --input gives those");
    return report();
  }

  Json run() {
    for (size_t i = 0; i < flow_->inputs.size(); ++i) {
      const flow::Port& port = flow_->inputs[i];
      if (!inputs_[i].data)
        fail(SOL_INVALID, "the input \"{0}\" is missing; give {1} as --input \"{0}=FILE.npy\"", port.name, port.text());
    }
    const std::vector<Array> outputs = flow::Network(flow_, live_, {}).run(inputs_, planner());
    counters_["compiled_calls"] = 1;
    if (std::error_code error; fs::create_directories(job_.folder, error), error)
      fail(SOL_INVALID, "cannot make {}: {}", job_.folder, error.message());
    Json result = report();
    std::set<std::string> taken;
    for (size_t i = 0; i < outputs.size(); ++i) {
      std::string stem = flow_->outputs[i].substr(0, 200);
      const auto isOdd = [](unsigned char letter) {
        return std::isalnum(letter) == 0 && letter != '.' && letter != '-';
      };
      std::ranges::replace_if(stem, isOdd, '_');
      if (stem.empty() || stem[0] == '.' || stem[0] == '-') stem.insert(0, "_");
      while (!taken.insert(stem).second) stem += fmt::format("_{}", i);
      const fs::path file = fs::path(job_.folder) / (stem + ".npy");
      writeNpy(file, outputs[i]);
      result["outputs"].push_back({{"name", flow_->outputs[i]}, {"type", outputs[i].text()}, {"file", file.string()}});
    }
    return result;
  }

 private:
  void chooseDevice() {
    request_.device = job_.device == "x86" || job_.device == "arm64" ? "cpu" : job_.device;
    if (request_.device == "cpu") return;
    request_.threads = 1;
    if (request_.device.find(':') != std::string::npos) return;
    const Decoded<wire::Description> survey(surveyDevices(loadRuntime(runtimePath(job_.device))));
    if (job_.index >= survey->getDevices().size())
      fail(SOL_UNAVAILABLE, "there is no {} device {}", job_.device, job_.index);
    const auto device = survey->getDevices()[job_.index];
    if (device.getUnavailable().size() > 0)
      fail(SOL_UNAVAILABLE, "{}: {}", job_.device, viewOf(device.getUnavailable()));
    request_.device += fmt::format(":{}", viewOf(device.getArchitecture()));
    request_.card = device.getUuid();
  }

  // The input that NAME=REST names, or else the first that has no value yet; and the rest.
  std::pair<size_t, std::string> claim(const std::string& given) {
    const auto names = [&](const std::string& name) { return given.starts_with(name + "="); };
    const auto port = std::ranges::find_if(flow_->inputs, names, &flow::Port::name);
    const auto stored =
        std::ranges::find_if(flow_->stored, [&](const auto& each) { return each.optional && names(each.name); });
    if (port != flow_->inputs.end()) {
      if (inputs_[port - flow_->inputs.begin()].data) fail(SOL_INVALID, "the input \"{}\" is given twice", port->name);
      return {port - flow_->inputs.begin(), given.substr(port->name.size() + 1)};
    }
    if (stored != flow_->stored.end()) {
      live_.push_back(stored - flow_->stored.begin());
      inputs_.emplace_back();
      return {inputs_.size() - 1, given.substr(stored->name.size() + 1)};
    }
    const auto free = std::ranges::find_if(inputs_, [](const Array& x) { return !x.data; });
    if (std::error_code ignored;
        free != inputs_.end() && (given.find('=') == std::string::npos || fs::exists(given, ignored)))
      return {free - inputs_.begin(), given};
    std::vector<std::string> all;
    for (const flow::Port& each : flow_->inputs) all.push_back(fmt::format("\"{}\" ({})", each.name, each.text()));
    fail(SOL_INVALID, "no input is left for \"{}\"; the model has {}", given, fmt::join(all, ", "));
  }

  // A variable batch is 1. Any other variable size decides which schedules are tuned, so the user has to give it.
  static Array exampleOf(const flow::Port& port) {
    std::vector<int64_t> shape;
    for (const auto& [size, name] : port.shape.value_or(std::vector<flow::Port::Dimension>(2)))
      shape.push_back(size < 0 && shape.empty() ? 1 : size);
    if (std::ranges::count(shape, -1) == 0) return Array::zeros(port.dtype, shape);
    std::ranges::replace(shape, -1, 128);
    fail(SOL_INVALID, "the input \"{0}\" is {1}; give a typical shape, as in --shape \"{0}={2}\"", port.name,
         port.text(), fmt::join(shape, ","));
  }

  flow::Planner planner() {
    return {[this](const flow::PlanRequest& wanted) -> std::shared_ptr<client::Executable> {
              std::tie(request_.model, request_.dimensions, request_.frozen) =
                  std::tie(wanted.model, wanted.dimensions, wanted.frozen);
              const client::Compiled compiled = client::compile(request_, observer_);
              if (std::ranges::count(hashes_, compiled.hash) == 0) hashes_.push_back(compiled.hash);
              ++counters_[compiled.hit ? "network_hits" : "networks_compiled"];
              counters_["kernels_compiled"] += compiled.kernelsCompiled;
              counters_["kernel_hits"] += compiled.kernelHits;
              counters_["tuning_trials"] += compiled.tuningTrials;
              if (request_.device == "cpu") return std::make_shared<client::Executable>(compiled.executable);
              return std::make_shared<client::Offload>(compiled.executable, job_.index, wanted.frozen);
            },
            nullptr, std::random_device()()};
  }

  Json report() {
    Json result{{"model", flow_->name}, {"networks", hashes_}};
    for (const char* const name : {"compiled_calls", "eager_calls", "fallback_ops", "networks_compiled", "network_hits",
                                   "kernels_compiled", "kernel_hits", "tuning_trials"})
      result[name] = counters_[name];
    return result;
  }

  std::shared_ptr<flow::Flow> flow_;
  const ModelJob& job_;
  std::vector<Array> inputs_;
  std::vector<size_t> live_;
  bool real_ = false;
  client::CompileRequest request_;
  client::Observer observer_;
  std::vector<std::string> hashes_;
  std::map<std::string, uint64_t> counters_;
};

std::string textOf(const Json& report) { return report.dump(-1, ' ', false, Json::error_handler_t::replace); }

}  // namespace

std::string compileModel(const std::string& path, const ModelJob& job, const client::Manner& manner) {
  return textOf(Model(path, job, manner).compile());
}

std::string runModel(const std::string& path, const ModelJob& job, const client::Manner& manner) {
  return textOf(Model(path, job, manner).run());
}

std::vector<std::string> hashesOf(const std::string& subject, const ModelJob& job, const client::Manner& manner) {
  std::error_code ignored;
  if (subject.find_first_of("./") == std::string::npos && !fs::is_regular_file(subject, ignored)) return {subject};
  return Model(subject, job, manner).compile().at("networks");
}

}  // namespace sol::solctl
