find_path(LEVEL_ZERO_INCLUDE level_zero/ze_api.h)
find_package(SPIRV-Tools QUIET CONFIG)
if(NOT LEVEL_ZERO_INCLUDE OR NOT SPIRV-Tools_FOUND)
  message(WARNING "The Level Zero plugin is left out. It needs libze-dev and spirv-tools.")
  return()
endif()

sol_llvm_plugin(intel backend.cpp)
target_link_libraries(sol_device_intel PRIVATE $<IF:$<TARGET_EXISTS:SPIRV-Tools-static>,SPIRV-Tools-static,SPIRV-Tools>)
sol_plugin(sol_runtime_intel runtime/api.cpp runtime/device.cpp runtime/driver.cpp runtime/sycl.cpp)
target_include_directories(sol_runtime_intel SYSTEM PRIVATE ${LEVEL_ZERO_INCLUDE})
target_link_libraries(sol_runtime_intel PRIVATE sol_gpu_runtime)
# Without ZE_AFFINITY_MASK: a daemon serves jobs that see different GPUs.
sol_plugin_variables(intel SOL_LEVEL_ZERO_LIBRARY ZE_ENABLE_ALT_DRIVERS ZE_FLAT_DEVICE_HIERARCHY)
