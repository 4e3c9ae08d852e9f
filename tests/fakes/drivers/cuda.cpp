// libcuda and NVML.
#include "tests/fakes/drivers/cuda.h"

#include <elf.h>
#include <nvml.h>

#include <bit>
#include <regex>

using namespace sol;
using namespace sol::testing;

struct CUctx_st {
  int card;
};

struct CUgraph_st {
  std::vector<Launch> nodes;
};

struct CUgraphExec_st {
  std::weak_ptr<CUgraph_st> definition;
  std::vector<Launch> nodes;
};

namespace {

struct State {
  bool started = false;
  std::map<int, CUctx_st> contexts;
  std::map<CUgraph, std::shared_ptr<CUgraph_st>> graphs;
};

State& state() {
  static auto* const own = new State;
  return *own;
}

std::vector<CUcontext>& stack() {
  static thread_local auto* const contexts = new std::vector<CUcontext>;
  return *contexts;
}

CUresult serve(const std::function<void()>& body) {
  return nvidia().serve<CUresult>({CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_NO_BINARY_FOR_GPU},
                                  [&] {
                                    require(state().started, "cuInit has not been called");
                                    body();
                                  });
}

int cardOf(CUdevice device) { return nvidia().visible().at(device); }
Stream& streamOf(CUstream handle) { return nvidia().streamOf(handle, currentCard()); }

Launch launchOf(const CUDA_KERNEL_NODE_PARAMS& in) {
  require(in.sharedMemBytes == 0 && in.extra == nullptr, "a launch has parameters that this driver lacks");
  Function& function = nvidia().functionOf(in.func, currentCard());
  return {&function,
          {in.gridDimX, in.gridDimY, in.gridDimZ},
          {in.blockDimX, in.blockDimY, in.blockDimZ},
          packed(function, in.kernelParams)};
}

// A node's handle is its number.
Launch& nodeOf(std::vector<Launch>& nodes, CUgraphNode node) { return nodes.at(std::bit_cast<size_t>(node) - 1); }

void admit(const char* image) {
  std::cmatch target;
  const bool cubin = std::strncmp(image, ELFMAG, SELFMAG) == 0;
  const bool runs = cubin ? nvidia().setting("fault") != "old" &&
                                static_cast<uint8_t>(image[offsetof(Elf64_Ehdr, e_machine)]) == EM_CUDA
                          : std::regex_search(image, target, std::regex(R"(\.target sm_(\d+))")) &&
                                std::stoi(target[1]) <= capabilityOf(currentCard());
  if (!runs) throw Fault::Image;
  nvidia().note(cubin ? "loads cubin" : "loads ptx");
}

}  // namespace

FakeGpus& sol::testing::nvidia() {
  static auto* const gpus = new FakeGpus("CUDA_VISIBLE_DEVICES");
  return *gpus;
}

int sol::testing::currentCard() {
  require(!stack().empty(), "no context is current");
  return stack().back()->card;
}

std::array<char, 16> sol::testing::uuidOf(int card) {
  return {'\xca', '\x4d', 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, static_cast<char>(card)};
}
int sol::testing::capabilityOf(int card) { return std::stoi(nvidia().architecture(card).substr(3)); }

CUresult cuInit(unsigned flags) {
  state().started = true;
  return nvidia().visible().empty() ? CUDA_ERROR_NO_DEVICE : serve([&] { require(flags == 0, "cuInit has flags"); });
}

CUresult cuGetErrorString(CUresult /*error*/, const char** words) {
  *words = "a test driver's error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return serve([&] { *count = static_cast<int>(nvidia().visible().size()); });
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return serve([&] { cardOf(*device = ordinal); });
}
CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return serve([&] { *uuid = std::bit_cast<CUuuid>(uuidOf(cardOf(device))); });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return serve([&] { std::snprintf(name, length, "Test %s", nvidia().architecture(cardOf(device)).c_str()); });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return serve([&] {
    const int capability = capabilityOf(cardOf(device));
    *value = std::map<int, int>{{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, capability / 10},
                                {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, capability % 10},
                                {CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, CU_COMPUTEMODE_DEFAULT}}
                 .at(which);
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return serve([&] {
    const auto [place, added] = state().contexts.emplace(cardOf(device), CUctx_st{cardOf(device)});
    if (added) nvidia().note(fmt::format("opens {}", cardOf(device)));
    *context = &place->second;
  });
}

// These two are for PyTorch.
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* /*flags*/, int* active) {
  *active = state().contexts.contains(cardOf(device)) ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = stack().empty() ? nullptr : stack().back();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return serve([&] { stack().push_back(&state().contexts.at(context->card)); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return serve([&] {
    *context = &state().contexts.at(currentCard());
    stack().pop_back();
  });
}

CUresult cuCtxSynchronize() {
  return serve([] { nvidia().synchronize(currentCard()); });
}

CUresult cuMemAlloc(CUdeviceptr* memory, size_t bytes) {
  return serve([&] { *memory = std::bit_cast<CUdeviceptr>(nvidia().allocate(currentCard(), bytes)); });
}

// It "may" wait for the device, so this one does not.
CUresult cuMemFree(CUdeviceptr memory) {
  return serve([&] {
    nvidia().requireMemory(currentCard(), std::bit_cast<void*>(memory), 0);
    nvidia().release(std::bit_cast<void*>(memory));
  });
}

// As if all the host's memory were pinned.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return serve([&] { nvidia().copy(streamOf(stream), std::bit_cast<void*>(to), from, bytes, true, false); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return serve([&] { nvidia().copy(streamOf(stream), to, std::bit_cast<void*>(from), bytes, false, true); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return serve([&] {
    require(flags == CU_STREAM_NON_BLOCKING, "a stream would wait for the framework's default stream");
    *stream = reinterpret_cast<CUstream>(nvidia().openStream(currentCard()));
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return serve([&] { nvidia().closeStream(&streamOf(stream)); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return serve([&] {
    if (!streamOf(stream).work.empty()) nvidia().note("waits");
    nvidia().synchronize(streamOf(stream));
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return serve(
      [&] { *status = streamOf(stream).capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE; });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return serve([&] {
    std::unique_ptr<EmulatedKernel> emulated = EmulatedKernel::load(image);
    if (!emulated) admit(static_cast<const char*>(image));
    *module = reinterpret_cast<CUmodule>(nvidia().load(currentCard(), std::move(emulated)));
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return serve([&] {
    require(std::string_view(name) == "run", "a module has no such kernel");
    *function = reinterpret_cast<CUfunction>(&nvidia().functionOf(module, currentCard()));
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return serve([&] { nvidia().unload(&nvidia().functionOf(module, currentCard())); });
}

CUresult cuLaunchKernel(CUfunction function, unsigned gridX, unsigned gridY, unsigned gridZ, unsigned blockX,
                        unsigned blockY, unsigned blockZ, unsigned sharedBytes, CUstream stream, void** parameters,
                        void** extra) {
  return serve([&] {
    nvidia().launch(streamOf(stream),
                    launchOf({function, gridX, gridY, gridZ, blockX, blockY, blockZ, sharedBytes, parameters, extra}));
  });
}

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  return serve([&] {
    require(flags == 0, "a graph has flags");
    const auto made = std::make_shared<CUgraph_st>();
    state().graphs[*graph = made.get()] = made;
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return serve([&] { require(state().graphs.erase(graph) == 1, "a graph does not exist"); });
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* parameters) {
  return serve([&] {
    std::vector<Launch>& nodes = state().graphs.at(graph)->nodes;
    require(nodes.empty() ? count == 0 : count == 1 && &nodeOf(nodes, *after) == &nodes.back(),
            "a node may run beside the one before it");
    nodes.push_back(launchOf(*parameters));
    *node = std::bit_cast<CUgraphNode>(nodes.size());
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  return serve([&] {
    *executable = new CUgraphExec_st{state().graphs.at(graph), graph->nodes};
    nvidia().note("makes graph");
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return serve([&] { delete executable; });
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* parameters) {
  return serve([&] {
    require(!executable->definition.expired(), "a node's graph has been destroyed");
    nodeOf(executable->nodes, node) = launchOf(*parameters);
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return serve([&] {
    require(!streamOf(stream).capturing, "a graph is launched while its stream is captured");
    for (const Launch& node : executable->nodes) nvidia().launch(streamOf(stream), node);
    nvidia().note("launches graph");
  });
}

nvmlReturn_t nvmlInit() { return NVML_SUCCESS; }

// A handle is the GPU's number, plus one.
nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* device) {
  if (!std::regex_match(uuid, std::regex("GPU-ca4d0000(-0000){3}-0{11}[0-9]"))) return NVML_ERROR_NOT_FOUND;
  *device = std::bit_cast<nvmlDevice_t>(static_cast<size_t>(std::string_view(uuid).back() - '0') + 1);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t* use) {
  use->gpu = std::stoi("0" + nvidia().setting(fmt::format("load-{}", std::bit_cast<size_t>(device) - 1)));
  return NVML_SUCCESS;
}
