find_path(HIP_INCLUDE hip/hip_runtime_api.h HINTS $ENV{ROCM_PATH}/include PATHS /opt/rocm/include)
if(NOT HIP_INCLUDE)
  message(WARNING "The HIP plugin is left out. It needs libamdhip64-dev, or ROCm's headers.")
  return()
endif()

sol_llvm_plugin(amd backend.cpp)
sol_plugin(sol_runtime_amd runtime/api.cpp runtime/device.cpp runtime/driver.cpp)
target_include_directories(sol_runtime_amd SYSTEM PRIVATE ${HIP_INCLUDE})
target_compile_definitions(sol_runtime_amd PRIVATE __HIP_PLATFORM_AMD__)
target_link_libraries(sol_runtime_amd PRIVATE sol_gpu_runtime)
# Without HIP_VISIBLE_DEVICES and its kin: a daemon serves jobs that see different cards.
sol_plugin_variables(amd HSA_OVERRIDE_GFX_VERSION SOL_HIP_LIBRARY)
