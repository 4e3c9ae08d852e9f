// As much of CUDA's runtime library as PyTorch needs for tensors, streams and its allocator. It is preloaded, and has
// no kernels: tests/support/fake_cuda.py supplies those.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "tests/fakes/drivers/cuda.h"

using namespace sol;
using namespace sol::testing;

namespace {

int& device() {
  static thread_local int own = 0;
  return own;
}

// The runtime opens a device when it first needs to.
cudaError_t serve(const std::function<void(int card)>& body) {
  return nvidia().serve<cudaError_t>(
      {cudaErrorMemoryAllocation, cudaErrorIllegalAddress, cudaErrorNoKernelImageForDevice}, [&] {
        CUcontext context = nullptr;
        cuInit(0);
        cuDevicePrimaryCtxRetain(&context, device());
        body(nvidia().visible().at(device()));
      });
}

// What a stream has been given while it was captured.
using Work = std::deque<std::function<void()>>;

struct Capture {
  Work before;
  unsigned long long id;
};

// These are guarded by the driver's lock.
std::map<const Stream*, Capture>& captures() {
  static auto* const own = new std::map<const Stream*, Capture>;
  return *own;
}

std::map<const char*, size_t>& pinned() {
  static auto* const own = new std::map<const char*, size_t>;
  return *own;
}

bool isPinned(const void* address) {
  const auto* const byte = static_cast<const char*>(address);
  const auto after = pinned().upper_bound(byte);
  return after != pinned().begin() && byte < std::prev(after)->first + std::prev(after)->second;
}

template <class T>
cudaError_t give(T* place, T value) {
  *place = value;
  return cudaSuccess;
}

}  // namespace

cudaError_t cudaGetDeviceCount(int* count) { return give(count, static_cast<int>(nvidia().visible().size())); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
cudaError_t cudaGetDevice(int* index) { return give(index, device()); }
cudaError_t cudaSetDevice(int index) { return give(&device(), index); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return give(least, *greatest = 0); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) { return cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return give(free, *total = size_t{1} << 33U); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* about, int index) {
  const int card = nvidia().visible().at(index);
  *about = {.name = "Test",
            .uuid = std::bit_cast<cudaUUID_t>(uuidOf(card)),
            .totalGlobalMem = size_t{1} << 33U,
            .warpSize = 32,
            .maxGridSize = {INT32_MAX, 65535, 65535},
            .major = capabilityOf(card) / 10,
            .minor = capabilityOf(card) % 10,
            .multiProcessorCount = 1};
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* about, const void* address) {
  return serve([&](int) {
    const auto visible = nvidia().visible();
    const std::optional<int> card = nvidia().cardOf(address);
    about->type = card ? cudaMemoryTypeDevice : isPinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
    about->device = card ? static_cast<int>(std::ranges::find(visible, *card) - visible.begin()) : 0;
  });
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  return serve([&](int) {
    require(captures().empty(), "pinned memory is allocated during a capture");
    pinned()[static_cast<char*>(*memory = std::malloc(bytes))] = bytes;
  });
}

cudaError_t cudaFreeHost(void* memory) {
  return serve([&](int card) {
    nvidia().synchronize(card);
    pinned().erase(static_cast<char*>(memory));
    std::free(memory);
  });
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return serve([&](int card) { *memory = nvidia().allocate(card, bytes); });
}

cudaError_t cudaFree(void* memory) {
  return serve([&](int card) {
    nvidia().synchronize(card);
    if (memory != nullptr) nvidia().release(memory);
  });
}

// Pageable memory of the host's has been read or written by the time that this returns.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t handle) {
  return serve([&](int card) {
    Stream& stream = nvidia().streamOf(handle, card);
    if (kind != cudaMemcpyHostToDevice) {
      nvidia().copy(stream, to, from, bytes, kind == cudaMemcpyDeviceToDevice, true);
      if (kind == cudaMemcpyDeviceToHost && !isPinned(to)) nvidia().synchronize(stream);
      return;
    }
    require(!stream.capturing, "pageable memory is copied during a capture");
    const auto staged = std::make_shared<std::string>(static_cast<const char*>(from), bytes);
    nvidia().copy(stream, to, staged->data(), bytes, true, false);
    stream.work.emplace_back([staged] {});
    ++stream.copies;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*priority*/) {
  return serve([&](int card) { *stream = reinterpret_cast<cudaStream_t>(nvidia().openStream(card)); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return serve([&](int card) { nvidia().synchronize(nvidia().streamOf(stream, card)); });
}
cudaError_t cudaDeviceSynchronize() {
  return serve([&](int card) { nvidia().synchronize(card); });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return serve([&](int card) { nvidia().streamOf(stream, card).work.emplace_back([=] { function(argument); }); });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* /*graph*/, const cudaGraphNode_t** /*nodes*/,
                                     const cudaGraphEdgeData** /*edges*/, size_t* /*count*/) {
  *status = cudaStreamCaptureStatusNone;
  if (stream == nullptr) return cudaSuccess;
  return serve([&](int) {
    const auto found = captures().find(reinterpret_cast<const Stream*>(stream));
    if (found != captures().end()) *status = cudaStreamCaptureStatusActive;
    if (found != captures().end() && id != nullptr) *id = found->second.id;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode /*mode*/) {
  return serve([&](int card) {
    static unsigned long long last = 0;
    Stream& stream = nvidia().streamOf(handle, card);
    require(handle != nullptr && !std::exchange(stream.capturing, true), "that stream cannot be captured");
    captures()[&stream] = {std::exchange(stream.work, {}), ++last};
  });
}

// A graph, and an executable one, are each a Work.
cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  return serve([&](int card) {
    Stream& stream = nvidia().streamOf(handle, card);
    *graph = reinterpret_cast<cudaGraph_t>(new Work(std::exchange(stream.work, captures().at(&stream).before)));
    captures().erase(&stream);
    stream.capturing = false;
  });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, size_t* count) {
  return give(count, reinterpret_cast<Work*>(graph)->size());
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  return give(executable, reinterpret_cast<cudaGraphExec_t>(new Work(*reinterpret_cast<Work*>(graph))));
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return serve([&](int) { delete reinterpret_cast<Work*>(graph); });
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return serve([&](int) { delete reinterpret_cast<Work*>(executable); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return serve([&](int card) {
    std::ranges::copy(*reinterpret_cast<Work*>(executable), std::back_inserter(nvidia().streamOf(stream, card).work));
    nvidia().note("replays capture");
  });
}

// An event is over as soon as it is recorded.
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return give(event, reinterpret_cast<cudaEvent_t>(&nvidia()));
}
cudaError_t cudaEventRecord(cudaEvent_t /*event*/, cudaStream_t stream) { return cudaStreamSynchronize(stream); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t /*stream*/, cudaEvent_t /*event*/, unsigned /*flags*/) {
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t /*event*/) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t /*event*/) { return cudaSuccess; }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t /*start*/, cudaEvent_t /*end*/) {
  return give(milliseconds, 1.0F);
}
cudaError_t cudaEventDestroy(cudaEvent_t /*event*/) { return cudaSuccess; }
