find_path(OPENCL_INCLUDE CL/cl.h)
if(NOT OPENCL_INCLUDE)
  message(WARNING "The OpenCL plugin is left out. It needs opencl-c-headers.")
  return()
endif()

sol_plugin(sol_device_opencl opencl_c.cpp)
target_link_libraries(sol_device_opencl PRIVATE sol_gpu_compiler)

sol_plugin(sol_runtime_opencl runtime/api.cpp runtime/device.cpp runtime/driver.cpp)
target_include_directories(sol_runtime_opencl SYSTEM PRIVATE ${OPENCL_INCLUDE})
target_link_libraries(sol_runtime_opencl PRIVATE sol_gpu_runtime)
sol_plugin_variables(opencl SOL_OPENCL_LIBRARY OCL_ICD_FILENAMES OCL_ICD_VENDORS OPENCL_VENDOR_PATH RUSTICL_ENABLE POCL_DEVICES)
