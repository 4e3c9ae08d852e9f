// libcuda and NVML.
#include "tests/fakes/drivers/cuda.h"

#include <elf.h>
#include <nvml.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <bit>
#include <chrono>
#include <regex>

using namespace sol;
using namespace sol::testing;

struct CUctx_st {
  int card;
};

using Time = std::chrono::steady_clock::time_point;

struct CUevent_st {
  std::shared_ptr<std::optional<Time>> time;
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
  require(in.extra == nullptr, "a launch has parameters that this driver lacks");
  Function& function = nvidia().functionOf(in.func, currentCard());
  require(in.sharedMemBytes <= function.mostSharedBytes, "a launch has more shared memory than its function may");
  return {&function,
          {in.gridDimX, in.gridDimY, in.gridDimZ},
          {in.blockDimX, in.blockDimY, in.blockDimZ},
          packed(function, in.kernelParams)};
}

// A node's handle is its number.
Launch& nodeOf(std::vector<Launch>& nodes, CUgraphNode node) { return nodes.at(std::bit_cast<size_t>(node) - 1); }

// The real driver does not start unless it can listen on a socket of its own. This one also refuses to if it can
// connect to the socket that the setting "forbidden" names.
bool socketsBehave() {
  const auto addressOf = [](const std::string& name) {
    sockaddr_un address{.sun_family = AF_UNIX};
    name.copy(static_cast<char*>(address.sun_path), sizeof address.sun_path - 1);
    return address;
  };
  const Descriptor own(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  const Descriptor other(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_un name = addressOf('\0' + fmt::format("test-cuda-{}-{}", getpid(), own.get()));
  const sockaddr_un forbidden = addressOf(nvidia().setting("forbidden"));
  return bind(own.get(), reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0 && listen(own.get(), 1) == 0 &&
         connect(other.get(), reinterpret_cast<const sockaddr*>(&forbidden), sizeof forbidden) != 0;
}

// Returns the part of the image that has its names.
std::string admit(const char* image) {
  std::cmatch target;
  const bool cubin = std::strncmp(image, ELFMAG, SELFMAG) == 0;
  const bool runs = cubin ? nvidia().setting("fault") != "old" &&
                                static_cast<uint8_t>(image[offsetof(Elf64_Ehdr, e_machine)]) == EM_CUDA
                          : std::regex_search(image, target, std::regex(R"(\.target sm_(\d+))")) &&
                                std::stoi(target[1]) <= capabilityOf(currentCard());
  if (!runs) throw Fault::Image;
  nvidia().note(cubin ? "loads cubin" : "loads ptx");
  Elf64_Ehdr header{};
  if (cubin) std::memcpy(&header, image, sizeof header);
  return cubin ? std::string(image, header.e_shoff) : image;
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
  if (!state().started && !socketsBehave()) return CUDA_ERROR_OPERATING_SYSTEM;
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
  return serve([] {
    nvidia().note("waits for the device");
    nvidia().synchronize(currentCard());
  });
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
  return serve([&] {
    nvidia().note(fmt::format("downloads {}", bytes));
    nvidia().copy(streamOf(stream), to, std::bit_cast<void*>(from), bytes, false, true);
  });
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
    const std::string admitted = emulated ? "" : admit(static_cast<const char*>(image));
    Function* const function = nvidia().load(currentCard(), std::move(emulated));
    function->image = admitted;
    *module = reinterpret_cast<CUmodule>(function);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return serve([&] {
    Function& only = nvidia().functionOf(module, currentCard());
    require(only.emulated ? std::string_view(name) == "run" : only.image.find(name) != std::string::npos,
            "a module has no such kernel");
    *function = reinterpret_cast<CUfunction>(&only);
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  return serve([&] {
    const int capability = capabilityOf(currentCard());
    const int kibibytes = capability < 80                         ? 64
                          : capability == 80                      ? 163
                          : capability == 90 || capability == 100 ? 227
                                                                  : 99;
    require(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= kibibytes * 1024,
            "a function cannot have that attribute");
    nvidia().functionOf(function, currentCard()).mostSharedBytes = value;
  });
}

// An event holds the time at which its stream has got to it.
CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return serve([&] { *event = new CUevent_st; });
}
CUresult cuEventDestroy(CUevent event) {
  return serve([&] { delete event; });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return serve([&] {
    event->time = std::make_shared<std::optional<Time>>();
    streamOf(stream).work.emplace_back([time = event->time] { *time = std::chrono::steady_clock::now(); });
    nvidia().note("records event");
  });
}

#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return serve([&] {
    const auto timeOf = [](CUevent event) { return event->time ? event->time->value_or(Time()) : Time(); };
    require(timeOf(start) != Time() && timeOf(end) != Time(), "an event has not happened");
    *milliseconds = std::chrono::duration<float, std::milli>(timeOf(end) - timeOf(start)).count();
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

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t* mode) {
  const bool isExclusive = nvidia().setting(fmt::format("state-{}", std::bit_cast<size_t>(device) - 1)) == "exclusive";
  *mode = isExclusive ? NVML_COMPUTEMODE_EXCLUSIVE_PROCESS : NVML_COMPUTEMODE_DEFAULT;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  const bool isFull = nvidia().setting(fmt::format("state-{}", std::bit_cast<size_t>(device) - 1)) == "full";
  memory->total = uint64_t{1} << 33U;
  memory->free = isFull ? 1U << 28U : memory->total;
  memory->used = memory->total - memory->free;
  return NVML_SUCCESS;
}
