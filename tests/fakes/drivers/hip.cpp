// libamdhip64.
#include <elf.h>
#include <hip/hip_runtime_api.h>

#include <utility>

#include "tests/fakes/drivers/hip.h"

using namespace sol;
using namespace sol::testing;

namespace {

struct ThreadState {
  int device = 0;
  hipError_t lastError = hipSuccess;
};

ThreadState& own() {
  static thread_local ThreadState state;
  return state;
}

hipError_t serve(const std::function<void()>& body) {
  const auto status =
      amd().serve<hipError_t>({hipErrorOutOfMemory, hipErrorIllegalAddress, hipErrorNoBinaryForGpu}, [&] {
        require(own().lastError == hipSuccess, "an error is left for the framework to find");
        body();
      });
  return own().lastError = status;
}

Stream& streamOf(hipStream_t handle) { return amd().streamOf(handle, amdCard()); }

// A code object's metadata names its target.
void admit(const char* image) {
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  require(header.e_machine == EM_AMDGPU && header.e_type == ET_DYN, "an image is not a linked code object");
  if (std::string_view(image, header.e_shoff).find("amdgcn-amd-amdhsa--" + amd().architecture(amdCard())) ==
      std::string_view::npos)
    throw Fault::Image;
}

}  // namespace

FakeGpus& sol::testing::amd() {
  static auto* const gpus = new FakeGpus("HIP_VISIBLE_DEVICES");
  return *gpus;
}

int sol::testing::amdCard() { return amd().visible().at(own().device); }

const char* hipGetErrorString(hipError_t /*error*/) { return "a test driver's error"; }
hipError_t hipGetLastError() { return std::exchange(own().lastError, hipSuccess); }

hipError_t hipGetDeviceCount(int* count) {
  *count = static_cast<int>(amd().visible().size());
  return *count == 0 ? hipErrorNoDevice : hipSuccess;
}

hipError_t hipGetDevice(int* device) {
  return serve([&] { *device = own().device; });
}

hipError_t hipSetDevice(int device) {
  return serve([&] {
    require(std::cmp_less(device, amd().visible().size()), "there is no such device");
    own().device = device;
  });
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* about, int device) {
  return serve([&] {
    const char* const name = amd().architecture(amd().visible().at(device)).c_str();
    std::snprintf(std::data(about->name), sizeof about->name, "Test %s", name);
    std::snprintf(std::data(about->gcnArchName), sizeof about->gcnArchName, "%s:sramecc+:xnack-", name);
  });
}

hipError_t hipDeviceGetPCIBusId(char* address, int length, int device) {
  return serve([&] { std::snprintf(address, length, "ca4d:%02x:00.0", amd().visible().at(device)); });
}

hipError_t hipDeviceSynchronize() {
  return serve([] { amd().synchronize(amdCard()); });
}
hipError_t hipMalloc(void** memory, size_t bytes) {
  return serve([&] { *memory = amd().allocate(amdCard(), bytes); });
}

hipError_t hipFree(void* memory) {
  return serve([&] {
    amd().synchronize(amdCard());
    amd().requireMemory(amdCard(), memory, 0);
    amd().release(memory);
  });
}

hipError_t hipMemcpyWithStream(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  return serve([&] {
    amd().copy(streamOf(stream), to, from, bytes, kind == hipMemcpyHostToDevice, kind == hipMemcpyDeviceToHost);
    amd().synchronize(streamOf(stream));
  });
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  return serve([&] {
    require(flags == hipStreamNonBlocking, "a stream would wait for the framework's default stream");
    *stream = reinterpret_cast<hipStream_t>(amd().openStream(amdCard()));
    amd().note(fmt::format("opens {}", amdCard()));
  });
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  return serve([&] { amd().closeStream(&streamOf(stream)); });
}
hipError_t hipStreamSynchronize(hipStream_t stream) {
  return serve([&] { amd().synchronize(streamOf(stream)); });
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return serve([&] {
    std::unique_ptr<EmulatedKernel> emulated = EmulatedKernel::load(image);
    if (!emulated) admit(static_cast<const char*>(image));
    *module = reinterpret_cast<hipModule_t>(amd().load(amdCard(), std::move(emulated)));
  });
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return serve([&] {
    require(std::string_view(name) == "run", "a module has no such kernel");
    *function = reinterpret_cast<hipFunction_t>(&amd().functionOf(module, amdCard()));
  });
}

hipError_t hipModuleUnload(hipModule_t module) {
  return serve([&] { amd().unload(&amd().functionOf(module, amdCard())); });
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gridX, unsigned gridY, unsigned gridZ,
                                 unsigned blockX, unsigned blockY, unsigned blockZ, unsigned sharedBytes,
                                 hipStream_t stream, void** parameters, void** extra) {
  return serve([&] {
    // NOLINTBEGIN(performance-no-int-to-ptr)
    require(sharedBytes == 0 && parameters == nullptr && extra[0] == HIP_LAUNCH_PARAM_BUFFER_POINTER &&
                extra[2] == HIP_LAUNCH_PARAM_BUFFER_SIZE && extra[4] == HIP_LAUNCH_PARAM_END,
            "a launch's parameters are not one block");
    // NOLINTEND(performance-no-int-to-ptr)
    amd().launch(streamOf(stream), {reinterpret_cast<Function*>(function),
                                    {gridX, gridY, gridZ},
                                    {blockX, blockY, blockZ},
                                    {static_cast<const char*>(extra[1]), *static_cast<const size_t*>(extra[3])}});
  });
}
