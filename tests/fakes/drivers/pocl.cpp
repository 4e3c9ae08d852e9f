#include "tests/fakes/drivers/pocl.h"

#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <dlfcn.h>

#include <cstring>
#include <thread>

#include "sdk/error.h"

namespace sol::testing {
namespace {

#define SOL_CL(name) reinterpret_cast<decltype(&(name))>(dlsym(pocl.library, #name))

void check(cl_int status) {
  if (status != CL_SUCCESS) fail(SOL_INTERNAL, "PoCL has failed with {}", status);
}

// In a namespace of its own, because its LLVM and SOL's would mix their symbols.
void* openApart(const std::filesystem::path& library) {
  std::thread([] {}).join();  // Or this C library knows of no other thread, and takes the loader's lock carelessly.
  void* const first = dlmopen(LM_ID_NEWLM, LOCAL_DLOPEN, RTLD_NOW);
  Lmid_t space = 0;
  if (first == nullptr || dlinfo(first, RTLD_DI_LMID, &space) != 0) return nullptr;
  return dlmopen(space, canonical(library).c_str(), RTLD_NOW);
}

struct Pocl {
  explicit Pocl(const std::filesystem::path& loader) : library(openApart(loader)) {
    if (library == nullptr) fail(SOL_UNAVAILABLE, "{}", dlerror());
    const Pocl& pocl = *this;
    cl_platform_id platform = nullptr;
    check(SOL_CL(clGetPlatformIDs)(1, &platform, nullptr));
    check(SOL_CL(clGetDeviceIDs)(platform, CL_DEVICE_TYPE_ALL, 1, &device, nullptr));
    context = SOL_CL(clCreateContext)(nullptr, 1, &device, nullptr, nullptr, nullptr);
    queue = SOL_CL(clCreateCommandQueueWithProperties)(context, device, nullptr, nullptr);
  }

  void* library;
  cl_device_id device = nullptr;
  cl_context context;
  cl_command_queue queue;
};

}  // namespace

SpirvKernel buildWithPocl(const std::filesystem::path& loader, std::string_view spirv) {
  static const Pocl pocl(loader);
  cl_int status = CL_SUCCESS;
  const std::shared_ptr<_cl_program> program(
      SOL_CL(clCreateProgramWithIL)(pocl.context, spirv.data(), spirv.size(), &status), SOL_CL(clReleaseProgram));
  check(status);
  if (SOL_CL(clBuildProgram)(program.get(), 1, &pocl.device, "", nullptr, nullptr) != CL_SUCCESS) {
    std::array<char, 8192> log{};
    SOL_CL(clGetProgramBuildInfo)(program.get(), pocl.device, CL_PROGRAM_BUILD_LOG, log.size() - 1, log.data(),
                                  nullptr);
    fail(SOL_INVALID, "PoCL refuses a module: {}", log.data());
  }
  const std::shared_ptr<_cl_kernel> kernel(SOL_CL(clCreateKernel)(program.get(), "run", &status),
                                           SOL_CL(clReleaseKernel));
  check(status);
  return [program, kernel](std::span<const std::string> arguments, std::array<size_t, 2> grid, size_t threads) {
    for (cl_uint i = 0; i < arguments.size(); ++i) {
      void* address = nullptr;
      std::memcpy(static_cast<void*>(&address), arguments[i].data(), arguments[i].size());
      check(arguments[i].size() == sizeof address
                ? SOL_CL(clSetKernelArgSVMPointer)(kernel.get(), i, address)
                : SOL_CL(clSetKernelArg)(kernel.get(), i, arguments[i].size(), arguments[i].data()));
    }
    const std::array all{grid[0] * threads, grid[1]};
    const std::array each{threads, size_t{1}};
    check(SOL_CL(clEnqueueNDRangeKernel)(pocl.queue, kernel.get(), 2, nullptr, all.data(), each.data(), 0, nullptr,
                                         nullptr));
    check(SOL_CL(clFinish)(pocl.queue));
  };
}

}  // namespace sol::testing
