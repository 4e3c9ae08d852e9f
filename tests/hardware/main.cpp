// sol-hardware: runs whole networks on a device against PyTorch's stored results, and times tuned kernels there.
#include <CLI/CLI.hpp>
#include <chrono>
#include <fstream>
#include <nlohmann/json.hpp>

#include "ir/library/functions.h"
#include "ir/serialize.h"
#include "sdk/conformance/convolutions.h"
#include "sdk/conformance/networks.h"
#include "sdk/conformance/rig.h"
#include "sdk/determinism.h"
#include "sdk/installation.h"
#include "sdk/text.h"
#include "tests/hardware/cudnn.h"

namespace {

using namespace sol;
using conformance::Rig;
using nlohmann::json;

constexpr int kSide = 28;
constexpr double kTolerance = 1e-3;
constexpr const char* kLibrary = "library=1";

// As in bundle.py, so that no weights need be stored. From -1 to 1.
double noise(uint32_t tensor, uint32_t position) {
  uint32_t x = position * 0x9e3779b1U + tensor * 0x85ebca6bU;
  x = (x ^ x >> 15U) * 0x2c1b3c6dU;
  return static_cast<double>((x ^ x >> 13U) & 0xffffU) / 0x8000 - 1;
}

ir::Tensor tensorOf(const ir::Type& type, const std::function<double(uint32_t)>& element) {
  ir::Tensor tensor;
  for (const ir::Size& size : type.shape) tensor.shape.push_back(size.constant());
  const int64_t count = product(type.shape).constant();
  tensor.elements.reserve(count);
  for (uint32_t i = 0; i < count; ++i) tensor.elements.push_back(ir::Scalar::ofReal(type.dtype, element(i)));
  return tensor;
}

// Empty if the device agrees.
std::string runNetwork(const Rig& rig, const json& network) try {
  const std::string trace = network.at("trace");
  const ir::Graph graph = ir::fromBytes(
      callPlugin(loadFramework(pluginFolders().front() / "sol_framework_pytorch.so").parse, borrow(trace)));
  std::vector<ir::Tensor> inputs;
  for (const json& input : network.at("inputs")) {
    const auto number = static_cast<uint32_t>(inputs.size());
    const double mean = input.value("mean", 0.0);
    const double spread = input.value("spread", 0.0);
    inputs.push_back(tensorOf(graph[graph.inputs().at(number).node].type, [&](uint32_t i) {
      return input.is_object() && input.contains("values") ? input["values"][i].get<double>()
                                                           : mean + spread * noise(number, i);
    }));
  }
  const std::vector wanted{tensorOf(graph[graph.outputs().front().node].type,
                                    [&](uint32_t i) { return network.at("result").at(i).get<double>(); })};
  const conformance::Built built = rig.build(graph, {}, 0);
  return difference(rig.run(built, rig.load(built), inputs, {}), wanted, kTolerance);
} catch (...) {
  return currentError().what();
}

struct Problem {
  std::string name;
  ir::Graph graph;
  double operations;
  unsigned determinism;
  double librarySeconds = 0;  // If the library is not among the schedules.
};

Problem matmul(DType dtype, unsigned determinism, int64_t batch, int64_t side) {
  ir::Graph graph;
  const auto operand = [&] { return cast(addInput(graph, dtype, {batch, side, side}), DType::F32); };
  addOutput(make(ir::Op::Matmul, {operand(), operand()}));
  return {fmt::format("matmul {} x {}^3, {}", batch, side, determinism == 0 ? nameOf(dtype) : "tf32"), graph,
          2.0 * static_cast<double>(batch * side * side * side), determinism};
}

Problem convolution(DType dtype, unsigned determinism, int64_t batch, int64_t channels) {
  ir::Graph graph;
  const ir::Value picture{&graph, graph.addInput({dtype, {batch, channels, kSide, kSide}}, {0, 2, 3, 1})};
  const ir::Value weights{&graph, graph.addInput({dtype, {channels, channels, 3, 3}}, {0, 2, 3, 1})};
  graph.addOutput(
      convolve(cast(picture, DType::F32), cast(weights, DType::F32), {{3, 3}, {1, 1}, {1, 1}, {1, 1}}, 1).id,
      {0, 2, 3, 1});
  return {fmt::format("3 x 3 convolution {} x {} x 28 x 28, {}", batch, channels,
                      determinism == 0 ? nameOf(dtype) : "tf32"),
          graph, 18.0 * static_cast<double>(batch * channels * channels * kSide * kSide), determinism};
}

// Goes from a schedule to its fastest neighbour, until none is faster or the time is over.
void benchmark(const Rig& rig, const Problem& problem, double budget) {
  const std::vector<ir::Tensor> inputs = randomInputs(problem.graph, {}, 0);
  std::map<std::string, double> speeds;
  std::vector<std::string> rivals;
  const auto measure = [&](const std::string& schedule) {
    const auto choose = [&](const ir::Kernel& kernel, const std::vector<int64_t>& sizes, int /*number*/) {
      if (auto near =
              rig.rivalsOf(kernel, sizes, problem.determinism, schedule, wire::SchedulesRequest::Reach::NEIGHBOURS);
          !near.empty())
        rivals = near;
      return schedule;
    };
    try {
      speeds[schedule] = problem.operations /
                         rig.secondsOf(rig.build(problem.graph, {}, problem.determinism, choose, {}), inputs, {}) / 1e9;
    } catch (const Error&) {  // A rival may be too much for the driver.
      if (schedule.empty()) throw;
      speeds[schedule] = 0;
    }
  };
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(budget);
  std::string best;
  measure(best);
  double library = problem.librarySeconds > 0 ? problem.operations / problem.librarySeconds / 1e9 : 0;
  for (std::vector<std::string> round = rivals; !round.empty();) {
    for (const std::string& rival : std::exchange(round, {})) {
      const bool isLibrary = rival.find(kLibrary) != std::string::npos;
      if (speeds.contains(rival) || (isLibrary ? library > 0 : std::chrono::steady_clock::now() > end)) continue;
      measure(rival);
      if (isLibrary) library = speeds[rival];
      if (!isLibrary && speeds[rival] > speeds[best]) std::tie(best, round) = std::tie(rival, rivals);
    }
  }
  const std::string beside = library == 0 ? ""
                                          : fmt::format("; the vendor's library {:.0f}, so {:.0f}% of it", library,
                                                        100 * speeds[best] / library);
  fmt::print("{}: {:.0f} GFLOP/s by default, {:.0f} tuned [{}]{}\n", problem.name, speeds[""], speeds[best], best,
             beside);
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Runs whole networks and a benchmark on a device.");
  std::string plugin;
  std::string file;
  conformance::Setup setup;
  double budget = 10;
  int scale = 32;
  app.add_option("PLUGIN", plugin)->required();
  app.add_option("--networks", file, "What bundle.py has stored")->check(CLI::ExistingFile);
  app.add_option("--index", setup.index, "Which of the plugin's devices");
  app.add_option("--options", setup.compilerOptions, "The plugin's compiler options");
  app.add_option("--seconds", budget, "Of tuning for each kernel")->capture_default_str();
  app.add_option("--scale", scale, "Of the benchmark's sizes; 0 leaves it out")
      ->check(CLI::Range(0, 64))
      ->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  setup.plugin = conformance::pluginNamed(plugin);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const Rig rig(setup);
  bool failed = false;
  for (const json& network : file.empty() ? json::array() : json::parse(std::ifstream(file))) {
    const std::string found = runNetwork(rig, network);
    fmt::print("{}: {}\n", network.value("name", ""), found.empty() ? "agrees with PyTorch" : printable(found));
    failed = failed || !found.empty();
  }
  for (const auto& [dtype, flags] :
       {std::pair(DType::F32, 0U), {DType::F32, kGemmTf32 | kConvTf32}, {DType::F16, 0U}}) {
    if (scale == 0) break;
    benchmark(rig, matmul(dtype, flags, std::max(scale / 4, 1), int64_t{32} * scale), budget);
    Problem windows = convolution(dtype, flags, scale, int64_t{4} * scale);
    if (plugin == "nvidia") {
      windows.librarySeconds =
          testing::secondsInCudnn({dtype, flags != 0, scale, 4 * scale, kSide}, static_cast<int>(setup.index));
    }
    benchmark(rig, windows, budget);
  }
  return failed ? 1 : 0;
} catch (...) {
  std::fprintf(stderr, "sol-hardware: %s\n", printable(currentError().what()).c_str());
  return 1;
}
