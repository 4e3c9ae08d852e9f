#include "plugins/devices/cuda/runtime/api.h"

#include <atomic>

namespace sol::cuda {
namespace {

const char* causeOf(CUresult status) {
  switch (status) {
    case CUDA_ERROR_NO_DEVICE: return "the driver finds no GPU, or CUDA_VISIBLE_DEVICES hides them all";
    case CUDA_ERROR_OUT_OF_MEMORY: return "the device has too little memory";
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_INVALID_PTX: return "the plan was compiled for another device";
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_FAILED:
    case CUDA_ERROR_LAUNCH_TIMEOUT: return "the device was lost to this process";
    default: return "the driver refuses";
  }
}

uint64_t nextSerial() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

}  // namespace

void Api::check(CUresult status, std::string_view action) const {
  if (status == CUDA_SUCCESS) return;
  const char* words = nullptr;
  cuGetErrorString(status, &words);
  fail(SOL_UNAVAILABLE, "CUDA cannot {}: {} ({}, error {})", action, causeOf(status),
       words == nullptr ? "unknown" : words, static_cast<int>(status));
}

// A driver that is older than the toolkit refuses the cubin, and compiles the PTX into a cache of its own.
Pipeline::Pipeline(const Context& context, const gpu::ProgramCode& program)
    : context(context), threads(program.needs.threads), serial(nextSerial()) {
  const Api& api = context.api;
  const Current current(context);
  const std::string cubin = program.code.substr(program.code.find('\0') + 1);
  if (cubin.empty() || api.cuModuleLoadData(&module, cubin.data()) != CUDA_SUCCESS)
    api.check(api.cuModuleLoadData(&module, program.code.c_str()), "load a kernel");
  const CUresult status = api.cuModuleGetFunction(&function, module, "run");
  if (status != CUDA_SUCCESS) api.cuModuleUnload(module);
  api.check(status, "load a kernel");
}

// A framework's stream may still be running it.
Pipeline::~Pipeline() {
  const Current current(context);
  context.api.cuCtxSynchronize();
  context.api.cuModuleUnload(module);
}

}  // namespace sol::cuda
