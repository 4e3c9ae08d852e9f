#include <algorithm>

#include "client/api/boundary.h"
#include "client/api/graph.h"

using namespace sol;
using api::attempt;
using api::given;

namespace {

constexpr double kUsualBudgetSeconds = 10;

client::CompileRequest settingsOf(const client::Model& model, const SolNetworkOptions& options) {
  client::CompileRequest settings = model.settings();
  settings.autotuning = options.no_autotuning == 0;
  settings.compile = options.no_compiling == 0;
  settings.budgetSeconds = options.budget_seconds == 0 ? kUsualBudgetSeconds : std::max(0.0, options.budget_seconds);
  return settings;
}

std::vector<program::Array> arraysOf(const DLTensor* tensors, size_t count,
                                     program::Array (*convert)(const DLTensor&)) {
  std::vector<program::Array> arrays(count);
  if (count > 0) std::transform(given(tensors, "the list of inputs"), tensors + count, arrays.begin(), convert);
  return arrays;
}

}  // namespace

struct SolNetwork {
  SolNetwork(client::Model read, const SolNetworkOptions& options)
      : model(std::move(read)),
        place(client::findPlace(options.device == nullptr ? "cpu" : options.device, options.index, options.threads,
                                options.via == nullptr ? "" : options.via)),
        plans(settingsOf(model, options), {}) {
    if (!model.program) return;
    network.emplace(model.program, std::vector<size_t>(), std::vector<bool>());
    outputs = model.program->outputs;
  }

  // The one plan of a model whose framework has no reader, and which is therefore not a Program.
  const client::Executable& whole(std::span<const program::Array> inputs) {
    const std::scoped_lock lock(mutex);
    if (plan) return *plan;
    plan = plans.load(client::requestFor(model, inputs), place);
    const size_t count = plan->plan().items(plan->plan().stages()[0].outputs).size();
    while (outputs.size() < count) outputs.push_back(fmt::format("output_{}", outputs.size()));
    return *plan;
  }

  const client::Model model;
  const client::Place place;
  client::PlanSource plans;
  std::optional<program::Runner> network;
  mutable std::mutex mutex;  // Guards the members below.
  std::shared_ptr<client::Executable> plan;
  std::vector<std::string> outputs;
};

SolStatus sol_network_create(const SolGraph* graph, const SolNetworkOptions* options, SolNetwork** network) {
  return attempt([&] {
    SolNetwork*& result = *given(network, "the place for the network");
    if (options != nullptr && options->struct_size < sizeof *options)
      fail(SOL_INVALID, "the options' struct_size is not sizeof(SolNetworkOptions)");
    result = new SolNetwork(given(graph, "the graph")->model(), options == nullptr ? SolNetworkOptions() : *options);
  });
}

void sol_network_free(SolNetwork* network) { delete network; }

const char* sol_network_input_name(const SolNetwork* network, size_t number) {
  const bool known = network != nullptr && network->model.program && number < network->model.program->inputs.size();
  return known ? network->model.program->inputs[number].name.c_str() : nullptr;
}

const char* sol_network_output_name(const SolNetwork* network, size_t number) {
  if (network == nullptr) return nullptr;
  const std::scoped_lock lock(network->mutex);
  return number < network->outputs.size() ? network->outputs[number].c_str() : nullptr;
}

SolStatus sol_network_compile(SolNetwork* network, const DLTensor* inputs, size_t inputCount) {
  return attempt([&] {
    SolNetwork& own = *given(network, "the network");
    const std::vector<program::Array> arrays = arraysOf(inputs, inputCount, api::zerosLike);
    if (own.network) own.network->compile(arrays, program::Planner::of(own.plans, own.place));
    if (!own.network) own.whole(arrays);
  });
}

SolStatus sol_network_run(SolNetwork* network, const DLTensor* inputs, size_t inputCount, DLManagedTensor** outputs,
                          size_t outputCount) {
  return attempt([&] {
    SolNetwork& own = *given(network, "the network");
    given(outputs, "the place for the outputs");
    const std::vector<program::Array> arrays = arraysOf(inputs, inputCount, api::arrayOf);
    const std::vector<program::Array> results =
        own.network ? own.network->run(arrays, program::Planner::of(own.plans, own.place))
                    : client::runWhole(own.whole(arrays), arrays);
    if (results.size() != outputCount)
      fail(SOL_INVALID, "the model has {} outputs, and there is room for {}", results.size(), outputCount);
    std::ranges::transform(results, outputs, api::exported);
  });
}

int64_t sol_network_counter(const SolNetwork* network, const char* name) {
  if (network == nullptr || name == nullptr) return -1;
  for (const auto& [each, count] : network->plans.counters().list()) {
    if (each == name) return static_cast<int64_t>(count);
  }
  return -1;
}
