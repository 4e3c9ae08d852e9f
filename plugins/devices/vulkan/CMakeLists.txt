find_path(VULKAN_INCLUDE vulkan/vulkan_core.h)
find_package(SPIRV-Tools-opt QUIET CONFIG)
# Debian's package description is a fatal error without the programs.
find_program(GLSLANG_PROGRAM glslangValidator)
if(GLSLANG_PROGRAM)
  find_package(glslang QUIET CONFIG)
endif()
if(NOT VULKAN_INCLUDE OR NOT glslang_FOUND OR NOT SPIRV-Tools-opt_FOUND)
  message(WARNING "The Vulkan plugin is left out. It needs libvulkan-dev, glslang-dev, glslang-tools and spirv-tools.")
  return()
endif()

sol_plugin(sol_device_vulkan backend.cpp glsl.cpp spirv.cpp)
target_link_libraries(sol_device_vulkan PRIVATE sol_gpu_compiler glslang::glslang glslang::SPIRV
                      glslang::glslang-default-resource-limits SPIRV-Tools-opt)

sol_plugin(sol_runtime_vulkan runtime/adapter.cpp runtime/api.cpp runtime/device.cpp runtime/driver.cpp runtime/stream.cpp)
target_include_directories(sol_runtime_vulkan SYSTEM PRIVATE ${VULKAN_INCLUDE})
target_link_libraries(sol_runtime_vulkan PRIVATE sol_gpu_runtime)
sol_plugin_variables(vulkan SOL_VULKAN_LIBRARY VK_ADD_DRIVER_FILES VK_DRIVER_FILES VK_ICD_FILENAMES
                     VK_LOADER_DRIVERS_DISABLE VK_LOADER_DRIVERS_SELECT LP_NATIVE_VECTOR_WIDTH)
