#include "plugins/devices/cuda/runtime/api.h"

namespace sol::cuda {
namespace {

// Emulated code has no PTX.
std::string entryOf(std::string_view ptx) {
  const std::string_view keyword = ".entry ";
  if (ptx.find(keyword) == std::string_view::npos) return "run";
  ptx.remove_prefix(ptx.find(keyword) + keyword.size());
  return std::string(ptx.substr(0, ptx.find('(')));
}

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
    : threads(program.needs.threads), sharedBytes(program.needs.dynamicBytes) {
  const Api& api = context.api;
  const Current current(context);
  const std::string cubin = program.code.substr(program.code.find('\0') + 1);
  CUmodule module = nullptr;
  if (cubin.empty() || api.cuModuleLoadData(&module, cubin.data()) != CUDA_SUCCESS)
    api.check(api.cuModuleLoadData(&module, program.code.c_str()), "load a kernel");
  CUresult status = api.cuModuleGetFunction(
      &function, module, entryOf(std::string_view(program.code).substr(0, program.code.find('\0'))).c_str());
  if (status == CUDA_SUCCESS && sharedBytes > 0)
    status =
        api.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, program.needs.dynamicBytes);
  if (status != CUDA_SUCCESS) api.cuModuleUnload(module);
  api.check(status, "load a kernel");
}

}  // namespace sol::cuda
